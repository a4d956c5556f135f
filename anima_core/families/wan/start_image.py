"""Encoding the start image of an image-to-video model."""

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
    clip: ImageEncoder | None
    from_first_frame = True

    @cached_property
    def identity(self) -> str:
        return key_of("start image", self.codec.identity, self.clip and self.clip.identity)

    def encode(self, pixels: Tensor, frames: int) -> Control:
        """Encode the image followed by grey frames with the VAE, and the image alone with CLIP, if there is one."""
        latents = self.codec.encode_frames([pixels, *[torch.zeros_like(pixels)] * (frames - 1)])
        return {LATENTS: latents} | ({FEATURES: self.clip.encode(pixels).half()} if self.clip else {})


@dataclass(frozen=True)
class FirstFrameEncoder:
    """TI2V-5B's. Its VAE is causal, so the image alone gives a clip's first latent frame."""

    codec: VideoCodec
    from_first_frame = True

    @cached_property
    def identity(self) -> str:
        return key_of("first frame", self.codec.identity)

    def encode(self, pixels: Tensor, frames: int) -> Control:
        return {LATENTS: self.codec.encode_frames([pixels])}


def with_mask(latents: Tensor) -> Tensor:
    """Prepend the mask channels to `[B, C, T, H, W]` latents. They mark the first frame as given."""
    mask = latents.new_zeros(len(latents), TIME_FACTOR, *latents.shape[2:])
    mask[:, :, 0] = 1
    return torch.cat([mask, latents], dim=1)
