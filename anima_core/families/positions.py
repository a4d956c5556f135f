"""Rotary position embeddings (RoPE), and sinusoidal timestep features."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..runtime.devices import backend_of

Rotation = tuple[Tensor, Tensor]
"""Cosines and sines, each `[tokens, 1, head width / 2]` in fp32."""


def angles(length: int, dims: int, theta: float, device: torch.device) -> Tensor:
    """Multiply each position by each frequency. Older PyTorch would sync with the GPU on `**`, hence `torch.pow`."""
    frequencies = 1 / torch.pow(theta, torch.arange(0, dims, 2, device=device, dtype=torch.float32) / dims)
    return torch.outer(torch.arange(length, device=device, dtype=torch.float32), frequencies)


def rotation(turns: Tensor) -> Rotation:
    return turns.cos().unsqueeze(1), turns.sin().unsqueeze(1)


def video_rotation(grid: tuple[int, int, int], head_width: int, side_theta: float, device: torch.device) -> Rotation:
    """Make 3-D RoPE for frames, rows and columns. Rows and columns take a third of a head each, frames the rest."""
    side = 2 * (head_width // 6)
    axes = (
        angles(grid[0], head_width - 2 * side, 10000, device)[:, None, None],
        angles(grid[1], side, side_theta, device)[None, :, None],
        angles(grid[2], side, side_theta, device)[None, None, :],
    )
    return rotation(torch.cat([axis.expand(*grid, -1) for axis in axes], dim=-1).flatten(0, 2))


def time_features(sigma: Tensor, width: int) -> Tensor:
    frequencies = torch.pow(10000, torch.arange(width // 2, device=sigma.device, dtype=torch.float32) / -(width // 2))
    turns = sigma.float().view(-1, 1, 1) * frequencies
    return torch.cat([turns.cos(), turns.sin()], dim=-1)


def rotation_matrices(by: Rotation, dtype: torch.dtype) -> Tensor:
    """Prepare a rotation of head halves for many uses, as `[tokens, 1, input half, output half, head width / 2]`."""
    cos, sin = by
    return torch.stack([cos, sin, -sin, cos], dim=-2).unflatten(-2, (2, 2)).to(dtype)


def _rotate_halves(x: Tensor, matrices: Tensor, sign: int) -> Tensor:
    """Two kernels, each of which reads one half of `x`."""
    a, b = x.unflatten(-1, (2, -1)).chunk(2, dim=-2)
    for_a, for_b = matrices.unbind(-3 if sign > 0 else -2)
    return (a * for_a).addcmul_(b, for_b).flatten(-2)


def _rotate_interleaved(x: Tensor, by: Rotation, sign: int) -> Tensor:
    cos, sin = by
    pairs = torch.view_as_complex(x.float().contiguous().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * torch.complex(cos, sin * sign)).flatten(-2).to(x.dtype)


class _Rotate(torch.autograd.Function):
    """RoPE with a fraction of the plain formula's memory traffic. The gradient is the inverse rotation."""

    @staticmethod
    def forward(ctx: Any, rotate_by: Callable[..., Tensor], x: Tensor, by: Rotation | Tensor) -> Tensor:
        ctx.by = rotate_by, by
        return rotate_by(x, by, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        rotate_by, by = ctx.by
        return None, rotate_by(grad, by, -1), None


def rotate(x: Tensor, by: Rotation | Tensor | None, neighbours: bool = False) -> Tensor:
    """Apply RoPE. A head's first half pairs with its second half, or with `neighbours`, adjacent values pair.

    For halves, `by` may be the result of `rotation_matrices`.
    """
    if by is None:
        return x
    if not neighbours:
        matrices = by if isinstance(by, Tensor) else rotation_matrices(by, x.dtype)
        if torch.compiler.is_compiling():
            return _rotate_halves(x, matrices, 1)
        return _Rotate.apply(_rotate_halves, x, matrices)
    if not torch.compiler.is_compiling() and backend_of(x.device).writes_strided_out:
        return _Rotate.apply(_rotate_interleaved, x, by)
    cos, sin = by
    a, b = x.unflatten(-1, (-1, 2)).chunk(2, dim=-1)  # torch.compile would save a `cat` for backward
    return (a * torch.stack([cos, sin], dim=-1) + b * torch.stack([-sin, cos], dim=-1)).flatten(-2).to(x.dtype)
