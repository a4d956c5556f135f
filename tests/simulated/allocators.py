"""The allocators for VRAM and for pinned RAM."""

import weakref
from collections import Counter

import torch

from .machines import ASYNC, GIB


class Vram:
    """c10/cuda/CUDACachingAllocator.cpp and c10/cuda/CUDAMallocAsyncAllocator.cpp, without their fragmentation."""

    def __init__(self, machine):
        self.machine = machine
        self.allocated = self.reserved = self.peak = 0
        self.others = machine.taken
        self.has_spilled = False
        # lazy_init_device in CUDAMallocAsyncAllocator.cpp starts the limit at UINT64_MAX.
        self.limit = 2**64 - 1 if machine.allocator == ASYNC else None

    def fraction(self):
        """getMemoryFraction in both files."""
        return 1.0 if self.limit is None else self.limit / self.machine.total

    def set_fraction(self, fraction):
        """setMemoryFraction in both files."""
        assert 0 <= fraction <= 1
        self.limit = None if fraction == 1 and self.machine.allocator != ASYNC else int(fraction * self.machine.total)

    @property
    def is_capped(self):
        return self.limit is not None and self.limit < self.machine.total

    def free_and_total(self):
        free = self.machine.total - self.others + self.machine.unreported - self.reserved
        return max(int(free), 0), self.machine.total

    def take(self, size):
        """Windows' driver falls back to RAM where others fail, so there only the limit raises."""
        wanted = self.allocated + size
        is_full = wanted + self.others > self.machine.total
        if (self.limit is not None and wanted > self.limit) or (is_full and not self.machine.is_windows):
            raise torch.OutOfMemoryError("Allocation on device 0 would exceed allowed memory. (out of memory)")
        self.has_spilled |= is_full
        self.allocated, self.reserved, self.peak = wanted, max(self.reserved, wanted), max(self.peak, wanted)

    def adopt(self, storage):
        self.take(storage.nbytes())
        storage.vram = size = [storage.nbytes()]
        weakref.finalize(storage, lambda: self.give(size[0]))

    def resize(self, storage, size):
        if size > storage.vram[0]:
            self.take(size - storage.vram[0])
        else:
            self.give(storage.vram[0] - size)
        storage.vram[0] = size

    def give(self, size):
        self.allocated -= size

    def empty_cache(self):
        self.reserved = self.allocated

    def reset_peak(self):
        self.peak = self.allocated

    def stats(self):
        used = {"all": {"current": self.allocated, "peak": self.peak}}
        return {"allocated_bytes": used, "active_bytes": used, "reserved_bytes": {"all": {"current": self.reserved}}}


class PinnedRam:
    """aten/src/ATen/core/CachingHostAllocator.h: sizes are rounded up to powers of two, and freed blocks are kept."""

    def __init__(self, machine):
        # ComfyUI's comfy/model_management.py, at MAX_PINNED_MEMORY, reports the limit for Windows.
        self.most = machine.ram_gib * GIB * (0.5 if machine.is_windows else 1)
        self.idle, self.held, self.peak = Counter(), 0, 0

    def adopt(self, storage):
        size = 1 << max(storage.nbytes() - 1, 0).bit_length()
        if self.idle[size]:
            self.idle[size] -= 1
        elif self.held + size > self.most:
            raise RuntimeError("CUDA error: out of memory")
        else:
            self.held += size
            self.peak = max(self.peak, self.held)
        storage.is_pinned_ram = True
        weakref.finalize(storage, self.idle.update, [size])

    def empty_cache(self):
        self.held -= sum(size * count for size, count in self.idle.items())
        self.idle.clear()
