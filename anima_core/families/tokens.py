"""Patching and modulation of a diffusion transformer's tokens, which are `[B, tokens, width]`."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.activations.recomputing import recompute

PATCH = 2
EPSILON = 1e-6


def stream_dtype(compute: torch.dtype) -> torch.dtype:
    """Choose the residual stream's dtype. With published weights it overflows fp16."""
    return torch.float32 if compute == torch.float16 else compute


def patched(latents: Tensor) -> Tensor:
    """Turn `[B, C, T, H, W]` into tokens. Each patch is flattened in the order (channel, row, column)."""
    x = latents.unflatten(4, (-1, PATCH)).unflatten(3, (-1, PATCH))
    return x.permute(0, 2, 3, 5, 1, 4, 6).flatten(4).flatten(1, 3)


def unpatched(tokens: Tensor, frames: int, height: int, width: int) -> Tensor:
    """Turn tokens back into latents. Unlike an input patch, an output patch is ordered (row, column, channel)."""
    patches = tokens.view(len(tokens), frames, height // PATCH, width // PATCH, PATCH, PATCH, -1)
    return patches.permute(0, 6, 1, 2, 4, 3, 5).reshape(len(tokens), -1, frames, height, width)


def adaptive_norm(x: Tensor, shift: Tensor, gain: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """AdaLN: `layer_norm(x) * gain + shift`."""
    if gain.numel() == x.shape[-1]:  # the norm can do it all in one pass
        return F.layer_norm(x, x.shape[-1:], gain.flatten(), shift.flatten(), EPSILON).to(dtype or x.dtype)
    return torch.addcmul(shift, recompute(F.layer_norm, x, x.shape[-1:], None, None, EPSILON), gain).to(
        dtype or x.dtype
    )


def modulate(x: Tensor, shift: Tensor, scale: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return adaptive_norm(x, shift, 1 + scale, dtype)
