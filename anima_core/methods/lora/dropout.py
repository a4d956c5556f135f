"""Adapter dropout, seeded for each sample, so that resuming, checkpointing and splitting a batch all reproduce it."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_VALUES, _CHANNELS, _LAYER = range(3)


def salts_of(path: str) -> Tensor:
    """Derive a layer's seed offsets from its path. They are a tensor, so that all blocks share one compiled graph."""
    return torch.tensor([zlib.crc32(f"{path} {use}".encode()) for use in ("values", "channels", "layer")], device="cpu")


def _draws(seeds: Tensor, salts: Tensor, use: int, shape: list[int], device: torch.device) -> Tensor:
    generator = torch.Generator("cpu" if device.type == "meta" else device)
    offset = salts.tolist()[use]
    return torch.stack(
        [torch.rand(shape, generator=generator.manual_seed(s ^ offset), device=device) for s in seeds.tolist()]
    )


_compiled_draws = torch.library.custom_op(
    "anima::dropout_draws",
    _draws,
    mutates_args=(),
    schema="(Tensor seeds, Tensor salts, int use, SymInt[] shape, Device device) -> Tensor",
)
"""A custom op, because `torch.compile` cannot trace generators."""
_compiled_draws.register_fake(lambda seeds, salts, use, shape, device: torch.empty(len(seeds), *shape, device=device))


@dataclass
class Dropout:
    """The dropout rates and the current batch's seeds, shared by all layers of an adapter."""

    values: float = 0.0
    """The probability for each activation: sd-scripts' `network_dropout`."""
    channels: float = 0.0
    """`rank_dropout`: for each of a LoRA's ranks, or each output channel of another kind, over a whole sample."""
    layers: float = 0.0
    """`module_dropout`: the probability that a sample skips a layer's adapter."""
    seeds: Sequence[int] = ()
    """One for each sample of the current batch. If empty, nothing is dropped."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "seeds":
            self._seeds: Tensor | None = torch.tensor(value, device="cpu") if value else None

    @property
    def is_active(self) -> bool:
        return self._seeds is not None and bool(self.values or self.channels or self.layers)

    def _keep_mask(self, layer: str | Tensor, use: int, rate: float, shape: Sequence[int], x: Tensor) -> Tensor:
        draws = _compiled_draws if torch.compiler.is_compiling() else _draws
        salts = salts_of(layer) if isinstance(layer, str) else layer
        assert self._seeds is not None
        return draws(self._seeds, salts, use, [*shape], x.device) >= rate

    def thinned(self, path: str | Tensor, x: Tensor) -> Tensor:
        """Apply activation and rank dropout. `path` is the layer's path, or its `salts_of`."""
        if self.values and self._seeds is not None:
            x = x * self._keep_mask(path, _VALUES, self.values, x.shape[1:], x) / (1 - self.values)
        if self.channels and self._seeds is not None:
            shape = [1] * (x.ndim - 2) + [x.shape[-1]]
            x = x * self._keep_mask(path, _CHANNELS, self.channels, shape, x) / (1 - self.channels)
        return x

    def presence(self, path: str | Tensor, x: Tensor) -> Tensor | None:
        """Whether each sample of `x` gets the layer's adapter, or None if all do."""
        if not self.layers or self._seeds is None:
            return None
        return self._keep_mask(path, _LAYER, self.layers, [1] * (x.ndim - 1), x)
