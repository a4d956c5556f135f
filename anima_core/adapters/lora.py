"""LoRA: a frozen linear layer plus `alpha / rank * up @ down`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import require
from ..hashing import seed_of


@dataclass(frozen=True)
class LoraSettings:
    rank: int = 4
    alpha: float = 1.0

    def __post_init__(self) -> None:
        require(self.rank >= 1, f"The rank (network_dim) must be at least 1, not {self.rank}.")
        require(self.alpha > 0, f"Alpha (network_alpha) must be above 0, not {self.alpha}.")


class Factors(NamedTuple):
    down: Tensor
    up: Tensor
    alpha: float

    @property
    def scale(self) -> float:
        return self.alpha / len(self.down)


Lora = Mapping[str, Factors]
"""Factors by the path of the layer that they change."""


class LoraLinear(nn.Module):
    def __init__(self, base: nn.Linear, factors: Factors) -> None:
        super().__init__()
        self.base, self.alpha, self.scale = base, factors.alpha, factors.scale
        self.down = nn.Parameter(factors.down.to(base.weight.device, torch.float32, copy=True))
        self.up = nn.Parameter(factors.up.to(base.weight.device, torch.float32, copy=True))

    def forward(self, x: Tensor) -> Tensor:
        update = F.linear(F.linear(x, self.down.to(x.dtype)), self.up.to(x.dtype))
        return torch.add(self.base(x), update, alpha=self.scale)

    def factors(self) -> Factors:
        return Factors(self.down.detach().cpu(), self.up.detach().cpu(), self.alpha)


def fresh_lora(model: nn.Module, targets: Iterable[str], settings: LoraSettings, seed: int) -> Lora:
    """A LoRA that changes nothing yet. `down` starts as `nn.Linear` would, and the same on every device."""
    lora = {}
    for path in targets:
        outputs, inputs = model.get_parameter(f"{path}.weight").shape
        generator = torch.Generator().manual_seed(seed_of(seed, "lora", path))
        down = torch.empty(settings.rank, inputs).uniform_(-(inputs**-0.5), inputs**-0.5, generator=generator)
        lora[path] = Factors(down, torch.zeros(outputs, settings.rank), settings.alpha)
    return lora


@contextmanager
def attached(model: nn.Module, lora: Lora) -> Iterator[dict[str, LoraLinear]]:
    """Wrap the model's layers in trainable copies of a LoRA, and put them back afterwards."""

    def put(path: str, layer: nn.Module) -> None:
        owner, _, name = path.rpartition(".")
        setattr(model.get_submodule(owner), name, layer)

    layers = {}
    try:
        for path, factors in lora.items():
            base = model.get_submodule(path)
            assert isinstance(base, nn.Linear)
            layers[path] = LoraLinear(base, factors)
            put(path, layers[path])
        yield layers
    finally:
        for path, layer in layers.items():
            put(path, layer.base)
