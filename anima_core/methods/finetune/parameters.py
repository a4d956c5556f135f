"""Making a model's own weights trainable, and saving them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from ...base.errors import require
from ...families.checkpoint import checkpoint_weights
from ...families.contract import Family
from ...runtime.shards import gathered, local
from ...weights.lazy import Weights
from ..contract import Attachment, Companions, Exported, ValueOf
from .settings import FineTuneSettings


@dataclass
class ModelParameters:
    family: Family[Any]
    model: nn.Module
    rates: dict[str, float] = field(default_factory=dict)

    def parameters(self) -> list[nn.Parameter]:
        """Looked up each time, because sharding replaces them."""
        return [parameter for parameter in self.model.parameters() if parameter.requires_grad]

    def seed_dropout(self, seeds: tuple[int, ...]) -> None:
        """The model has no dropout."""

    def constrain(self, companions: Companions) -> None:
        """Full weights have no limit."""

    def export(self, key_style: str, dtype: torch.dtype, value_of: ValueOf = local) -> Exported:
        named = dict(self.model.named_parameters())
        weights = replace(Weights.of(named), read=lambda key: gathered(value_of(named[key]), named[key]))
        return checkpoint_weights(self.family, weights, dtype), {**self.family.checkpoint_metadata}


@contextmanager
def attach(
    family: Family[Any], model: nn.Module, tuning: FineTuneSettings, run: Attachment
) -> Iterator[ModelParameters]:
    dtype = torch.bfloat16 if tuning.bf16_weights else torch.float32
    rates = {}
    for name, parameter in model.named_parameters():
        if rate := tuning.layer_rates.get(family.group_of(name), run.rate):
            parameter.data = parameter.data.to(dtype, copy=True)  # a copy leaves the caller's weights alone
            parameter.requires_grad_()
            rates[name] = rate
    require(bool(rates), "No layer is left to train: every group that this model has is frozen.")
    yield ModelParameters(family, model, rates)
