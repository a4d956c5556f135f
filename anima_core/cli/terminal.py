"""The command line's observer: progress bars and notes on standard error."""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import Any

from tqdm import tqdm


class Terminal:
    """When standard error is a log file, only long stages show a bar, and it is seldom redrawn."""

    def __init__(self) -> None:
        self._bar: tqdm[Any] | None = None
        self.stop_signal = 0

    def __enter__(self) -> Terminal:
        return self

    def __exit__(self, *exception: object) -> None:
        self._close()

    def _close(self) -> None:
        bar = self._bar
        self._bar = None
        if bar is not None:
            with suppress(OSError):
                bar.close()

    def progress(self, stage: str, done: int, total: int, detail: str = "") -> None:
        with suppress(OSError):  # tqdm lets a closed pipe or Windows console raise, which must not end a run
            self._draw(stage, done, total, detail)

    def _draw(self, stage: str, done: int, total: int, detail: str) -> None:
        if self._bar is None or (self._bar.desc, self._bar.total) != (stage, total) or done < self._bar.n:
            self._close()
            pause = 0.2 if sys.stderr.isatty() else 30
            self._bar = tqdm(
                desc=stage, total=total, initial=done, delay=pause, mininterval=pause, unit_scale=total > 1e7
            )
        self._bar.set_postfix_str(detail, refresh=False)
        self._bar.update(done - self._bar.n)
        if done == total:
            self._close()

    def note(self, message: str) -> None:
        if self._bar is not None:
            self._bar.delay = 0  # writing draws the bar, so closing it must end its line
        with suppress(OSError):  # a closed terminal must not keep a run from saving itself
            tqdm.write(f"Note: {message}", sys.stderr)

    def ask_to_stop(self, signal: int) -> None:
        self.stop_signal = signal

    def should_stop(self) -> bool:
        return bool(self.stop_signal)
