"""All that the core knows of its surroundings: its encoders, and an observer."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol, runtime_checkable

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


@runtime_checkable
class VideoCodec(ImageCodec, Protocol):
    def encode_frames(self, frames: Sequence[Tensor]) -> Tensor:
        """One clip's `[C, T, h, w]` latents. Each frame is `[3, H, W]`, as bytes or in -1..1.

        It is causal: the start of a clip has the start of the clip's latents.
        """


class ImageEncoder(Protocol):
    @property
    def identity(self) -> str:
        """Changes whenever the same pixels could encode differently."""

    def encode(self, pixels: Tensor) -> Tensor:
        """Turn a `[3, H, W]` picture in -1..1 into `[tokens, width]` features on the CPU."""


Control = dict[str, "Tensor"]
"""What a model is told of the picture that conditions one item: on the CPU, with no batch axis, under any keys."""


class ControlEncoder(Protocol):
    @property
    def identity(self) -> str:
        """Changes whenever the same pixels could encode differently."""

    @property
    def from_first_frame(self) -> bool:
        """Whether an item's picture is its own first frame, and not its namesake in the dataset's control folder."""

    def encode(self, pixels: Tensor, frames: int) -> Control:
        """`pixels` is `[3, H, W]` in -1..1, cropped and flipped as the item is, and the item has `frames` frames."""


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
