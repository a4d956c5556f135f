"""Frozen linear layers with their LoRAs as one autograd step, with a hand-written backward pass.

Layers that read the same input, such as Q, K and V, share their down projections and one gradient for that input.
Every sum is made by a matmul itself, and the fp32 LoRA weights are cast by one kernel for all of them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .devices import backend_of
from .matmul import dense

_SMALL_DIVISOR = 64
"""Cast weights of at most 1/64 of the input's size are saved. Larger ones are cast again in the backward pass."""


class LoraOperands(NamedTuple):
    """A layer that computes `x @ (weight + scale * up @ down).T + bias`. Only `down` and `up` may be trained."""

    weight: Tensor
    weight_scale: Tensor | None
    """With 8-bit weights, each row's scale."""
    bias: Tensor | None
    down: Tensor
    up: Tensor
    scale: float


def _parts(x: Tensor, count: int, dim: int = 0) -> tuple[Tensor, ...]:
    return (x,) if count == 1 else x.chunk(count, dim)


def _cast(layers: Sequence[LoraOperands], like: Tensor) -> tuple[Tensor, Tensor]:
    """Cast the LoRA weights, and join the layers' rows: `[layers * rank, inputs]` and `[layers * outputs, rank]`."""
    count = len(layers)
    rank, inputs = layers[0].down.shape
    outputs = layers[0].up.shape[0]
    downs = like.new_empty(count * rank, inputs)
    ups = like.new_empty(count * outputs, rank)
    sources = [one.down for one in layers] + [one.up for one in layers]
    torch._foreach_copy_(_parts(downs, count) + _parts(ups, count), sources)
    return downs, ups


class _LoraMatmuls(torch.autograd.Function):
    """The forward pass gives the unscaled LoRA outputs alone. The backward pass is that of the whole layers."""

    @staticmethod
    def forward(ctx: Any, layers: Sequence[LoraOperands], x: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
        downs, ups = _cast(layers, x)
        hidden = F.linear(x, downs)
        ctx.layers = layers
        if any(ctx.needs_input_grad[2:]):
            are_small = (downs.numel() + ups.numel()) * _SMALL_DIVISOR <= x.numel()
            ctx.save_for_backward(x, hidden, *((downs, ups) if are_small else ()))
        if (count := len(layers)) == 1:
            return (F.linear(hidden, ups),)
        rank = ups.shape[1]
        updates = torch.bmm(hidden.view(-1, count, rank).transpose(0, 1), ups.view(count, -1, rank).mT)
        return updates.view(count, *x.shape[:-1], -1).unbind()

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        layers = ctx.layers
        saved = ctx.saved_tensors
        grads = [grad.flatten(0, -2) for grad in outer]
        count = len(layers)
        scale = layers[0].scale
        downs, ups = saved[2:] or _cast(layers, grads[0])
        grad_hidden = downs.new_empty(grads[0].shape[0], downs.shape[0])
        for grad, up, part in zip(grads, _parts(ups, count), _parts(grad_hidden, count, 1), strict=True):
            part.addmm_(grad, up, beta=0, alpha=scale)

        grad_x = None
        if ctx.needs_input_grad[1]:
            grad_x = torch.mm(grad_hidden, downs)
            for grad, layer in zip(grads, layers, strict=True):
                grad_x.addmm_(grad, dense(layer.weight, layer.weight_scale, grad.dtype))
            grad_x = grad_x.view(*outer[0].shape[:-1], -1)
        if not saved:
            return None, grad_x, *[None] * (2 * count)

        grad_ups = torch.empty_like(ups)
        hidden = saved[1].flatten(0, -2)
        for grad, used, part in zip(grads, _parts(hidden, count, 1), _parts(grad_ups, count), strict=True):
            part.addmm_(grad.T, used, beta=0, alpha=scale)
        narrow = _parts(torch.mm(grad_hidden.T, saved[0].flatten(0, -2)), count) + _parts(grad_ups, count)
        wide = [torch.empty_like(grad, dtype=layers[0].down.dtype) for grad in narrow]
        torch._foreach_copy_(wide, narrow)
        return None, grad_x, *wide


def lora_matmuls(x: Tensor, layers: Sequence[LoraOperands]) -> Sequence[Tensor]:
    """Apply layers of one shape, rank and scale to `x`, which has at least two axes.

    The frozen matmuls are added after autograd has saved what it needs, so a recomputed block stops before its last.
    """
    results = _LoraMatmuls.apply(layers, x, *[one.down for one in layers], *[one.up for one in layers])
    rows = x.data.flatten(0, -2)
    for result, layer in zip(results, layers, strict=True):
        total = result.data.flatten(0, -2)
        total.addmm_(rows, dense(layer.weight, layer.weight_scale, x.dtype).T, beta=layer.scale)
        if layer.bias is not None:
            total.add_(layer.bias.to(x.dtype))
    return results


def linears(x: Tensor, *layers: Any) -> Sequence[Tensor]:
    """Apply several linear layers to one input. In training, those whose `operands` are alike run together."""
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        found = [one for layer in layers if hasattr(type(layer), "operands") and (one := layer.operands())]
        are_alike = len(found) == len(layers) and len({(one.up.shape, one.scale) for one in found}) == 1
        if are_alike and backend_of(x.device).writes_strided_out:
            return lora_matmuls(x, found)
    return [layer(x) for layer in layers]
