"""Apple's GPUs, whose memory is the RAM. Their SDPA stores the whole attention matrix, so it is not used."""

from __future__ import annotations

import platform

import psutil
import torch

from .backend import Backend


class Mps(Backend):
    has_own_memory = holds_fp8 = writes_strided_out = prefers_channels_last = False

    def describe(self) -> dict[str, str]:
        return {
            "backend": f"MPS, macOS {platform.mac_ver()[0]}",
            "device": "Apple GPU",
            "vram": f"{torch.mps.recommended_max_memory() / 2**30:.1f} GiB of the RAM",
        }

    def supports_bf16(self) -> bool:
        return torch.backends.mps.is_macos_or_newer(14, 0)

    def free_memory(self) -> int:
        """The lower of Metal's recommended limit and the available RAM. Beyond either, macOS swaps."""
        in_ram = psutil.virtual_memory().available + torch.mps.driver_allocated_memory()
        return max(min(torch.mps.recommended_max_memory(), in_ram) - torch.mps.current_allocated_memory(), 0)

    def empty_cache(self) -> None:
        torch.mps.empty_cache()

    def synchronize(self) -> None:
        torch.mps.synchronize()
