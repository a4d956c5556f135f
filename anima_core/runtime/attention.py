"""Attention kernels, chosen by name and tried before they are trusted.

PyTorch's own order of preference ends at its slow memory-efficient kernel wherever flash attention is not built in,
as on Windows, although cuDNN's would do.
"""

from __future__ import annotations

import importlib
import inspect
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from ..errors import first_line, require_choice

Mix = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From queries, keys and values to the result, all `[B, tokens, heads, head width]`."""

_BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
_PACKAGES: dict[str, tuple[str, str, dict[str, Any]]] = {
    "flash_attn": ("flash_attn", "flash_attn_func", {}),
    "xformers": ("xformers.ops", "memory_efficient_attention", {}),
    "sage": ("sageattention", "sageattn", {"tensor_layout": "NHD"}),
}
KERNELS = ("auto", *_BACKENDS, *_PACKAGES, "math")
_HAS_PRIORITY = "set_priority" in inspect.signature(sdpa_kernel).parameters
_SCORES_AT_ONCE = 1 << 25
_TOLERANCE = 0.1
"""Wide enough for SageAttention's 8 bits. A broken kernel is far outside it."""


def _usual(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    mask = None if mask is None else mask[:, None, None]
    return F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask).transpose(1, 2)


def _only(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(backend):
        return _usual(q, k, v)


def _preferring(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The others are for odd shapes that it refuses."""
    if not _HAS_PRIORITY:  # PyTorch 2.5, which cannot compile a choice of kernel either
        return _usual(q, k, v) if torch.compiler.is_compiling() else _only(backend, q, k, v)
    with sdpa_kernel([backend, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH], set_priority=True):
        return _usual(q, k, v)


def _in_pieces(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """With no fused kernel the scores are written out, so only some exist at a time, and none is kept."""
    rows = max(_SCORES_AT_ONCE // (len(q) * q.shape[2] * k.shape[1]), 1)
    piece: Mix = partial(_only, SDPBackend.MATH)
    if torch.is_grad_enabled():
        piece = partial(checkpoint, piece, use_reentrant=False, preserve_rng_state=False)
    return torch.cat([piece(part, k, v) for part in q.split(rows, dim=1)], dim=1)


class _Outline(torch.autograd.Function):
    """On the meta device, where memory is planned: it keeps what a fused kernel keeps."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        result = torch.empty_like(q)
        ctx.save_for_backward(q, k, v, result, q.new_empty(q.shape[:-1], dtype=torch.float32))
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(torch.empty_like, ctx.saved_tensors[:3]))


class Kernel(NamedTuple):
    name: str = "auto"
    mix: Mix = _usual
    split: bool = False
    """One item of a batch at a time."""


class Attend(nn.Module):
    """What a network calls for attention, so that the kernel can be chosen from outside."""

    def __init__(self) -> None:
        super().__init__()
        self.kernel = Kernel()

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        """`mask` is `[B, keys]`. The fast kernels take none, so only a call that has one goes without them."""
        if self.kernel.split and len(q) > 1:
            items = (slice(index, index + 1) for index in range(len(q)))
            return torch.cat([self._mix(q[i], k[i], v[i], None if mask is None else mask[i]) for i in items])
        return self._mix(q, k, v, mask)

    def _mix(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        if q.is_meta:
            return _Outline.apply(q, k, v)
        return self.kernel.mix(q, k, v) if mask is None else _usual(q, k, v, mask)


def use_kernel(modules: Iterable[nn.Module], kernel: Kernel) -> None:
    for layer in (layer for module in modules for layer in module.modules()):
        if isinstance(layer, Attend):
            layer.kernel = kernel


def _trial(mix: Mix, device: torch.device, dtype: torch.dtype, training: bool) -> list[Tensor]:
    with torch.inference_mode(False), torch.set_grad_enabled(training):
        values = torch.randn(3, 1, 128, 2, 128, generator=torch.Generator().manual_seed(0))
        inputs = [part.to(device, dtype, copy=True).requires_grad_(training) for part in values]
        result = mix(*inputs)
        grads = torch.autograd.grad(result, inputs, inputs[0].detach()) if training else ()
        return [tensor.detach().float().cpu() for tensor in (result, *grads)]


def _tried(name: str, device: torch.device, dtype: torch.dtype, training: bool) -> Mix | str:
    """The kernel, or why it cannot be used here."""
    if name == "math":
        return _in_pieces
    if name == "sage" and training:
        return "it has no backward pass, and is for sampling only"
    try:
        if name in _BACKENDS:
            strict, mix = (partial(how, _BACKENDS[name]) for how in (_only, _preferring))
        else:
            module, function, options = _PACKAGES[name]
            strict = mix = partial(getattr(importlib.import_module(module), function), **options)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            got = _trial(strict, device, dtype, training)
    except ImportError as error:
        return f"its package is not installed, or does not load ({error})"
    except Exception as error:  # each library has its own way to say no
        return f"it does not run on {device} in {str(dtype).removeprefix('torch.')} ({first_line(error)})"
    want = _trial(_usual, torch.device("cpu"), torch.float32, training)
    is_right = all((g - w).norm() < _TOLERANCE * w.norm() for g, w in zip(got, want, strict=True))
    return mix if is_right else "it gives wrong results here"


def choose_kernel(
    name: str,
    device: torch.device,
    dtype: torch.dtype,
    training: bool,
    note: Callable[[str], None],
    split: bool = False,
) -> Kernel:
    """One that cannot be used gives way to the best that can, with a note, since settings travel between machines."""
    require_choice("The attention", name, KERNELS)
    asked = "" if name == "auto" else _tried(name, device, dtype, training)
    if not isinstance(asked, str):
        return Kernel(name, asked, split)
    best = Kernel("flash", _usual, split)  # the only fused kernel on a CPU, which PyTorch takes by itself
    if device.type != "cpu":
        tries = ((one, _tried(one, device, dtype, training)) for one in (*_BACKENDS, "math"))
        best = next(Kernel(one, mix, split) for one, mix in tries if not isinstance(mix, str))
    if asked:
        note(f"Attention is {best.name} in place of {name}: {asked}.")
    return best
