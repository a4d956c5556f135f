"""The kernels that CUDA would launch for a step, and the bytes that they would move, counted without a GPU.

The step runs on the meta device. PyTorch's fake CUDA tensors would do for a forward pass, but a backward pass on them
needs a driver. So the three things that CUDA dispatches differently are put in by hand: RMSNorm and attention as fused
kernels, and autocast's casts.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_LARGE = 256
"""A matmul is large if none of its three sizes is below this."""
_MATMULS = {"mm": 0, "addmm": 1, "addmm_": 1, "bmm": 0, "baddbmm": 1, "baddbmm_": 1}
"""The position of each one's first factor."""
_NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "lift_fresh"}
_OVERWRITING = {"copy_", "_foreach_copy_", "zero_", "fill_"}


class Launch(NamedTuple):
    name: str
    flops: float
    main_bytes: float
    """The factors and the result of a large matmul, and all of attention."""
    other_bytes: float


def _bytes(*values: Any) -> int:
    """A broadcast tensor is read once."""
    tensors = (x for x in tree_leaves(values) if isinstance(x, Tensor))
    return sum(x.itemsize * math.prod(n for n, step in zip(x.shape, x.stride(), strict=True) if step) for x in tensors)


def _launch(operation: Any, args: Any, kwargs: Any, result: Any) -> Launch:
    name = operation.overloadpacket.__name__
    overwrites = name in _OVERWRITING or kwargs.get("beta") == 0
    read = _bytes(args[overwrites:], [value for key, value in kwargs.items() if key not in ("out", "grad_input")])
    moved = read + _bytes(args[0] if result is None else result)
    if name not in _MATMULS:
        return Launch(name, 0, 0, moved)
    a, b = args[_MATMULS[name] :][:2]
    main = _bytes(a, b, result) if min(*a.shape[-2:], b.shape[-1]) >= _LARGE else 0
    return Launch(name if main else f"small {name}", 2 * a.numel() * b.shape[-1], main, moved - main)


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.launches: list[Launch] = []

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        on_device = any(isinstance(x, Tensor) and x.is_meta for x in tree_leaves((args, result)))
        if on_device and not operation.is_view and operation.overloadpacket.__name__ not in _NO_KERNEL:
            self.launches.append(_launch(operation, args, kwargs or {}, result))
        return result


def _dense(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


class _RMSNorm(torch.autograd.Function):
    """`_fused_rms_norm`, which CUDA has since PyTorch 2.9."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, launches: list[Launch]) -> Tensor:
        x, ctx.launches = x.contiguous(), launches
        ctx.save_for_backward(x, x.new_empty(x.shape[:-1], dtype=torch.float32))
        launches.append(Launch("rms_norm", 0, 0, 2 * _bytes(x)))
        return _dense(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        x, grad = ctx.saved_tensors[0], grad.contiguous()
        ctx.launches.append(Launch("rms_norm_backward", 0, 0, 3 * _bytes(x)))
        return _dense(grad), None


class _Attention(torch.autograd.Function):
    """Flash attention, on `[B, tokens, heads, head width]`."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, launches: list[Launch]) -> Tensor:
        result, ctx.flops, ctx.launches = _dense(q), 4 * q.numel() * k.shape[1], launches
        ctx.save_for_backward(q, k, v, result)
        launches.append(Launch("attention", ctx.flops, _bytes(q, k, v, result), 0))
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        ctx.launches.append(Launch("attention_backward", 2.5 * ctx.flops, 2 * _bytes(saved), 0))
        return *map(_dense, saved[:3]), None


def _autocast(function: Callable[..., Tensor], dtype: torch.dtype | None = None) -> Callable[..., Tensor]:
    """Cast the arguments as CUDA's autocast does. The CPU's switch stands in for its own."""

    def cast(*args: Any, **options: Any) -> Tensor:
        if torch.is_autocast_enabled("cpu"):
            wanted = dtype or torch.get_autocast_dtype("cpu")
            args = tuple(x.to(wanted) if isinstance(x, Tensor) and x.is_floating_point() else x for x in args)
        return function(*args, **options)

    return cast


@contextmanager
def as_on_cuda(attention: Any) -> Iterator[list[Launch]]:
    """Record the launches of work on the meta device. `attention` is our stand-in there for a fused kernel."""
    recorder, autocast = _Recorder(), torch.autocast

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return _Attention.apply(q, k, v, recorder.launches)

    def sdpa(q: Tensor, k: Tensor, v: Tensor, *unused: Any, **options: Any) -> Tensor:
        return attend(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)

    def on_cpu(device_type: str, dtype: Any = None, enabled: bool = True) -> torch.autocast:
        return autocast("cpu", enabled=False) if dtype == torch.float32 else autocast("cpu", dtype, enabled)

    with ExitStack() as stack:

        def put(owner: Any, name: str, value: Any) -> None:
            stack.enter_context(mock.patch.object(owner, name, value))

        put(F, "rms_norm", lambda x, *unused: _RMSNorm.apply(x, recorder.launches))
        put(F, "layer_norm", _autocast(F.layer_norm, torch.float32))
        put(F, "linear", _autocast(F.linear))
        put(F, "scaled_dot_product_attention", _autocast(sdpa))
        put(torch, "autocast", on_cpu)
        put(attention, "apply", attend)
        with recorder:
            yield recorder.launches
