"""The questions that each back end answers, and the answers for a CPU."""

from __future__ import annotations

import platform
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import psutil
import torch

from . import host


class Backend:
    """The defaults are the cautious ones, for a back end that has no class of its own."""

    is_gpu = True
    has_own_memory = True
    """Whether moving a tensor to RAM frees anything."""
    has_streams = False
    has_fused_adamw = False
    holds_fp8 = True
    has_linalg = False
    """Whether QR and SVD run on it."""
    has_fused_vae_attention = False
    """Whether SDPA can be trusted with the VAE's one wide head, at any resolution."""
    writes_strided_out = True
    """Whether an `out=` tensor may be a slice of another."""
    prefers_channels_last = True

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def describe(self) -> dict[str, str]:
        """Facts for a bug report."""
        return {"backend": self.device.type, "device": str(self.device)}

    # Precision and kernels

    def supports_bf16(self) -> bool:
        """Whether it runs at all. `auto_dtype` says whether it is a good choice."""
        return True

    def auto_dtype(self) -> torch.dtype:
        return host.current.compute_dtype(self.device) if host.current else self._best_dtype()

    def _best_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.supports_bf16() else torch.float16

    def attention_kernels(self, training: bool) -> tuple[str, ...]:
        """The fused kernels that are worth a trial, fastest first."""
        return ()

    def unfolds_convolution(self, dims: int, dtype: torch.dtype) -> bool:
        """Whether a convolution would copy its input once for each position of its kernel."""
        return False

    # Memory

    def free_memory(self) -> int | None:
        """The bytes that tensors can still take, or None if that is unknown."""
        return None

    def allocated_memory(self) -> int:
        """The bytes of this process's tensors in the device's own memory."""
        return 0

    def capped(self, limit: float | None = None) -> AbstractContextManager[None]:
        """Raise an out-of-memory error beyond what is free now, or beyond `limit` more bytes."""
        return nullcontext()

    def keep_within_cap(self) -> None:
        """Called between steps, for an allocator whose cap leaves out its cache."""

    def reset_peak_memory(self) -> None: ...

    def peak_memory(self) -> int | None:
        """The most that `allocated_memory` has been since the reset, or None if the allocator keeps no record."""
        return None

    def empty_cache(self) -> None:
        """Return unused device memory to the system."""

    # Streams and pinned RAM

    def synchronize(self) -> None: ...

    @property
    def streams(self) -> Any:
        """With `has_streams`, the module that has `Stream`, `stream` and `current_stream`."""
        return getattr(torch, self.device.type)

    def pinned_limit(self) -> float:
        """The bytes of RAM that a job may pin."""
        return 0

    def empty_pinned_cache(self) -> None:
        """Return unused pinned RAM to the system."""

    # Several processes

    def device_count(self) -> int:
        """How many of its devices processes can be spread over. 0 is one that they all share."""
        return 0

    def collectives(self) -> str | None:
        """The `torch.distributed` back end that needs one device for each process. None is Gloo."""
        return None

    def make_current(self) -> None: ...


class Meta(Backend):
    """Where memory is planned. It stands for a GPU with a fused attention kernel."""

    is_gpu = has_own_memory = False


class Cpu(Backend):
    is_gpu = has_own_memory = False
    has_fused_adamw = has_linalg = has_fused_vae_attention = True

    def describe(self) -> dict[str, str]:
        name = f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
        return {"backend": "CPU", "device": name}

    def auto_dtype(self) -> torch.dtype:
        """Half precision can be a hundred times slower."""
        return torch.float32

    def free_memory(self) -> int:
        return psutil.virtual_memory().available
