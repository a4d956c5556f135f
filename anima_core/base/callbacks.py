"""All that the core knows of its surroundings: its encoders, and an observer."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Protocol

from .errors import Cancelled

if TYPE_CHECKING:
    pass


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


def stop_if_asked(observer: Observer) -> None:
    if observer.should_stop():
        raise Cancelled
