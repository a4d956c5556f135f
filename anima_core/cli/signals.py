"""Turning Ctrl-C and its kin into a request to stop, so that a run can save itself first."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")


@contextmanager
def stopping_on_signals(ask_to_stop: Callable[[int], None]) -> Iterator[None]:
    """A second Ctrl-C breaks off at once. A signal that is being ignored, as under nohup, stays so."""
    earlier: dict[int, Any] = {}

    def handle(number: int, frame: object) -> None:
        signal.signal(signal.SIGINT, earlier.get(signal.SIGINT, signal.getsignal(signal.SIGINT)))
        ask_to_stop(number)
        with suppress(OSError):
            os.write(2, b"\nanima: stopping, after saving what there is to save.\n")

    if threading.current_thread() is threading.main_thread():
        for number in (getattr(signal, name) for name in _NAMES if hasattr(signal, name)):
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                earlier[number] = signal.signal(number, handle)
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
