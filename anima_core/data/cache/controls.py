"""The control of a slider that learns from pairs of images."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from ...base.encoders import Control, ImageCodec
from ...base.hashing import key_of
from .entries import LATENTS


@dataclass(frozen=True)
class PairedImages:
    """Encodes the image at a slider's other end."""

    codec: ImageCodec
    from_first_frame = False

    @property
    def identity(self) -> str:
        return key_of("paired image", self.codec.identity)

    def encode(self, pixels: Tensor, frames: int) -> Control:
        return {LATENTS: self.codec.encode(pixels[None, :, None])[0]}
