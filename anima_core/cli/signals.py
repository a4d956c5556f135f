"""Turns Ctrl-C and other stop signals into a stop request, so that a run can save its state first."""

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
    """Call `ask_to_stop` on a signal. A second Ctrl-C exits at once. Ignored signals, as under nohup, stay ignored."""
    previous: dict[int, Any] = {}

    def handle(number: int, frame: object) -> None:
        signal.signal(signal.SIGINT, previous.get(signal.SIGINT, signal.getsignal(signal.SIGINT)))
        ask_to_stop(number)
        with suppress(OSError):
            os.write(2, b"\nanima: stopping, after saving the progress so far.\n")

    if threading.current_thread() is threading.main_thread():
        for number in (getattr(signal, name) for name in _NAMES if hasattr(signal, name)):
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                previous[number] = signal.signal(number, handle)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
