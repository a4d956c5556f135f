"""The host's weights as tensors of ours, in the same memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import comfy
import torch
from torch import Tensor

from ...anima_core.weights.lazy import PLAIN_DTYPES, Packed, Parts
from ...anima_core.weights.scaled import row_scales

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def shared(weight: Tensor) -> Tensor:
    """The same memory as a tensor that autograd accepts, which one that was made inside a node is not."""
    alias = torch.empty(0, dtype=weight.dtype)
    return alias.set_(weight.untyped_storage(), weight.storage_offset(), weight.shape, weight.stride())


def _factors(patch: Sequence[Any]) -> tuple[Tensor, Tensor, float] | None:
    """Down, up and their scale, if the patch is a plain LoRA."""
    strength, adapter, of_model, offset, function = patch
    if not isinstance(adapter, comfy.weight_adapter.LoRAAdapter) or of_model != 1 or offset or function:
        return None
    up, down, alpha, *others = adapter.weights
    if up.ndim != 2 or any(other is not None for other in others):
        return None
    return down, up, strength * (1 if alpha is None else alpha / len(down))


def parts_of(weight: Any, patches: Sequence[Any]) -> Packed | None:
    """For a matrix that is fp8 with one scale or none, or that has only plain LoRAs on it, or both."""
    values = getattr(weight, "_qdata", weight)
    scale = getattr(getattr(weight, "_params", None), "scale", None)
    loras = [
        lora for patch in patches if (lora := _factors(patch)) and (len(lora[1]), lora[0].shape[1]) == weight.shape
    ]
    is_plain = values is weight and type(weight) in (Tensor, torch.nn.Parameter)
    is_known = is_plain or (values.dtype in _FP8 and scale is not None and scale.numel() == 1)
    is_worth_it = values.dtype in _FP8 or (bool(loras) and values.dtype in PLAIN_DTYPES)
    if not (
        is_known and is_worth_it and len(loras) == len(patches) and values.ndim == 2 and values.shape == weight.shape
    ):
        return None

    @torch.no_grad()
    def parts() -> Parts:
        own = Parts(
            shared(values.cpu()), None if scale is None else row_scales(torch.tensor(float(scale)), len(values))
        )
        if not loras:
            return own
        down = torch.cat([down.cpu().float() for down, _, _ in loras])
        return own._replace(down=down, up=torch.cat([up.cpu().float() * times for _, up, times in loras], dim=1))

    return parts
