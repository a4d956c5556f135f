"""Linear layers' matmuls, with backward passes that keep and move less than autograd's own.

Autograd would keep a cast copy of every weight, and would write each summand of an adapted layer out in full. A
compiler finds all this by itself, so it is shown the plain formulas.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def dense(weight: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """A stored weight's values. `scale` is that of an 8-bit one's rows."""
    return weight.to(dtype) if scale is None else weight.to(dtype).mul_(scale)


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, scale: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None)
        ctx.stored = weight, scale
        return F.linear(x, dense(weight, scale, x.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,), (weight, scale) = ctx.saved_tensors, ctx.stored
        for_x = grad @ dense(weight, scale, grad.dtype) if ctx.needs_input_grad[0] else None
        return for_x, None if x is None else _rows(grad).T @ _rows(x), None


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None)
        ctx.weight = weight
        return x.view_as(x), F.linear(x, weight.to(x.dtype))

    @staticmethod
    def backward(ctx: Any, for_x: Tensor, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,), for_x = ctx.saved_tensors, for_x.contiguous()
        _rows(for_x).addmm_(_rows(grad), ctx.weight.to(grad.dtype))
        return for_x, None if x is None else _rows(grad).T @ _rows(x)


class _AddFrozen(torch.autograd.Function):
    """It saves no tensor, so a checkpointed block's replay ends before its last matmul."""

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


def matmul(x: Tensor, weight: Tensor, scale: Tensor | None = None) -> Tensor:
    """`x @ weight.T`, in the type of `x`."""
    if weight.dtype == x.dtype or torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return F.linear(x, dense(weight, scale, x.dtype))
    return _Cast.apply(x, weight, scale)


def tapped(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """`x` and its `matmul`. The gradient of the one is added into the other's, so pass that `x` to `add_frozen`."""
    if torch.compiler.is_compiling() or not (x.requires_grad and torch.is_grad_enabled()):
        return x, matmul(x, weight)
    return _Tap.apply(x, weight)


def add_frozen(total: Tensor, x: Tensor, weight: Tensor, scale: Tensor | None) -> Tensor:
    """`total + matmul(x, weight, scale)`, which may overwrite `total`."""
    if torch.compiler.is_compiling() or weight.requires_grad:
        return total + matmul(x, weight, scale)
    return _AddFrozen.apply(total.contiguous(), x, weight, scale)
