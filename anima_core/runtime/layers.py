"""Layers that compute in their input's dtype, whatever dtype their weights are stored in.

That one rule gives mixed precision without autocast on any device: bf16 weights can serve an fp32 pass,
and fp32 master weights a bf16 one.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .devices import backend_of
from .int8_matmul import has_enough_rows, int8_linear
from .matmul import dense, matmul


class Linear(nn.Linear):
    weight_scale: Tensor | None
    """With 8-bit weights, each row's scale."""
    frozen_down: Tensor | None
    frozen_up: Tensor | None
    """A frozen LoRA that is left unmerged, so that the base weight can be shared with ComfyUI's model."""
    uses_int8_matmul = False

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        for name in ("weight_scale", "frozen_down", "frozen_up"):
            self.register_parameter(name, None)

    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(x.dtype)
        if x.dtype == self.weight.dtype:
            return with_frozen_lora(self, x, F.linear(x, self.weight, bias))
        if self.uses_int8_matmul and self.weight_scale is not None and has_enough_rows(x):
            y = int8_linear(x, self.weight, self.weight_scale)
        else:
            y = matmul(x, self.weight, self.weight_scale)
        y = with_frozen_lora(self, x, y)
        return y if bias is None else y + bias


def stored(layer: nn.Module) -> tuple[Any, Tensor | None]:
    """Any linear layer's weight and scale."""
    return layer.weight, getattr(layer, "weight_scale", None)


def with_frozen_lora(layer: Any, x: Tensor, y: Tensor) -> Tensor:
    """Add the layer's frozen LoRA, if any, to `y`, which is the output of its `stored` weight."""
    if getattr(layer, "frozen_up", None) is None:
        return y
    return y + matmul(matmul(x, layer.frozen_down), layer.frozen_up)


def whole_weight(layer: Any) -> Tensor:
    """Return the dequantized weight plus any frozen LoRA, in fp32. It may be the layer's own tensor, not a copy."""
    weight = dense(*stored(layer), torch.float32)
    if getattr(layer, "frozen_up", None) is None:
        return weight
    return torch.addmm(weight, layer.frozen_up.float(), layer.frozen_down.float())


class _RMSNorm(torch.autograd.Function):
    """For devices without a fused kernel. PyTorch's own formula would make and save several fp32 copies of `x`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = x.to(torch.float32, copy=True)
        rstd = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, rstd)
        ctx.weight = weight
        return wide.mul_(rstd).mul_(weight).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, rstd = ctx.saved_tensors
        weight = ctx.weight.float()
        normed = x.to(torch.float32, copy=True).mul_(rstd)
        wide = grad.to(torch.float32, copy=True)
        both = normed * wide
        grad_weight = both.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        along = (both @ weight).unsqueeze(-1)
        return (
            wide.mul_(weight).addcmul_(normed, along, value=-1 / x.shape[-1]).mul_(rstd).to(x.dtype),
            grad_weight,
            None,
        )


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        eps = torch.finfo(x.dtype).eps if self.eps is None else self.eps
        if torch.compiler.is_compiling():  # in older versions, F.rms_norm would make the token count static
            wide = x.float()
            return (wide * wide.square().mean(-1, keepdim=True).add(eps).rsqrt() * self.weight).to(x.dtype)
        if x.ndim > 1 and len(self.normalized_shape) == 1 and not backend_of(x.device).has_fused_rms_norm:
            return _RMSNorm.apply(x, self.weight, eps)
        return F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), eps)


class LayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.bias.to(x.dtype), self.eps)


def put_modules(model: nn.Module, modules: Mapping[str, nn.Module]) -> None:
    """Replace the modules at these paths."""
    for path, module in modules.items():
        owner, _, name = path.rpartition(".")
        setattr(model.get_submodule(owner), name, module)


def use_own_linears(model: nn.Module) -> None:
    """Replace the linear layers of another library's model with ours, before its weights are loaded."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Linear):
            put_modules(model, {name: Linear(layer.in_features, layer.out_features, bias=layer.bias is not None)})


@dataclass(frozen=True)
class Layers:
    """The classes that a network is built from. A host can pass its own, if they compute in the input's dtype."""

    linear: Callable[..., nn.Module] = Linear
    rms_norm: Callable[..., nn.Module] = RMSNorm
    embedding: Callable[..., nn.Module] = nn.Embedding


PLAIN = Layers()
