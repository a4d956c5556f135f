"""Attention with per-head norms and rotary positions, as both the DiT and the LLM adapter use it."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...runtime.layers import Layers
from .config import EPSILON

Rotation = tuple[Tensor, Tensor]
"""Cosines and sines, each `[tokens, 1, head width / 2]` in fp32."""


def angles(length: int, dims: int, theta: float, device: torch.device) -> Tensor:
    """`[length, dims / 2]`: each position times each frequency."""
    frequencies = 1 / theta ** (torch.arange(0, dims, 2, device=device, dtype=torch.float32) / dims)
    return torch.outer(torch.arange(length, device=device, dtype=torch.float32), frequencies)


def rotation(turns: Tensor) -> Rotation:
    return turns.cos().unsqueeze(1), turns.sin().unsqueeze(1)


def rotate(x: Tensor, by: Rotation | None) -> Tensor:
    """The first half of a head pairs with its second half."""
    if by is None:
        return x
    (cos, sin), (a, b) = by, x.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, width: int, source_width: int, head_width: int, output_name: str, layers: Layers) -> None:
        super().__init__()
        self.head_width, self.output_name = head_width, output_name
        self.q_proj = layers.linear(width, width, bias=False)
        self.k_proj = layers.linear(source_width, width, bias=False)
        self.v_proj = layers.linear(source_width, width, bias=False)
        self.q_norm = layers.rms_norm(head_width, eps=EPSILON)
        self.k_norm = layers.rms_norm(head_width, eps=EPSILON)
        self.add_module(output_name, layers.linear(width, width, bias=False))

    def forward(
        self,
        x: Tensor,
        source: Tensor,
        mask: Tensor | None = None,
        x_rotation: Rotation | None = None,
        source_rotation: Rotation | None = None,
    ) -> Tensor:
        """`mask` is `[B, source tokens]`: true where a token counts, or a number to add to its score."""
        heads = (-1, self.head_width)
        q = rotate(self.q_norm(self.q_proj(x).unflatten(-1, heads)), x_rotation)
        k = rotate(self.k_norm(self.k_proj(source).unflatten(-1, heads)), source_rotation)
        v = self.v_proj(source).unflatten(-1, heads)
        mask = None if mask is None else mask[:, None, None]
        mixed = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask)
        return getattr(self, self.output_name)(mixed.transpose(1, 2).flatten(2))
