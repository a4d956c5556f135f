"""The observer, by which a job reports to its caller and is stopped."""

from __future__ import annotations

import logging
from typing import Protocol

from .errors import Cancelled
from .messages import say

TRAINING_STAGE = "Training"
SAMPLING = say("Sampling")
"""The stage in which samplers report their steps."""


class Observer(Protocol):
    def progress(self, stage: str, done: int, total: int, detail: str = "") -> None: ...

    def note(self, message: str) -> None:
        """Tell the user something that they should not miss."""

    def should_stop(self) -> bool: ...


class LogObserver:
    """Sends notes to the `anima_core` logger, shows no progress and never stops a job."""

    def progress(self, stage: str, done: int, total: int, detail: str = "") -> None:
        return None

    def note(self, message: str) -> None:
        logging.getLogger("anima_core").warning(message)

    def should_stop(self) -> bool:
        return False


QUIET: Observer = LogObserver()


class NotingOnce:
    """An observer for work that is repeated, and would repeat its notes."""

    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self._said: set[str] = set()

    def progress(self, stage: str, done: int, total: int, detail: str = "") -> None:
        self.observer.progress(stage, done, total, detail)

    def note(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self.observer.note(message)

    def should_stop(self) -> bool:
        return self.observer.should_stop()


class StepCounter(NotingOnce):
    """Shows the sampling steps of many images on one bar."""

    def __init__(self, observer: Observer, stage: str, total: int) -> None:
        super().__init__(observer)
        self.stage = stage
        self.total = total
        self.done = 0
        self.detail = ""

    def progress(self, stage: str, done: int, total: int, detail: str = "") -> None:
        if stage == SAMPLING:
            self.done += 1
            self.observer.progress(self.stage, self.done, self.total, self.detail)


def ignore(message: str) -> None:
    """A `note` for work whose notes are given elsewhere."""


def stop_if_asked(observer: Observer) -> None:
    if observer.should_stop():
        raise Cancelled
