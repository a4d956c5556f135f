"""Attention kernels by name.

PyTorch's own order of preference ends at its slow memory-efficient kernel wherever flash attention is not built in,
as on Windows, although cuDNN's would do.
"""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .chunked import chunked_attention

AttentionFunction = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes queries, keys and values, and returns the output. All are `[B, tokens, heads, head_dim]`."""

MATH = "math"
_BACKENDS = {"flash": "FLASH_ATTENTION", "cudnn": "CUDNN_ATTENTION", "efficient": "EFFICIENT_ATTENTION"}
_AUTO_ONLY = {"onednn": "OVERRIDEABLE"}
_PACKAGES: dict[str, tuple[str, str, dict[str, Any]]] = {
    "flash_attn": ("flash_attn", "flash_attn_func", {}),
    "xformers": ("xformers.ops", "memory_efficient_attention", {}),
    "sage": ("sageattention", "sageattn", {"tensor_layout": "NHD"}),
}
KERNELS = ("auto", *_BACKENDS, *_PACKAGES, MATH)
_HAS_PRIORITY = "set_priority" in inspect.signature(sdpa_kernel).parameters


def sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """Scaled dot-product attention, with the kernel that PyTorch picks."""
    mask = None if mask is None else mask[:, None, None]
    return F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask).transpose(1, 2)


def _sdpa_with(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Run SDPA with one kernel. An unsupported shape raises, instead of storing the whole attention matrix."""
    if not _HAS_PRIORITY and torch.compiler.is_compiling():  # PyTorch 2.5 cannot compile a choice of kernel
        return sdpa(q, k, v)
    with sdpa_kernel(backend):
        return sdpa(q, k, v)


def kernel_function(name: str) -> AttentionFunction:
    """Look up a kernel. Raises `ImportError` or `AttributeError` if it is not installed."""
    if name == MATH:
        return chunked_attention
    if name in _PACKAGES:
        module, function, options = _PACKAGES[name]
        return partial(getattr(importlib.import_module(module), function), **options)
    return partial(_sdpa_with, getattr(SDPBackend, (_BACKENDS | _AUTO_ONLY)[name]))


class Kernel(NamedTuple):
    name: str = "auto"
    mix: AttentionFunction = sdpa
    split: bool = False
    """Attend to one sample of a batch at a time, like sd-scripts' `split_attn`."""
