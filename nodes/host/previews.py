"""Decoding a run's previews inside a node."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...anima_core.base.callbacks import QUIET
from ...anima_core.base.encoders import EncodedText
from ...anima_core.training.callbacks.previews import PreviewKit
from .device import empty_gpu
from .encoders import codec_of


def preview_kit(texts: Mapping[str, EncodedText], vae: Any) -> PreviewKit:
    """Make the previews' decoder. It re-enters inference mode, in which the VAE was made, and frees VRAM after."""
    codec = codec_of(vae, 0, QUIET)

    @torch.inference_mode()
    def decode(latents: Tensor) -> Tensor:
        try:
            return codec.decode(latents)
        finally:
            empty_gpu(collect=False)  # scoring decodes many images in a row

    return PreviewKit(texts, decode, codec.least_decoding_memory)
