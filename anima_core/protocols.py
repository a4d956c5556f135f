"""All that the core knows of its surroundings: a text encoder, an image codec and an observer."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from .errors import Cancelled

if TYPE_CHECKING:
    from torch import Tensor

EncodedText = dict[str, "Tensor"]
"""One text at its natural length, on the CPU, with no batch axis. The model family chooses the keys."""


class TextEncoder(Protocol):
    @property
    def identity(self) -> str:
        """Changes whenever the same text could encode differently."""

    def encode(self, texts: Sequence[str], *, literal: bool) -> list[EncodedText]:
        """Encode captions (`literal`) or prompts, whose brackets carry weights."""


class ImageCodec(Protocol):
    @property
    def identity(self) -> str:
        """Changes whenever the same pixels could encode differently."""

    def encode(self, pixels: Tensor) -> Tensor:
        """Turn `[B, 3, frames, H, W]` in -1..1 into normalised fp32 latents on the CPU."""

    def decode(self, latents: Tensor) -> Tensor:
        """The inverse of `encode`, clamped to -1..1."""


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
