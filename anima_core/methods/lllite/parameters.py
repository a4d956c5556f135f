"""Attaching a ControlNet-LLLite to a model for training, and saving it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ...families.checkpoint import finite
from ...families.contract import Family
from ...runtime.shards import local
from ...weights.lazy import Weights
from ..contract import Applied, Attachment, Companions, Exported, Patches, ValueOf
from ..lora.dropout import Dropout
from .files import lllite_metadata, lllite_settings, load_lllite
from .network import ControlledLinear, attached_lllite
from .settings import LLLiteSettings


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

    def constrain(self, companions: Companions) -> None:
        """Its weights have no limit."""

    def export(self, key_style: str, dtype: torch.dtype, value_of: ValueOf = local) -> Exported:
        tensors = {key: value_of(one).to("cpu", dtype) for key, one in self.named.items()}
        metadata = {**self.family.checkpoint_metadata, **lllite_metadata(self.settings)}
        if architecture := metadata.get("modelspec.architecture"):
            metadata["modelspec.architecture"] = f"{architecture}/control-net-lllite"
        return finite(Weights.of(tensors)), metadata


@contextmanager
def attach(
    family: Family[Any], model: nn.Module, lllite: LLLiteSettings, run: Attachment
) -> Iterator[LLLiteParameters]:
    dropout = Dropout(lllite.dropout)
    with attached_lllite(family, model, lllite, run.seed, dropout) as named:
        if lllite.start:
            load_lllite(lllite.start, named, family, len(family.blocks(model)), run.note)
        yield LLLiteParameters(family, named, lllite, run.rate, dropout)


def load(applied: Applied, patches: Patches) -> None:
    settings = lllite_settings(applied.path)

    @contextmanager
    def attach_trained(model: nn.Module) -> Iterator[None]:
        with attach(patches.family, model, settings, Attachment(0, 0, 0, False, patches.note)):
            for layer in model.modules():
                if isinstance(layer, ControlledLinear):
                    layer.strength *= applied.strengths.overall
            yield

    patches.modules.append(attach_trained)
    patches.control = settings.control_encoder
