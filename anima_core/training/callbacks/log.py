"""Writing a run's log."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from ...base.errors import AnimaError, cleaning_up
from ...base.files import write_bytes
from ...runs.log import SampleLoss, StepRecord, ValidationRecord
from .base import Callback


def _is_log(path: Path) -> bool:
    """Whether the file starts like a log, even one that a full disk cut short."""
    with path.open("rb") as file:
        return b'{"step": '.startswith(file.read(9))


@dataclass
class _LogCallback(Callback):
    """A disk that fills up ends the log, and not the run."""

    file: BinaryIO
    epoch_of: Callable[[int], int]
    warn: Callable[[str], None]
    samples: Sequence[SampleLoss] = ()

    def on_sample_losses(self, step: int, losses: Sequence[SampleLoss]) -> None:
        self.samples = [SampleLoss(image, round(sigma, 3), float(f"{loss:.4g}")) for image, sigma, loss in losses]

    def on_log(self, step: int, values: Mapping[str, float]) -> None:
        kind = StepRecord if "learning_rate" in values else ValidationRecord
        entry = {**dict.fromkeys(kind._fields), "step": step, "epoch": self.epoch_of(step), **values}
        entry = entry | ({"samples": self.samples} if self.samples else {})
        self.samples = ()
        try:
            if not self.file.closed:
                self.file.write(json.dumps(entry).encode() + b"\n")
        except OSError as error:
            self.file.close()
            self.warn(f"The log {self.file.name} ends at step {step}: {error.strerror}.")


@contextmanager
def step_log(
    path: Path, epoch_of: Callable[[int], int], earlier: Iterable[dict[str, Any]], note: Callable[[str], None]
) -> Iterator[Callback]:
    """Start the log with the `earlier` entries, and give the callback that adds to it."""
    write_bytes(path, "".join(json.dumps(entry) + "\n" for entry in earlier).encode(), overwrite=_is_log)
    try:
        file = path.open("ab", buffering=0)
    except OSError as error:
        raise AnimaError(f"Cannot write {path}: {error.strerror}.") from error
    try:
        yield _LogCallback(file, epoch_of, note)
    finally:
        with cleaning_up(f"Closing {path.name}"):  # a network share reports failed writes only now
            file.close()
