"""Taking a device's memory for a job, recognising that it has run out, and giving it back."""

from __future__ import annotations

import gc
import re
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from ..base.errors import cleaning_up
from .devices import backend_of, default_backend
from .devices.pinned import POOL
from .devices.switches import training_switches

_OUT_OF_MEMORY = re.compile(
    r"out.?of.?(device.|host.)?memory|not enough memory|can't allocate memory|alloc(ation)?_?failed"
    r"|OUT_OF_RESOURCES|Invalid buffer size",
    re.IGNORECASE,
)
"""As cuBLAS, cuDNN, MIOpen, Level Zero, Metal and the CPU's allocator say it."""


def has_own_memory(device: torch.device) -> bool:
    """Whether moving a tensor to RAM frees anything."""
    return backend_of(device).has_own_memory


def free_memory(device: torch.device) -> int | None:
    """The bytes that tensors can still take there, or None if that is unknown."""
    return backend_of(device).free_memory()


def capped(device: torch.device, limit: float | None = None) -> AbstractContextManager[None]:
    """Make a GPU run out of memory at what is free now, or at `limit` more bytes. Windows would spill into RAM."""
    return backend_of(device).capped(limit)


@contextmanager
def claimed(device: torch.device, limit: float | None = None) -> Iterator[None]:
    """Set the process up for training on a device. However that ends, it is left as it was found."""
    try:
        with capped(device, limit), training_switches():
            yield
    finally:
        if backend_of(device).is_gpu:
            gc.collect()
            free_device_memory()


def free_device_memory() -> None:
    """Give cached VRAM and pinned RAM back to the system."""
    with cleaning_up("Emptying the GPU's cache"):
        default_backend().empty_cache()
    with cleaning_up("Releasing pinned RAM"):
        POOL.release()


def is_out_of_memory(error: BaseException) -> bool:
    """Only PyTorch's GPU allocators have an exception of their own."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(str(error)))


def release_frames(error: BaseException) -> None:
    """Free what the calls that an exception has left were holding, which lives as long as the exception does."""
    seen: set[int] = set()
    cause: BaseException | None = error
    while cause is not None and id(cause) not in seen:
        seen.add(id(cause))
        traceback.clear_frames(cause.__traceback__)
        cause = cause.__context__
    gc.collect()
    free_device_memory()
