"""What an image-to-video model is told of its start image."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ...base.encoders import Control, ImageEncoder, VideoCodec
from ...base.hashing import key_of
from ..wan_vae.network import TIME_FACTOR

LATENTS, FEATURES = "start_latents", "clip_features"
"""The keys of a `Control`."""


@dataclass(frozen=True)
class StartImageEncoder:
    codec: VideoCodec
    clip: ImageEncoder
    from_first_frame = True

    @cached_property
    def identity(self) -> str:
        return key_of("start image", self.codec.identity, self.clip.identity)

    def encode(self, pixels: Tensor, frames: int) -> Control:
        """The latents are those of the image followed by grey frames."""
        latents = self.codec.encode_frames([pixels, *[torch.zeros_like(pixels)] * (frames - 1)])
        return {LATENTS: latents, FEATURES: self.clip.encode(pixels).half()}


def with_mask(latents: Tensor) -> Tensor:
    """Put the channels before `[B, C, T, H, W]` that say which frames are given: only the first."""
    mask = latents.new_zeros(len(latents), TIME_FACTOR, *latents.shape[2:])
    mask[:, :, 0] = 1
    return torch.cat([mask, latents], dim=1)
