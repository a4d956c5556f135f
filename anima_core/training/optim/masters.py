"""fp32 master weights: what the optimizer sees of a parameter that is bf16 or sharded."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ...runtime.shards import gathered, is_sharded, local, own_rows


class Master:
    """Unless the parameter can serve as it is, `tensor` has values only between `open` and `close`.

    bf16 is the upper half of fp32, so a bf16 weight and a 16-bit `remainder` make an exact fp32 one.
    """

    def __init__(self, parameter: nn.Parameter, whole: bool, stochastic: bool) -> None:
        """`whole` gives the optimizer all rows of a sharded parameter, in every process."""
        self.parameter = parameter
        self.whole = whole
        self.is_bf16 = parameter.dtype == torch.bfloat16
        self.is_direct = not (self.is_bf16 or is_sharded(parameter))
        self.remainder = None
        if self.is_bf16 and not stochastic:
            self.remainder = torch.zeros_like(local(parameter), dtype=torch.int16)
        self.tensor = parameter if self.is_direct else nn.Parameter(torch.empty(0, device=parameter.device))

    def value(self) -> Tensor:
        """This process's rows, in fp32. They may be the parameter's own memory."""
        value = local(self.parameter).float()
        return value if self.remainder is None else (value.view(torch.int32) + self.remainder).view(torch.float32)

    @contextmanager
    def filled(self) -> Iterator[None]:
        """Give `tensor` its values meanwhile, for an optimizer that makes its state in its constructor."""
        if not self.is_direct:
            self.tensor.data = gathered(self.value(), self.parameter) if self.whole else self.value()
        try:
            yield
        finally:
            if not self.is_direct:
                self.tensor.data = self.tensor.new_empty(0)

    def open(self) -> None:
        if self.is_direct or self.parameter.grad is None:
            return
        value = self.value()
        grad = local(self.parameter.grad).float()
        if self.whole:
            value = gathered(value, self.parameter)
            grad = gathered(grad, self.parameter)
        self.tensor.data = value
        self.parameter.grad = None
        self.tensor.grad = grad

    def close(self, seed: int) -> None:
        if self.is_direct or self.tensor.grad is None:
            return
        value = own_rows(self.tensor.data, self.parameter) if self.whole else self.tensor.data
        self.tensor.grad = None
        self.tensor.data = value.new_empty(0)
        weight = local(self.parameter)
        bits = value.view(torch.int32)
        if self.is_bf16 and self.remainder is None:
            generator = torch.Generator(value.device).manual_seed(seed)
            rounding_noise = torch.randint(
                1 << 16, value.shape, generator=generator, device=value.device, dtype=torch.int32
            )
            value = ((bits + rounding_noise) & -(1 << 16)).view(torch.float32) + value * 0  # a NaN must stay one
        weight.copy_(value)
        if self.remainder is not None:
            self.remainder.copy_((bits - weight.float().view(torch.int32)).clamp(-(1 << 15), (1 << 15) - 1))
