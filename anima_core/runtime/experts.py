"""Two frozen models of one shape that take turns by the noise level: a high-noise and a low-noise expert.

There is one module, and so one adapter and one memory plan. Its frozen weights are exchanged with those in RAM.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from torch import nn

from ..base.errors import require


class Experts:
    def __init__(self, low: nn.Module, high: nn.Module, boundary: float) -> None:
        """Both are in RAM, and have no adapter yet. `low` is the module that runs."""
        own = dict(low.named_parameters())
        other = dict(high.named_parameters())
        require(
            {name: p.shape for name, p in own.items()} == {name: p.shape for name, p in other.items()},
            "The two experts differ in their layers or in how they are stored. Use both files of one release and "
            "precision, with the same LoRAs on them or with none.",
        )
        self.boundary = boundary
        self._is_high = False
        self._weights = [(parameter, (parameter.data, other[name].data)) for name, parameter in own.items()]
        self.exchanging: Callable[[], AbstractContextManager[None]] = nullcontext
        """Surrounds an exchange, and afterwards puts the weights where the memory plan has them."""

    def select(self, sigma: float) -> bool:
        """Bring in the expert for this noise level. Returns whether it is the high-noise one."""
        if (is_high := sigma >= self.boundary) != self._is_high:
            with self.exchanging():
                for parameter, both in self._weights:
                    parameter.data = both[is_high]
                self._is_high = is_high
        return is_high
