"""Counts allocated and freed tensor bytes on any device, including meta, which has no allocator statistics."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def bytes_of(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


class ByteCounter(TorchDispatchMode):
    """Tracks the live and peak bytes of tensors created inside it. It does not see kernels' scratch space."""

    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0

    def changed(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        known = {id(x.untyped_storage()) for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)}
        for storage in (x.untyped_storage() for x in tree_leaves(result) if isinstance(x, Tensor)):
            if id(storage) not in known:
                known.add(id(storage))
                self.changed(storage.nbytes())
                weakref.finalize(storage, self.changed, -storage.nbytes())
        return result
