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
        """Asked for `efficient`, it would write the scores out."""
        return "flash", "onednn"

    def _free_and_total(self) -> tuple[int, int]:
        """PyTorch 2.5 cannot ask. Some drivers refuse to tell, and others leave out what this process holds."""
        total = self.properties.total_memory
        free = total - torch.xpu.memory_reserved(self.device)
        with suppress(AttributeError, RuntimeError):
            free = min(free, torch.xpu.mem_get_info(self.device)[0])
        return free, total

    def collectives(self) -> str | None:
        return "xccl" if dist.is_backend_available("xccl") else None
