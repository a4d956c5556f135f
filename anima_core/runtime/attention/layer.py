"""The attention module that networks use, whose kernel is set from outside."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .chunked import chunked_attention
from .kernels import MATH, Kernel, sdpa


class _MetaAttention(torch.autograd.Function):
    """Imitates a fused kernel on the meta device, by saving the same tensors, so that VRAM estimates are right."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        result = torch.empty_like(q)
        ctx.save_for_backward(q, k, v, result, q.new_empty(q.shape[:-1], dtype=torch.float32))
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(torch.empty_like, ctx.saved_tensors[:3]))


class Attend(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.kernel = Kernel()

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        """Attend with the chosen kernel. The fast ones take no `[B, keys]` mask, so a masked call uses SDPA."""
        if self.kernel.split and len(q) > 1:
            items = (slice(index, index + 1) for index in range(len(q)))
            return torch.cat([self._attend(q[i], k[i], v[i], None if mask is None else mask[i]) for i in items])
        return self._attend(q, k, v, mask)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        if self.kernel.name == MATH:
            return chunked_attention(q, k, v, mask)
        if q.is_meta:
            return _MetaAttention.apply(q, k, v)
        return self.kernel.mix(q, k, v) if mask is None else sdpa(q, k, v, mask)


def attention_layers(modules: Iterable[nn.Module]) -> Iterator[Attend]:
    return (layer for module in modules for layer in module.modules() if isinstance(layer, Attend))


def use_kernel(modules: Iterable[nn.Module], kernel: Kernel) -> None:
    for layer in attention_layers(modules):
        layer.kernel = kernel
