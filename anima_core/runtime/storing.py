"""Chooses the dtypes in which frozen weights are stored."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from ..base.errors import require
from ..weights.lazy import Entry, Weights
from .devices import backend_of
from .precision import storage_dtype

_FP16_MAX = torch.finfo(torch.float16).max


def _within_fp16(weights: Weights) -> Weights:
    def read(key: str) -> Tensor:
        tensor = weights.read(key)
        low, high = map(float, tensor.aminmax()) if tensor.dtype != torch.float16 and not tensor.is_meta else (0, 0)
        require(
            not max(-low, high) > _FP16_MAX,
            f"{weights.name} cannot run in fp16: {key} holds {max(-low, high):.3g}, which overflows. "
            "Choose bf16 or fp32.",
        )
        return tensor

    return replace(weights, read=read)


def stored_for(weights: Weights, compute: torch.dtype, device: torch.device, keep_narrow: bool) -> Weights:
    """Cast weights for a compute dtype. With `keep_narrow`, only matrices of over 16 bits; layers cast the rest."""
    source = _within_fp16(weights) if compute == torch.float16 else weights
    dtype = storage_dtype(compute)
    if not backend_of(device).holds_fp8:
        source = replace(source, packed={})
    if not (keep_narrow and dtype):
        return source.cast(dtype)
    downcast = {key: Entry(e.shape, dtype) for key, e in source.entries.items() if e.dtype.itemsize > 2 == len(e.shape)}
    entries = {**source.entries, **downcast}
    return replace(source, entries=entries, read=lambda key: source.read(key).to(entries[key].dtype))
