"""How much memory a device can still give, recognising that it has run out, and getting it back."""

from __future__ import annotations

import gc
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from .precision import free_device_memory

_LEFT_FREE = 400e6
"""For what CUDA's libraries and the desktop take outside PyTorch's allocator."""


def has_own_memory(device: torch.device) -> bool:
    """Whether moving a tensor to RAM frees anything."""
    return device.type not in ("cpu", "mps", "meta")


def _allowed_share(device: torch.device) -> float:
    """PyTorch 2.5 does not tell."""
    return getattr(torch.cuda, "get_per_process_memory_fraction", lambda device: 1.0)(device)


@contextmanager
def capped(device: torch.device, limit: float | None = None) -> Iterator[None]:
    """Make a card run out of memory at what is free now, or at `limit` bytes. Windows would spill into RAM instead."""
    if device.type != "cuda":
        yield
        return
    index = torch.cuda.current_device() if device.index is None else device.index
    (free, total), earlier = torch.cuda.mem_get_info(index), _allowed_share(torch.device("cuda", index))
    most = min(torch.cuda.memory_reserved(index) + max(free - _LEFT_FREE, free / 2), limit or total)
    torch.cuda.set_per_process_memory_fraction(float(min(most / total, earlier)), index)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(earlier, index)


def free_memory(device: torch.device) -> int | None:
    """Bytes, or None where the system does not say, or swaps in place of ending the process."""
    if device.type == "cuda":
        device = torch.device("cuda", torch.cuda.current_device()) if device.index is None else device
        free, total = torch.cuda.mem_get_info(device)
        most = min(free + torch.cuda.memory_reserved(device), int(total * _allowed_share(device)))
        return most - torch.cuda.memory_allocated(device)
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    if device.type == "cpu":
        with suppress(OSError):
            if match := re.search(r"MemAvailable:\s*(\d+) kB", Path("/proc/meminfo").read_text()):
                return int(match[1]) * 1024
    return None


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator has an exception of its own."""
    said = re.search("out of memory|not enough memory|can't allocate memory|ALLOC_FAILED", str(error))
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (isinstance(error, RuntimeError) and bool(said))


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
