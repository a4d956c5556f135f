"""Intel's GPUs."""

from __future__ import annotations

from contextlib import suppress

import torch
import torch.distributed as dist

from .discrete import DiscreteGpu


class Xpu(DiscreteGpu):
    def describe(self) -> dict[str, str]:
        return {"backend": f"XPU, driver {self.properties.driver_version}", **super().describe()}

    def supports_bf16(self) -> bool:
        return torch.xpu.is_bf16_supported()

    def attention_kernels(self, training: bool) -> tuple[str, ...]:
        """Leaves out `efficient`, for which XPU would store the whole attention matrix."""
        return "flash", "onednn"

    def _free_and_total(self) -> tuple[int, int]:
        """Estimate the free VRAM. `mem_get_info` is missing in 2.5, fails on some drivers, and overstates on others."""
        total = self.properties.total_memory
        free = total - torch.xpu.memory_reserved(self.device)
        with suppress(AttributeError, RuntimeError):
            free = min(free, torch.xpu.mem_get_info(self.device)[0])
        return free, total

    def collectives(self) -> str | None:
        return "xccl" if dist.is_backend_available("xccl") else None
