"""Lets the program that embeds the library, such as ComfyUI, override what the backends detect about the GPU."""

from __future__ import annotations

from typing import Protocol

import torch


class Host(Protocol):
    def compute_dtype(self, device: torch.device) -> torch.dtype:
        """The dtype that is both correct and fast on this GPU."""

    def vram_reserve(self) -> float:
        """The bytes of VRAM to leave to other programs."""

    def pinned_limit(self) -> float:
        """The bytes of RAM that may still be pinned."""

    def allows_async_copies(self, device: torch.device) -> bool: ...

    def trusts_fused_attention(self) -> bool: ...


current: Host | None = None


def use_host(host: Host | None) -> None:
    global current
    current = host
