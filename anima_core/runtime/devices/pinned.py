"""Allocates pinned RAM within a limit. PyTorch caches every block that it pins, until that cache is emptied."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterable

import torch
from torch import Tensor

from .backend import Backend


def _block_size(tensor: Tensor) -> int:
    """PyTorch rounds up to a power of two, and reuses a block only for that size (CachingHostAllocator.h)."""
    return 1 << max(tensor.nbytes - 1, 0).bit_length()


def pinned_bytes(tensors: Iterable[Tensor]) -> int:
    """The RAM that pinned copies of these tensors would take."""
    return sum(map(_block_size, tensors))


class PinnedPool:
    """Tracks the blocks that PyTorch's cache holds for us, whether in use or idle."""

    def __init__(self) -> None:
        self._backend: Backend | None = None
        self._limit: float | None = None
        self._blocks = Counter[int]()
        self._used = Counter[int]()

    @property
    def held(self) -> int:
        return sum(size * count for size, count in self._blocks.items())

    def limit(self, backend: Backend) -> float:
        """The most bytes to pin. It is read once for each job, since the available RAM shrinks by what we pin."""
        if self._limit is None or self._backend is None or self._backend.device != backend.device:
            self._backend = backend
            self._limit = backend.pinned_limit()
        return self._limit

    def empty_like(self, tensor: Tensor, backend: Backend) -> Tensor | None:
        """Allocate a pinned tensor. Returns None if that would exceed the limit, or the system refuses."""
        size = _block_size(tensor)
        is_new = self._used[size] >= self._blocks[size]
        if not backend.has_streams or (is_new and self.held + size > self.limit(backend)):
            return None
        try:
            result = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        except RuntimeError:
            self._limit = self.held
            return None
        self._blocks[size] += is_new
        self._used[size] += 1
        weakref.finalize(result.untyped_storage(), self._used.subtract, [size])
        return result

    def release(self) -> None:
        """Give the idle blocks back to the system. Those that an exception still holds go at the next call."""
        had_blocks = bool(self._blocks)
        self._blocks = +self._used
        self._limit = None
        if self._backend and had_blocks:
            self._backend.empty_pinned_cache()


POOL = PinnedPool()
