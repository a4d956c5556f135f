"""Upcasts matmuls to fp32 on CPUs without native bf16 or fp16, where PyTorch's own are up to 300 times slower."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

_aten = torch.ops.aten
_MATMULS = {_aten.mm, _aten.addmm, _aten.addmm_, _aten.bmm, _aten.baddbmm, _aten.convolution}
_COMPOSITE = {_aten.linear, _aten.matmul, _aten.conv2d, _aten.conv3d, _aten.scaled_dot_product_attention}
"""In inference mode these reach the dispatch mode without being decomposed."""
_ATTENTION = _aten._scaled_dot_product_flash_attention_for_cpu
_ATTENTION_BACKWARD = _aten._scaled_dot_product_flash_attention_for_cpu_backward
_UPCAST = {*_MATMULS, *_COMPOSITE, _ATTENTION, _ATTENTION_BACKWARD}


def has_half_arithmetic(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cpu" or dtype == torch.float32:
        return True
    check = "_is_mkldnn_bf16_supported" if dtype == torch.bfloat16 else "_is_mkldnn_fp16_supported"
    return torch.backends.mkldnn.is_available() and bool(getattr(torch.ops.mkldnn, check)())


class _Upcasting(TorchDispatchMode):
    """Upcasts below autograd, so that tensors saved for the backward pass stay in half precision."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def _is_half(self, value: object) -> bool:
        return isinstance(value, torch.Tensor) and value.dtype == self.dtype

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        kind = getattr(operation, "overloadpacket", None)
        if kind is None or kind not in _UPCAST or not self._is_half(args[0]):
            return operation(*args, **kwargs)
        named = {name: v.float() if self._is_half(v) else v for name, v in kwargs.items() if name != "out"}
        result = kind.default(*(value.float() if self._is_half(value) else value for value in args), **named)
        if kind is _ATTENTION:
            return result[0].to(self.dtype), result[1]
        if kind is _ATTENTION_BACKWARD:
            return tuple(grad.to(self.dtype) for grad in result)
        target = args[0] if kind is _aten.addmm_ else kwargs.get("out")
        return result.to(self.dtype) if target is None else target.copy_(result)


def upcast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    """On a CPU that needs it, run matmuls in fp32 and round their result once, as a GPU does."""
    is_on = any(isinstance(mode, _Upcasting) and mode.dtype == dtype for mode in _get_current_dispatch_mode_stack())
    return nullcontext() if is_on or has_half_arithmetic(device, dtype) else _Upcasting(dtype)
