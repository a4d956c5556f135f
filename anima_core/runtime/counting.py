"""Counts allocated and freed tensor bytes on any device, including meta, which has no allocator statistics."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_PLAIN = (Tensor, torch.nn.Parameter)
_meta_results: dict[Hashable, tuple[torch.Size, tuple[int, ...], torch.dtype]] = {}
"""PyTorch works out shapes on the meta device in Python, which takes most of an estimate's time."""


def bytes_of(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def _meta_key(operation: Any, inputs: list[Any], kwargs: Any) -> Hashable:
    """All that an operation's result on the meta device depends on, or None if it is not such an operation."""
    tensors = [x for x in inputs if isinstance(x, Tensor)]
    if not tensors or operation._schema.is_mutable or not all(type(x) in _PLAIN and x.is_meta for x in tensors):
        return None
    described = ((x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else repr(x) for x in inputs)
    return operation, *(kwargs or ()), *described


class ByteCounter(TorchDispatchMode):
    """Tracks the live and peak bytes of tensors created inside it. It does not see kernels' scratch space."""

    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0

    def changed(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs = tree_leaves((args, kwargs))
        known = {id(x.untyped_storage()) for x in inputs if isinstance(x, Tensor)}
        key = _meta_key(operation, inputs, kwargs)
        if key in _meta_results:
            shape, strides, dtype = _meta_results[key]
            result = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        else:
            result = operation(*args, **(kwargs or {}))
            if key and type(result) is Tensor and result.is_meta and id(result.untyped_storage()) not in known:
                _meta_results[key] = result.shape, result.stride(), result.dtype
        for storage in (x.untyped_storage() for x in tree_leaves(result) if isinstance(x, Tensor)):
            if id(storage) not in known:
                known.add(id(storage))
                self.changed(storage.nbytes())
                weakref.finalize(storage, self.changed, -storage.nbytes())
        return result
