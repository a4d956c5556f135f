"""Choosing the device, and the types to compute and to store in."""

from __future__ import annotations

import torch

from ..errors import AnimaError, require, require_choice

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
PRECISIONS = ("auto", *DTYPES)


def pick_device(name: str = "auto") -> torch.device:
    """ROCm builds of PyTorch call their cards `cuda` too."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise AnimaError(f"PyTorch cannot use the device {name!r} here: {str(error).splitlines()[0][:160]}") from error


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        with torch.cuda.device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type != "mps" or torch.backends.mps.is_macos_or_newer(14, 0)


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    """`auto` is fp32 on a CPU, where half precision can be a hundred times slower; elsewhere bf16, or else fp16."""
    require_choice("The precision", precision, PRECISIONS)
    if precision != "auto":
        require(precision != "bf16" or _has_bf16(device), f"The device {device} has no bf16. Choose fp16 or auto.")
        return DTYPES[precision]
    if device.type == "cpu":
        return torch.float32
    return torch.bfloat16 if _has_bf16(device) else torch.float16


def storage_dtype(compute: torch.dtype) -> torch.dtype | None:
    """The type for frozen weights. None keeps the file's: widening them would cost memory and change no result."""
    return None if compute == torch.float32 else compute


def free_device_memory() -> None:
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
    elif torch.backends.mps.is_available():
        torch.mps.empty_cache()
