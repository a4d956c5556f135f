"""The parameters that a run trains: an adapter's, a ControlNet-LLLite's, or the model's own."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ..base.callbacks import QUIET, Observer
from ..base.errors import require
from ..families.checkpoint import checkpoint_weights, finite
from ..families.contract import TEXT_ENCODER, Family
from ..methods.lllite.files import lllite_metadata, load_lllite
from ..methods.lllite.network import attached_lllite
from ..methods.lllite.settings import LLLiteSettings
from ..methods.lora.dropout import Dropout
from ..methods.lora.keys import lora_tensors, text_lora_tensors
from ..methods.lora.layers import LoraLinear, attached
from ..methods.lora.metadata import lora_metadata
from ..methods.lora.network_args import network_args
from ..methods.lora.settings import LoraSettings, by_pattern
from ..runtime.precision import DTYPES
from ..weights.lazy import Weights
from ..weights.tensor_file import payload_hash
from .distributed.shards import gathered, local
from .initial_adapter import initial_adapter
from .optim.updater import Updater
from .settings import OutputSettings, TrainSettings

ValueOf = Callable[[nn.Parameter], Tensor]


class TrainableParameters(Protocol):
    @property
    def rates(self) -> dict[str, float]:
        """The learning rate of each trained parameter, by a name that stays the same."""

    def parameters(self) -> list[nn.Parameter]:
        """In the order of `rates`."""

    def seed_dropout(self, seeds: tuple[int, ...]) -> None:
        """Set the seeds of the next batch. With none, there is no dropout."""

    def constrain(self, updater: Updater) -> None:
        """Apply any limit on the weights, after an optimizer step."""

    def export(self, output: OutputSettings, value_of: ValueOf = local) -> tuple[Weights, dict[str, str]]:
        """A file's tensors, and the metadata that only this kind of file has."""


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

    def constrain(self, updater: Updater) -> None:
        for layer in self.layers.values() if self.settings.max_norm else ():
            if layer.inner.up.requires_grad:
                layer.limit_norm(self.settings.max_norm, updater.companions)

    def export(self, output: OutputSettings, value_of: ValueOf = local) -> tuple[Weights, dict[str, str]]:
        lora = {path: layer.factors(value_of) for path, layer in self.layers.items()}
        prefix, dtype = f"{TEXT_ENCODER}.", DTYPES[output.precision]
        on_text = {path.removeprefix(prefix): lora.pop(path) for path in self.layers if path.startswith(prefix)}
        tensors = lora_tensors(lora, output.key_style, dtype) | text_lora_tensors(on_text, self.family, "kohya", dtype)
        weights = Weights.of(tensors)
        metadata = lora_metadata(self.family.adapter_metadata, self.settings, payload_hash(weights))
        return finite(weights), metadata | {"ss_network_args": json.dumps(network_args(self.settings))}


@dataclass
class LLLiteParameters:
    family: Family[Any]
    named: dict[str, nn.Parameter]
    settings: LLLiteSettings
    rate: float
    dropout: Dropout

    @property
    def rates(self) -> dict[str, float]:
        return dict.fromkeys(self.named, self.rate)

    def parameters(self) -> list[nn.Parameter]:
        return list(self.named.values())

    def seed_dropout(self, seeds: tuple[int, ...]) -> None:
        self.dropout.seeds = seeds

    def constrain(self, updater: Updater) -> None:
        """Its weights have no limit."""

    def export(self, output: OutputSettings, value_of: ValueOf = local) -> tuple[Weights, dict[str, str]]:
        tensors = {key: value_of(one).to("cpu", DTYPES[output.precision]) for key, one in self.named.items()}
        metadata = {**self.family.checkpoint_metadata, **lllite_metadata(self.settings)}
        if architecture := metadata.get("modelspec.architecture"):
            metadata["modelspec.architecture"] = f"{architecture}/control-net-lllite"
        return finite(Weights.of(tensors)), metadata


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

    def constrain(self, updater: Updater) -> None:
        """Full weights have no limit."""

    def export(self, output: OutputSettings, value_of: ValueOf = local) -> tuple[Weights, dict[str, str]]:
        named = dict(self.model.named_parameters())
        weights = replace(Weights.of(named), read=lambda key: gathered(value_of(named[key]), named[key]))
        return checkpoint_weights(self.family, weights, DTYPES[output.precision]), {**self.family.checkpoint_metadata}


@contextmanager
def _adapter(
    family: Family[Any], model: nn.Module, settings: TrainSettings, lora: LoraSettings, observer: Observer
) -> Iterator[TrainableParameters]:
    text = settings.text_encoder
    first = initial_adapter(family, model, lora, settings.seed, observer.note, text.only)
    usual = {False: settings.base_rate, True: settings.base_rate if text.rate is None else text.rate}
    rates = {path: by_pattern(path, lora.targets.rates, usual[path.startswith(TEXT_ENCODER)]) for path in first.trained}
    rates = {path: rate for path, rate in rates.items() if rate}
    require(bool(rates), "No layer is left to train. Check the preset, the blocks, the patterns and their rates.")
    dropout = Dropout(lora.dropout, lora.rank_dropout, lora.module_dropout)
    needed = {path: factors for path, factors in first.layers.items() if path in rates or path in first.from_file}
    with attached(model, needed, dropout) as layers:
        for path, layer in layers.items():
            for parameter in layer.parameters(recurse=False):
                parameter.requires_grad_(path in rates)
        yield AdapterParameters(family, layers, first.settings, rates, dropout)


@contextmanager
def trainable_for(
    family: Family[Any], model: nn.Module, settings: TrainSettings, observer: Observer = QUIET
) -> Iterator[TrainableParameters]:
    if settings.lora:
        with _adapter(family, model, settings, settings.lora, observer) as trainable:
            yield trainable
        return
    if lllite := settings.lllite:
        with attached_lllite(family, model, lllite, settings.seed, dropout := Dropout(lllite.dropout)) as named:
            if lllite.start:
                load_lllite(lllite.start, named, family, len(family.blocks(model)), observer.note)
            yield LLLiteParameters(family, named, lllite, settings.base_rate, dropout)
        return
    dtype, rates = torch.bfloat16 if settings.fine_tune.bf16_weights else torch.float32, {}
    for name, parameter in model.named_parameters():
        if rate := settings.fine_tune.rates.get(family.group_of(name), settings.base_rate):
            parameter.data = parameter.data.to(dtype, copy=True)  # a copy leaves the caller's weights alone
            parameter.requires_grad_()
            rates[name] = rate
    require(bool(rates), "No layer is left to train: every group that this model has is frozen.")
    yield ModelParameters(family, model, rates)
