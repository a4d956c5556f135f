"""The interface that each device backend implements, and the CPU's implementation."""

from __future__ import annotations

import platform
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import psutil
import torch

from . import host


class Backend:
    """A device's capabilities and memory functions. The defaults are safe for a device type that has no subclass."""

    is_gpu = True
    has_own_memory = True
    """Whether moving a tensor to RAM frees anything."""
    has_streams = False
    has_fused_adamw = False
    has_fused_rms_norm = False
    """Whether `F.rms_norm` is one kernel in each direction."""
    holds_fp8 = True
    has_linalg = False
    """Whether QR and SVD run on it."""
    has_fused_vae_attention = False
    """Whether SDPA can be trusted with the VAE's single large head, at any resolution."""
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
        """Whether bf16 runs at all. `auto_dtype` says whether it is a good choice."""
        return True

    def auto_dtype(self) -> torch.dtype:
        return host.current.compute_dtype(self.device) if host.current else self._best_dtype()

    def _best_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.supports_bf16() else torch.float16

    def attention_kernels(self, training: bool) -> tuple[str, ...]:
        """The fused kernels to try, fastest first."""
        return ()

    def has_triton(self) -> bool:
        """Whether `torch.compile` is likely to work here, and to make a step faster."""
        return False

    def unfolds_convolution(self, dims: int, dtype: torch.dtype) -> bool:
        """Whether a convolution would copy its input once for each position of its kernel."""
        return False

    # Memory

    def free_memory(self) -> int | None:
        """The bytes that can still be allocated, or None if that is unknown."""
        return None

    def allocated_memory(self) -> int:
        """The bytes of this process's tensors in the device's own memory."""
        return 0

    def capped(self, limit: float | None = None) -> AbstractContextManager[None]:
        """Raise an out-of-memory error beyond what is free now, or beyond `limit` more bytes."""
        return nullcontext()

    def keep_within_cap(self) -> None:
        """Trim the allocator's cache between steps, if its cap does not count the cache."""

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
        """The number of devices for multi-process training. 0 means that all processes share one."""
        return 0

    def collectives(self) -> str | None:
        """The `torch.distributed` backend to use when each process has its own device. None means Gloo."""
        return None

    def make_current(self) -> None: ...


class Meta(Backend):
    """The meta device, on which VRAM is estimated. It imitates a GPU with a fused attention kernel."""

    is_gpu = has_own_memory = False


class Cpu(Backend):
    is_gpu = has_own_memory = False
    has_fused_adamw = has_linalg = has_fused_vae_attention = True

    def describe(self) -> dict[str, str]:
        name = f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
        return {"backend": "CPU", "device": name}

    def auto_dtype(self) -> torch.dtype:
        """Always fp32, because half precision can be a hundred times slower."""
        return torch.float32

    def free_memory(self) -> int:
        return psutil.virtual_memory().available
