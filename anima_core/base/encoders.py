"""The protocols of text encoders, VAEs and image encoders."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol, runtime_checkable

if TYPE_CHECKING:
    from torch import Tensor

EncodedText = dict[str, "Tensor"]
"""One text at its natural length, on the CPU, with no batch axis. The model family chooses the keys."""


Tokenize = Callable[[str, bool], EncodedText]
"""Gives the tensors that a text also needs if its encoder is trained. The flag is `literal`."""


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
        """Encode one clip to `[C, T, h, w]` latents. Each frame is `[3, H, W]`, in uint8 or in -1..1.

        It must be causal: the first frames of a clip alone give the first latent frames of the whole clip.
        """


class ImageEncoder(Protocol):
    @property
    def identity(self) -> str:
        """Changes whenever the same pixels could encode differently."""

    def encode(self, pixels: Tensor) -> Tensor:
        """Turn a `[3, H, W]` image in -1..1 into `[tokens, width]` features on the CPU."""


Control = dict[str, "Tensor"]
"""One item's encoded start image or control image: on the CPU, with no batch axis, under any keys."""
PIXELS, REPAINT = "pixels", "repaint"
"""The keys of a ControlNet's: `[3, H, W]` in uint8, and for inpainting `[1, H, W]` booleans."""


class ControlEncoder(Protocol):
    @property
    def identity(self) -> str:
        """Changes whenever the same pixels could encode differently."""

    @property
    def from_first_frame(self) -> bool:
        """Whether the image is the item's first frame, and not the file of its name in the control folder."""

    def encode(self, pixels: Tensor, frames: int) -> Control:
        """Encode a `[3, H, W]` image in -1..1, cropped and flipped like its item, which has `frames` frames."""
