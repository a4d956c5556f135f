"""NVIDIA's GPUs under CUDA, and AMD's under ROCm."""

from __future__ import annotations

import re
from importlib.util import find_spec

import torch
import torch.distributed as dist

from . import host
from .discrete import DiscreteGpu, has_windows_driver

_NO_TENSOR_CORES = re.compile(r"GTX 16\d\d|\bT(400|5[05]0|600|1[02]00|2000)\b|MX ?[45]50|CMP 30HX")
"""Turing chips that report the capability 7.5 like the RTX 20 series, but give NaN in fp16."""
_NO_BF16 = re.compile(r"gfx(10\d\d|90[0-79c]|8\d\d)")
"""RDNA2 and older, where bf16 is emulated. gfx908 and gfx90a are data-centre chips that have it."""
_POOL_SLACK = 0.04
"""The share of the VRAM that cudaMallocAsync's pool may hold beyond live tensors. Its cap counts only those."""
_SAFE_CUDNN_BACKWARD = 91501
"""Before 9.15.1 cuDNN's attention backward reads out of bounds unless the tokens are a multiple of 128. That error
cannot be caught, so PyTorch prefers it only from there on too (`check_prefer_cudnn_attention` in sdp_utils.cpp)."""
_BROKEN_CONV3D = range(90800, 91500)
"""These cuDNN versions get large half-precision 3-D convolutions wrong. PyTorch 2.9 and later unfold the input instead,
and 2.9.0 does so for later versions too (`use_cudnn` in Convolution.cpp)."""


class _TorchCuda(DiscreteGpu):
    has_fused_rms_norm = torch.__version__ >= "2.9"

    def unfolds_convolution(self, dims: int, dtype: torch.dtype) -> bool:
        """True if cuDNN is disabled. That flag also disables MIOpen, and ComfyUI does so on RDNA3 and later."""
        return not torch.backends.cudnn.enabled

    def collectives(self) -> str | None:
        return "nccl" if dist.is_nccl_available() else None


class Cuda(_TorchCuda):
    has_fused_vae_attention = True

    @property
    def _is_async(self) -> bool:
        return torch.cuda.get_allocator_backend() == "cudaMallocAsync"

    @property
    def _cudnn(self) -> int:
        return torch.backends.cudnn.version() or 0

    def describe(self) -> dict[str, str]:
        return {
            "backend": f"CUDA {torch.version.cuda}, cuDNN {self._cudnn}",
            **super().describe(),
            "architecture": f"sm_{self.properties.major}{self.properties.minor}",
            "allocator": torch.cuda.get_allocator_backend(),
        }

    def supports_bf16(self) -> bool:
        return self.properties.major >= 8

    def _best_dtype(self) -> torch.dtype:
        """Choose fp32 on GPUs without tensor cores, where fp16 is slow or broken."""
        if self.properties.major < 7 or _NO_TENSOR_CORES.search(self.properties.name):
            return torch.float32
        return super()._best_dtype()

    def has_triton(self) -> bool:
        """Current versions of Triton need an RTX 30 or later. PyTorch 2.5 cannot compile our choice of attention."""
        return self.properties.major >= 8 and torch.__version__ >= "2.6" and find_spec("triton") is not None

    def attention_kernels(self, training: bool) -> tuple[str, ...]:
        if training and self._cudnn < _SAFE_CUDNN_BACKWARD:
            return "flash", "efficient"
        return "flash", "cudnn", "efficient"

    def unfolds_convolution(self, dims: int, dtype: torch.dtype) -> bool:
        is_half_3d = dims == 3 and dtype != torch.float32
        is_kept_from_cudnn = self._cudnn in _BROKEN_CONV3D or torch.__version__.startswith("2.9.0")
        return (is_half_3d and is_kept_from_cudnn) or super().unfolds_convolution(dims, dtype)

    def _reserve(self, total: int) -> float:
        return super()._reserve(total) + _POOL_SLACK * total * (self._is_async and has_windows_driver())

    def keep_within_cap(self) -> None:
        """Trim cudaMallocAsync's pool on Windows, where it would grow into RAM. Elsewhere the driver trims it."""
        if self._is_async and has_windows_driver():
            total = self.properties.total_memory
            if torch.cuda.memory_reserved(self.device) > total * (self._fraction() + _POOL_SLACK):
                self.empty_cache()


class Rocm(_TorchCuda):
    @property
    def _architecture(self) -> str:
        return self.properties.gcnArchName.partition(":")[0]

    def describe(self) -> dict[str, str]:
        return {"backend": f"ROCm {torch.version.hip}", **super().describe(), "architecture": self._architecture}

    def _best_dtype(self) -> torch.dtype:
        return torch.float16 if _NO_BF16.fullmatch(self._architecture) else torch.bfloat16

    def attention_kernels(self, training: bool) -> tuple[str, ...]:
        return () if host.current and not host.current.trusts_fused_attention() else ("flash", "efficient")
