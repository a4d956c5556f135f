"""How much memory a device can still give, recognising that it has run out, and getting it back."""

from __future__ import annotations

import gc
import re
import traceback
from contextlib import suppress
from pathlib import Path

import torch

from .precision import free_device_memory


def free_memory(device: torch.device) -> int | None:
    """Bytes, or None where the system does not say, or swaps in place of ending the process."""
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + idle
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
