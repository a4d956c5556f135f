"""Dropout that follows from each item's seed, so that resuming, recomputing and splitting a batch all repeat it."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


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

    def _kept(self, salt: str, chance: float, shape: Sequence[int], device: torch.device) -> Tensor:
        generator, offset = torch.Generator("cpu" if device.type == "meta" else device), zlib.crc32(salt.encode())
        draws = [
            torch.rand(shape, generator=generator.manual_seed(seed ^ offset), device=device) for seed in self.seeds
        ]
        return torch.stack(draws) >= chance

    def thinned(self, path: str, x: Tensor) -> Tensor:
        if not self.seeds:
            return x
        if self.values:
            x = x * self._kept(f"{path} values", self.values, x.shape[1:], x.device) / (1 - self.values)
        if self.channels:
            shape = [1] * (x.ndim - 2) + [x.shape[-1]]
            x = x * self._kept(f"{path} channels", self.channels, shape, x.device) / (1 - self.channels)
        return x

    def presence(self, path: str, x: Tensor) -> Tensor | None:
        """Whether each item of `x` gets the layer's adapter, or None if all do."""
        if not (self.seeds and self.layers):
            return None
        return self._kept(f"{path} layer", self.layers, [1] * (x.ndim - 1), x.device)
