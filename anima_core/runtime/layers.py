"""Layers that compute in their input's dtype, whatever dtype their weights are stored in.

That one rule gives mixed precision without autocast on any device: bf16 weights can serve an fp32 pass,
and fp32 master weights a bf16 one.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .matmul import dense, matmul

# PyTorch 2.5 computes RMSNorm in its input's dtype, where fp16 gives NaN gradients for the text's zero padding.
_NORMS_IN_FP32 = torch.__version__ >= "2.7"


class Linear(nn.Linear):
    weight_scale: Tensor | None
    """With 8-bit weights, each row's scale."""
    frozen_down: Tensor | None
    frozen_up: Tensor | None
    """A frozen LoRA that is left unmerged, so that the base weight can be shared with ComfyUI's model."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        for name in ("weight_scale", "frozen_down", "frozen_up"):
            self.register_parameter(name, None)

    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(x.dtype)
        if x.dtype == self.weight.dtype:
            return with_frozen_lora(self, x, F.linear(x, self.weight, bias))
        y = with_frozen_lora(self, x, matmul(x, self.weight, self.weight_scale))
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


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        upcast = x if _NORMS_IN_FP32 else x.float()
        if not _NORMS_IN_FP32 and torch.compiler.is_compiling():  # F.rms_norm would make the token count static
            return (upcast * upcast.square().mean(-1, keepdim=True).add(self.eps or 0).rsqrt() * self.weight).to(
                x.dtype
            )
        return F.rms_norm(upcast, self.normalized_shape, self.weight.to(upcast.dtype), self.eps).to(x.dtype)


class LayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.bias.to(x.dtype), self.eps)


def use_own_linears(model: nn.Module) -> None:
    """Replace the linear layers of another library's model with ours, before its weights are loaded."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Linear):
            owner, _, attribute = name.rpartition(".")
            own = Linear(layer.in_features, layer.out_features, bias=layer.bias is not None)
            setattr(model.get_submodule(owner), attribute, own)


@dataclass(frozen=True)
class Layers:
    """The classes that a network is built from. A host can pass its own, if they compute in the input's dtype."""

    linear: Callable[..., nn.Module] = Linear
    rms_norm: Callable[..., nn.Module] = RMSNorm
    embedding: Callable[..., nn.Module] = nn.Embedding


PLAIN = Layers()
