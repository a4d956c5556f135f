"""Matmuls for linear layers, with custom backward passes that use less memory and bandwidth than autograd's.

Autograd would save a cast copy of every weight, and allocate a LoRA layer's two outputs and two input gradients
separately before adding them. `torch.compile` avoids that by itself, so it is given the plain formulas.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_LARGE = 1 << 28
"""Multiplications."""


def dense(weight: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Cast a weight to `dtype`, and apply its row scales if it is 8-bit."""
    return weight.to(dtype) if scale is None else weight.to(dtype).mul_(scale)


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


class _CastMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, scale: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None)
        ctx.stored = weight, scale
        return F.linear(x, dense(weight, scale, x.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        weight, scale = ctx.stored
        grad_x = grad @ dense(weight, scale, grad.dtype) if ctx.needs_input_grad[0] else None
        return grad_x, None if x is None else _rows(grad).T @ _rows(x), None


class _MatmulWithInput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None)
        ctx.weight = weight
        return x.view_as(x), F.linear(x, weight.to(x.dtype))

    @staticmethod
    def backward(ctx: Any, grad_x: Tensor, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        grad_x = grad_x.contiguous()
        _rows(grad_x).addmm_(_rows(grad), ctx.weight.to(grad.dtype))
        return grad_x, None if x is None else _rows(grad).T @ _rows(x)


class _AddFrozen(torch.autograd.Function):
    """Adds a frozen matmul in place. It saves no tensor, so recomputing a block can stop before its last matmul."""

    @staticmethod
    def forward(ctx: Any, total: Tensor, x: Tensor, weight: Tensor, scale: Tensor | None) -> Tensor:
        ctx.stored = weight, scale
        ctx.mark_dirty(total)
        _rows(total).addmm_(_rows(x), dense(weight, scale, x.dtype).T)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, scale = ctx.stored
        return grad, grad @ dense(weight, scale, grad.dtype) if ctx.needs_input_grad[1] else None, None, None


def _suits_convolution(x: Tensor, weight: Tensor) -> bool:
    return not torch.compiler.is_compiling() and torch.backends.mkl.is_available() and x.numel() * len(weight) >= _LARGE


def _as_convolution(x: Tensor, weight: Tensor) -> Tensor:
    """A CPU's fp32 matmuls go to MKL, which is slow on AMD's processors. Convolutions go to oneDNN, which is not."""
    image = x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)
    return F.conv2d(image, weight[..., None, None]).permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


def matmul(x: Tensor, weight: Tensor, scale: Tensor | None = None) -> Tensor:
    """`x @ weight.T`, in the dtype of `x`."""
    if x.is_cpu and x.dtype == torch.float32 and not torch.is_grad_enabled() and _suits_convolution(x, weight):
        return _as_convolution(x, dense(weight, scale, x.dtype))
    if weight.dtype == x.dtype or torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return F.linear(x, dense(weight, scale, x.dtype))
    return _CastMatmul.apply(x, weight, scale)


def matmul_with_input(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return `x` and `matmul(x, weight)`. Pass this `x` on to `add_frozen`: its gradient is accumulated in place."""
    if torch.compiler.is_compiling() or not (x.requires_grad and torch.is_grad_enabled()):
        return x, matmul(x, weight)
    return _MatmulWithInput.apply(x, weight)


def add_frozen(total: Tensor, x: Tensor, weight: Tensor, scale: Tensor | None) -> Tensor:
    """`total + matmul(x, weight, scale)`, which may overwrite `total`."""
    if torch.compiler.is_compiling() or weight.requires_grad:
        return total + matmul(x, weight, scale)
    return _AddFrozen.apply(total.contiguous(), x, weight, scale)
