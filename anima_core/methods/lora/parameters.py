"""Attaching an adapter to a model for training, and saving it."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ...base.errors import require
from ...families.checkpoint import finite
from ...families.contract import TEXT_ENCODER, Family
from ...runtime.shards import local
from ...weights.lazy import Weights
from ...weights.tensor_file import payload_hash
from ..contract import Attachment, Companions, Exported, ValueOf
from .dropout import Dropout
from .initial import initial_adapter
from .keys import lora_tensors, text_lora_tensors
from .layers import LoraLinear, attached
from .metadata import lora_metadata
from .network_args import network_args
from .settings import LoraSettings, by_pattern


@dataclass
class AdapterParameters:
    family: Family[Any]
    layers: dict[str, LoraLinear]
    settings: LoraSettings
    layer_rates: dict[str, float] = field(default_factory=dict)
    dropout: Dropout = field(default_factory=Dropout)

    def _trained(self) -> Iterator[tuple[str, nn.Parameter, float]]:
        for path, layer in self.layers.items():
            for name, parameter in layer.named_parameters(recurse=False):
                faster = self.settings.plus_ratio if name == layer.inner.zeroed else 1
                if parameter.requires_grad:
                    yield f"{path}.{name}", parameter, self.layer_rates.get(path, 1) * faster

    @property
    def rates(self) -> dict[str, float]:
        return {name: rate for name, _, rate in self._trained()}

    def parameters(self) -> list[nn.Parameter]:
        return [parameter for _, parameter, _ in self._trained()]

    def seed_dropout(self, seeds: tuple[int, ...]) -> None:
        self.dropout.seeds = seeds

    def constrain(self, companions: Companions) -> None:
        for layer in self.layers.values() if self.settings.max_norm else ():
            if layer.inner.up.requires_grad:
                layer.limit_norm(self.settings.max_norm, companions)

    def export(self, key_style: str, dtype: torch.dtype, value_of: ValueOf = local) -> Exported:
        lora = {path: layer.factors(value_of) for path, layer in self.layers.items()}
        prefix = f"{TEXT_ENCODER}."
        on_text = {path.removeprefix(prefix): lora.pop(path) for path in self.layers if path.startswith(prefix)}
        tensors = lora_tensors(lora, key_style, dtype) | text_lora_tensors(on_text, self.family, "kohya", dtype)
        weights = Weights.of(tensors)
        metadata = lora_metadata(self.family.adapter_metadata, self.settings, payload_hash(weights))
        return finite(weights), metadata | {"ss_network_args": json.dumps(network_args(self.settings))}


@contextmanager
def attach(family: Family[Any], model: nn.Module, lora: LoraSettings, run: Attachment) -> Iterator[AdapterParameters]:
    first = initial_adapter(family, model, lora, run.seed, run.note, run.text_only)
    rates = {}
    for path in first.trained:
        usual = run.text_rate if path.startswith(TEXT_ENCODER) else run.rate
        if rate := by_pattern(path, lora.targets.rates, usual):
            rates[path] = rate
    require(bool(rates), "No layer is left to train. Check the preset, the blocks, the patterns and their rates.")
    dropout = Dropout(lora.dropout, lora.rank_dropout, lora.module_dropout)
    needed = {path: factors for path, factors in first.layers.items() if path in rates or path in first.from_file}
    with attached(model, needed, dropout) as layers:
        for path, layer in layers.items():
            for parameter in layer.parameters(recurse=False):
                parameter.requires_grad_(path in rates)
        yield AdapterParameters(family, layers, first.settings, rates, dropout)
