"""Frozen layers whose matmuls run in int8, forward and backward.

Activations get a scale for each token. A few channels can be a hundred times the rest, and would leave those no
resolution, so the largest are multiplied in the activations' own dtype.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

OUTLIERS = 32
MIN_ROWS = 17
MULTIPLE = 8
"""What CUDA's `_int_mm` needs of the rows, and of the other two sizes."""


def _product(rows: Tensor, columns: Tensor) -> Tensor:
    """`rows @ columns.T` in fp32. `columns` is int8 and contiguous, since the kernel is fast only in that order."""
    channels = rows.abs().amax(0).topk(min(OUTLIERS, rows.shape[1] // 4)).indices
    exact = rows.index_select(1, channels) @ (columns.index_select(1, channels).to(rows.dtype) / 128).T
    rest = rows.index_fill(1, channels, 0).float()
    scale = rest.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
    return torch._int_mm((rest / scale).round().to(torch.int8), columns.T) * scale + exact.float() * 128


class _Int8Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
        ctx.weight = weight
        ctx.scale = scale
        return (_product(x.flatten(0, -2), weight) * scale.T).to(x.dtype).unflatten(0, x.shape[:-1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        largest = ctx.scale.amax()  # the gradient times the scales themselves would underflow in fp16
        rows = grad.flatten(0, -2) * (ctx.scale / largest).T.to(grad.dtype)
        grad_x = _product(rows, ctx.weight.T.contiguous()) * largest
        return grad_x.to(grad.dtype).unflatten(0, grad.shape[:-1]), None, None


def has_enough_rows(x: Tensor) -> bool:
    return x.is_cpu or x.numel() >= MIN_ROWS * x.shape[-1]


def int8_linear(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    """`x @ (weight * scale).T`, for an int8 weight with a scale for each row."""
    return _Int8Linear.apply(x, weight, scale)
