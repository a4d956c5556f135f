"""Dropout that follows from each item's seed, so that resuming, recomputing and splitting a batch all repeat it."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_VALUES, _CHANNELS, _LAYER = range(3)


def salts_of(path: str) -> Tensor:
    """What makes a layer's draws its own. As a tensor, it lets all blocks share one compiled graph."""
    return torch.tensor([zlib.crc32(f"{path} {use}".encode()) for use in ("values", "channels", "layer")], device="cpu")


def _draws(seeds: Tensor, salts: Tensor, use: int, shape: list[int], device: torch.device) -> Tensor:
    generator, offset = torch.Generator("cpu" if device.type == "meta" else device), salts.tolist()[use]
    return torch.stack(
        [torch.rand(shape, generator=generator.manual_seed(s ^ offset), device=device) for s in seeds.tolist()]
    )


_compiled_draws = torch.library.custom_op(
    "anima::dropout_draws",
    _draws,
    mutates_args=(),
    schema="(Tensor seeds, Tensor salts, int use, SymInt[] shape, Device device) -> Tensor",
)
"""A compiler cannot follow generators, so it calls this as one step."""
_compiled_draws.register_fake(lambda seeds, salts, use, shape, device: torch.empty(len(seeds), *shape, device=device))


@dataclass
class Dropout:
    """One for all layers of an adapter."""

    values: float = 0.0
    """The chance for each single activation."""
    channels: float = 0.0
    """The chance for each of a LoRA's ranks, or each output of another kind, over a whole item."""
    layers: float = 0.0
    """The chance that an item goes without a layer's adapter."""
    seeds: Sequence[int] = ()
    """Those of the batch that is being trained. With none, nothing is dropped."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "seeds":
            self._seeds: Tensor | None = torch.tensor(value, device="cpu") if value else None

    def _kept(self, layer: str | Tensor, use: int, chance: float, shape: Sequence[int], x: Tensor) -> Tensor:
        draws = _compiled_draws if torch.compiler.is_compiling() else _draws
        salts = salts_of(layer) if isinstance(layer, str) else layer
        assert self._seeds is not None
        return draws(self._seeds, salts, use, [*shape], x.device) >= chance

    def thinned(self, path: str | Tensor, x: Tensor) -> Tensor:
        """`path` is the layer's, or its `salts_of`."""
        if self.values and self._seeds is not None:
            x = x * self._kept(path, _VALUES, self.values, x.shape[1:], x) / (1 - self.values)
        if self.channels and self._seeds is not None:
            shape = [1] * (x.ndim - 2) + [x.shape[-1]]
            x = x * self._kept(path, _CHANNELS, self.channels, shape, x) / (1 - self.channels)
        return x

    def presence(self, path: str | Tensor, x: Tensor) -> Tensor | None:
        """Whether each item of `x` gets the layer's adapter, or None if all do."""
        if not self.layers or self._seeds is None:
            return None
        return self._kept(path, _LAYER, self.layers, [1] * (x.ndim - 1), x)
