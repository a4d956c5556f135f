"""Attention with per-head norms and rotary positions, as both the DiT and the LLM adapter use it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ...runtime.attention import Attend
from ...runtime.layers import Layers
from ...runtime.replay import cheap
from .config import EPSILON

Rotation = tuple[Tensor, Tensor]
"""Cosines and sines, each `[tokens, 1, head width / 2]` in fp32."""


def angles(length: int, dims: int, theta: float, device: torch.device) -> Tensor:
    """`[length, dims / 2]`: each position times each frequency. With `**`, older PyTorch would wait for a card."""
    frequencies = 1 / torch.pow(theta, torch.arange(0, dims, 2, device=device, dtype=torch.float32) / dims)
    return torch.outer(torch.arange(length, device=device, dtype=torch.float32), frequencies)


def rotation(turns: Tensor) -> Rotation:
    return turns.cos().unsqueeze(1), turns.sin().unsqueeze(1)


def _turned(x: Tensor, cos: Tensor, sin: Tensor, sign: int) -> Tensor:
    """Each half is computed in fp32 and rounded straight into its place."""
    result = torch.empty_like(x, memory_format=torch.contiguous_format)
    (a, b), (first, second) = x.chunk(2, dim=-1), result.chunk(2, dim=-1)
    torch.addcmul(a * cos, b, sin, value=-sign, out=first)
    torch.addcmul(b * cos, a, sin, value=sign, out=second)
    return result


class _Rotate(torch.autograd.Function):
    """It moves a third of the bytes that the plain formula does. The gradient is the rotation back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.by = cos, sin
        return _turned(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.by
        return _turned(grad, cos, sin, -1), None, None


def rotate(x: Tensor, by: Rotation | None) -> Tensor:
    """The first half of a head pairs with its second half."""
    if by is None:
        return x
    if not (torch.compiler.is_compiling() or x.is_mps):  # Metal mishandles results that are not contiguous
        return _Rotate.apply(x, *by)
    (cos, sin), (a, b) = by, x.unsqueeze(-2).chunk(2, dim=-1)  # a compiler would keep the result of a `cat`
    return (a * torch.stack([cos, sin], dim=-2) + b * torch.stack([-sin, cos], dim=-2)).flatten(-2).to(x.dtype)


def _placed(x: Tensor, norm: nn.Module, by: Rotation | None) -> Tensor:
    return rotate(norm(x), by)


class Attention(nn.Module):
    def __init__(self, width: int, source_width: int, head_width: int, output_name: str, layers: Layers) -> None:
        super().__init__()
        self.head_width, self.output_name = head_width, output_name
        self.q_proj = layers.linear(width, width, bias=False)
        self.k_proj = layers.linear(source_width, width, bias=False)
        self.v_proj = layers.linear(source_width, width, bias=False)
        self.q_norm = layers.rms_norm(head_width, eps=EPSILON)
        self.k_norm = layers.rms_norm(head_width, eps=EPSILON)
        self.attend = Attend()
        self.add_module(output_name, layers.linear(width, width, bias=False))

    def forward(
        self,
        x: Tensor,
        source: Tensor,
        mask: Tensor | None = None,
        x_rotation: Rotation | None = None,
        source_rotation: Rotation | None = None,
        memo: list[Tensor] | None = None,
    ) -> Tensor:
        """`mask` is `[B, source tokens]`: true where a token counts, or a number to add to its score.

        An empty `memo` takes the source's keys and values, and a filled one gives them.
        """
        heads = (-1, self.head_width)
        q = cheap(_placed, self.q_proj(x).unflatten(-1, heads), self.q_norm, x_rotation)
        k, v = memo or (
            cheap(_placed, self.k_proj(source).unflatten(-1, heads), self.k_norm, source_rotation),
            self.v_proj(source).unflatten(-1, heads),
        )
        if memo is not None:
            memo[:] = k, v
        return getattr(self, self.output_name)(self.attend(q, k, v, mask).flatten(2))
