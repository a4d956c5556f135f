"""GPUs with VRAM of their own. `torch.cuda` and `torch.xpu` have the same functions for it."""

from __future__ import annotations

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import psutil
import torch

from ...base.errors import cleaning_up
from . import host
from .backend import Backend

_RESERVE, _WINDOWS_RESERVE = 400e6, 700e6
"""VRAM for the libraries' own allocations and the desktop. Windows reports more as free than a process can keep."""
_PINNED_SHARE, _UNPINNED_RAM = 0.4, 2e9
"""Windows refuses to pin more than half of the RAM, and elsewhere more would starve the system."""

_fractions: dict[torch.device, float] = {}
"""The caps that are set now. PyTorch 2.5 has no function that reads them."""


def has_windows_driver() -> bool:
    """True on Windows and WSL. That driver spills VRAM into RAM instead of failing, which is many times slower."""
    return platform.system() == "Windows" or "microsoft" in platform.release().lower()


class DiscreteGpu(Backend):
    has_fused_adamw = has_linalg = True

    def __init__(self, device: torch.device) -> None:
        self.module: Any = getattr(torch, device.type)
        self._named = device

    @cached_property
    def device(self) -> torch.device:  # type: ignore[override]
        index = self._named.index
        return torch.device(self._named.type, self.module.current_device() if index is None else index)

    @property
    def properties(self) -> Any:
        return self.module.get_device_properties(self.device)

    def describe(self) -> dict[str, str]:
        return {"device": self.properties.name, "vram": f"{self.properties.total_memory / 2**30:.1f} GiB"}

    def _free_and_total(self) -> tuple[int, int]:
        return self.module.mem_get_info(self.device)

    def _reserve(self, total: int) -> float:
        if host.current:
            return host.current.vram_reserve()
        return _WINDOWS_RESERVE if has_windows_driver() else _RESERVE

    def _fraction(self) -> float:
        """The current cap as a share of the VRAM. Until it is set, cudaMallocAsync reports one far above 1."""
        if hasattr(self.module, "get_per_process_memory_fraction"):
            return min(self.module.get_per_process_memory_fraction(self.device), 1.0)
        return _fractions.get(self.device, 1.0)

    def _set_fraction(self, fraction: float) -> None:
        if hasattr(self.module, "set_per_process_memory_fraction"):
            self.module.set_per_process_memory_fraction(float(fraction), self.device)

    def _usable_and_total(self) -> tuple[float, int]:
        """The most that this process's allocator should hold, and the size of the VRAM."""
        free, total = self._free_and_total()
        usable = self.module.memory_reserved(self.device) + max(free - self._reserve(total), 0)
        return min(usable, total * self._fraction()), total

    def free_memory(self) -> int:
        return max(int(self._usable_and_total()[0]) - self.allocated_memory(), 0)

    def allocated_memory(self) -> int:
        return self.module.memory_allocated(self.device)

    @contextmanager
    def capped(self, limit: float | None = None) -> Iterator[None]:
        self.empty_cache()
        usable, total = self._usable_and_total()
        previous = self._fraction()
        outer = dict(_fractions)
        fraction = min(usable / total, (self.allocated_memory() + (limit or total)) / total, previous)
        self._set_fraction(fraction := max(fraction, 1e-9))  # XPU refuses 0
        _fractions[self.device] = fraction
        try:
            yield
        finally:
            _fractions.clear()
            _fractions.update(outer)
            with cleaning_up("Lifting the VRAM cap"):
                self._set_fraction(previous)

    def reset_peak_memory(self) -> None:
        self.module.reset_peak_memory_stats(self.device)

    def peak_memory(self) -> int:
        return self.module.max_memory_allocated(self.device)

    def empty_cache(self) -> None:
        self.module.empty_cache()

    def synchronize(self) -> None:
        self.module.synchronize(self.device)

    @property
    def has_streams(self) -> bool:  # type: ignore[override]
        return host.current.allows_async_copies(self.device) if host.current else True

    def pinned_limit(self) -> float:
        if not self.has_streams:
            return 0
        ram = psutil.virtual_memory()
        own = min(ram.total * _PINNED_SHARE, ram.available - _UNPINNED_RAM)
        return max(min(own, host.current.pinned_limit()) if host.current else own, 0)

    def empty_pinned_cache(self) -> None:
        """Wait for pending copies, then free idle pinned RAM. Older PyTorch has only the private function."""
        self.synchronize()
        public = getattr(getattr(torch, "accelerator", None), "empty_host_cache", None)
        if empty := public or getattr(torch._C, "_host_emptyCache", None):
            empty()

    def device_count(self) -> int:
        return self.module.device_count()

    def make_current(self) -> None:
        self.module.set_device(self.device)
