"""What a run changes: an adapter, or the model's own weights. The loop sees only their parameters."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

from torch import nn

from ..adapters.lora import LoraLinear, LoraSettings, attached, fresh_lora
from ..families.contract import Family
from ..formats.checkpoint import checkpoint_weights
from ..formats.lora_keys import lora_tensors
from ..formats.metadata import lora_metadata
from ..formats.tensor_file import payload_hash
from ..formats.weights import Weights
from ..runtime.precision import DTYPES
from .settings import OutputSettings, TrainSettings


class Trainee(Protocol):
    def parameters(self) -> list[nn.Parameter]: ...

    def export(self, output: OutputSettings) -> tuple[Weights, dict[str, str]]:
        """A file's tensors, and the metadata that only this kind of file has."""


@dataclass
class LoraTrainee:
    family: Family[Any]
    layers: dict[str, LoraLinear]
    settings: LoraSettings

    def parameters(self) -> list[nn.Parameter]:
        return [parameter for layer in self.layers.values() for parameter in (layer.down, layer.up)]

    def export(self, output: OutputSettings) -> tuple[Weights, dict[str, str]]:
        lora = {path: layer.factors() for path, layer in self.layers.items()}
        weights = Weights.of(lora_tensors(lora, output.key_style, DTYPES[output.precision]))
        return weights, lora_metadata(self.family.adapter_metadata, self.settings, payload_hash(weights))


@dataclass
class FullTrainee:
    family: Family[Any]
    model: nn.Module

    def parameters(self) -> list[nn.Parameter]:
        return list(self.model.parameters())

    def export(self, output: OutputSettings) -> tuple[Weights, dict[str, str]]:
        return checkpoint_weights(self.family, Weights.of(self.model.state_dict()), DTYPES[output.precision]), {}


@contextmanager
def trainee_for(family: Family[Any], model: nn.Module, settings: TrainSettings) -> Iterator[Trainee]:
    if settings.lora:
        with attached(model, fresh_lora(model, family.default_targets(model), settings.lora, settings.seed)) as layers:
            yield LoraTrainee(family, layers, settings.lora)
        return
    for parameter in model.parameters():  # fp32 keeps small updates, and a copy leaves the caller's weights alone
        parameter.data = parameter.data.float() if parameter.element_size() != 4 else parameter.data.clone()
        parameter.requires_grad_()
    yield FullTrainee(family, model)
