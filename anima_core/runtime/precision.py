"""Choosing the dtypes to compute and to store in."""

from __future__ import annotations

import torch

from ..base.errors import require, require_choice
from .devices import backend_of

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
PRECISIONS = ("auto", *DTYPES)


def name_of(dtype: torch.dtype) -> str:
    return next(name for name, known in DTYPES.items() if known == dtype)


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Resolve a precision's name. `auto` is the first of bf16, fp16 and fp32 that is correct and fast there."""
    require_choice("The precision", precision, PRECISIONS)
    backend = backend_of(device)
    if precision == "auto":
        return backend.auto_dtype()
    require(precision != "bf16" or backend.supports_bf16(), f"The device {device} has no bf16. Choose auto.")
    return DTYPES[precision]


def storage_dtype(compute: torch.dtype) -> torch.dtype | None:
    """The dtype for frozen weights. None keeps the file's: upcasting them would cost memory and change no result."""
    return None if compute == torch.float32 else compute
