"""Trying int8 matmuls on a device, with a run's own shapes. They are used only where they are right, and faster."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..base.errors import first_line
from .devices import backend_of
from .int8_matmul import MULTIPLE, int8_linear
from .layers import Linear
from .matmul import matmul

TOLERANCE = 0.03
_LEAST_SPEED_UP = 1.05
_REPEATS = 5

_Matmul = Callable[[Tensor, Tensor, Tensor], Tensor]


class Int8Trial(NamedTuple):
    error: float = 0
    """The larger relative error of the output and the gradient."""
    speed_up: float | None = None
    """None on a CPU, where it is not timed."""
    failure: str = ""

    @property
    def is_usable(self) -> bool:
        return not self.failure and self.error < TOLERANCE and (self.speed_up or _LEAST_SPEED_UP) >= _LEAST_SPEED_UP

    def __str__(self) -> str:
        speed = f", at {self.speed_up:.2f} times the speed" if self.speed_up else ""
        return f"not available: {self.failure}" if self.failure else f"off by {self.error:.1%}{speed}"


def try_int8(
    weight: Tensor, scale: Tensor, tokens: int, device: torch.device, dtype: torch.dtype, compiled: bool = False
) -> Int8Trial:
    """Compare both passes with the plain path's, on activations and gradients that have outliers."""
    backend = backend_of(device)
    generator = torch.Generator().manual_seed(0)
    inputs, grad = (torch.randn(1, tokens, side, generator=generator) for side in reversed(weight.shape))
    inputs[..., ::512] *= 50
    grad[..., ::512] *= 50

    def passes(path: _Matmul) -> tuple[Tensor, Tensor]:
        x = inputs.detach().requires_grad_()
        y = path(x, weight, scale)
        return y.detach(), torch.autograd.grad(y, x, grad)[0]

    def seconds(path: _Matmul) -> float:
        backend.synchronize()
        started = time.perf_counter()
        for _ in range(_REPEATS):
            passes(path)
        backend.synchronize()
        return time.perf_counter() - started

    try:
        weight, scale = weight.to(device), scale.to(device)
        inputs, grad = inputs.to(device, dtype), grad.to(device, dtype)
        fast, plain = (torch.compile(path) if compiled and backend.is_gpu else path for path in (int8_linear, matmul))
        pairs = zip(passes(fast), passes(plain), strict=True)
        errors = torch.stack([(got.float() - want.float()).norm() / want.float().norm() for got, want in pairs])
        return Int8Trial(float(errors.max()), seconds(plain) / seconds(fast) if backend.is_gpu else None)
    except Exception as error:  # a missing kernel and a failed compiler raise many types
        return Int8Trial(failure=first_line(error))


def use_int8_matmuls(model: nn.Module, tokens: int, device: torch.device, dtype: torch.dtype, compiled: bool) -> str:
    """Switch over the int8 layers of each shape that passes its trial, and say what was found."""
    by_shape = defaultdict[tuple[int, ...], list[Linear]](list)
    for layer in model.modules():
        if isinstance(layer, Linear) and layer.weight.dtype == torch.int8:
            by_shape[tuple(layer.weight.shape)].append(layer)
    found = []
    for (outputs, inputs), layers in by_shape.items():
        first = layers[0]
        assert first.weight_scale is not None
        trial = Int8Trial(failure=f"the sizes must be multiples of {MULTIPLE}")
        if outputs % MULTIPLE == inputs % MULTIPLE == 0:
            trial = try_int8(first.weight, first.weight_scale, tokens, device, dtype, compiled)
        for layer in layers:
            layer.uses_int8_matmul = trial.is_usable
        found.append(f"{inputs} to {outputs}: {'used' if trial.is_usable else 'not used'}, {trial}")
    return f"int8 matmuls, by the layers' sizes. {'; '.join(found) or 'No layer is held in int8'}."
