"""Caps a job's VRAM, recognises out-of-memory errors, and frees memory afterwards."""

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
"""The messages of cuBLAS, cuDNN, MIOpen, Level Zero, Metal and the CPU's allocator."""


def has_own_memory(device: torch.device) -> bool:
    """Whether moving a tensor to RAM frees anything."""
    return backend_of(device).has_own_memory


def free_memory(device: torch.device) -> int | None:
    """The bytes that can still be allocated on the device, or None if that is unknown."""
    return backend_of(device).free_memory()


def capped(device: torch.device, limit: float | None = None) -> AbstractContextManager[None]:
    """Cap VRAM at what is free now, or at `limit` more bytes. Without a cap, Windows would spill into RAM."""
    return backend_of(device).capped(limit)


@contextmanager
def claimed(device: torch.device, limit: float | None = None) -> Iterator[None]:
    """Set the VRAM cap and PyTorch's global flags for training, and restore them afterwards, also after an error."""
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
    """Recognise an out-of-memory error. Only PyTorch's GPU allocators raise a special type, so messages count too."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(str(error)))


def release_frames(error: BaseException) -> None:
    """Free the tensors that an exception's traceback keeps alive."""
    seen: set[int] = set()
    cause: BaseException | None = error
    while cause is not None and id(cause) not in seen:
        seen.add(id(cause))
        traceback.clear_frames(cause.__traceback__)
        cause = cause.__context__
    gc.collect()
    free_device_memory()
