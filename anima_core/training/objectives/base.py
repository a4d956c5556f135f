"""What an objective is, and the model as it sees it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ...adapters.lora import LoraLinear
from ...base.encoders import Control, EncodedText
from ...base.errors import require
from ...data.batches import Batch
from ...families.contract import Family


@dataclass(frozen=True)
class Denoiser:
    """A model of any family, with the device and dtype that it computes in."""

    family: Family[Any]
    model: nn.Module
    device: torch.device
    dtype: torch.dtype

    @cached_property
    def _adapter_layers(self) -> list[LoraLinear]:
        return [module for module in self.model.modules() if isinstance(module, LoraLinear)]

    def set_strength(self, strength: float) -> None:
        layers = self._adapter_layers
        require(bool(layers) or strength == 1, "This objective needs an adapter, and the run is a full fine-tune.")
        if layers and layers[0].strength != strength:
            for layer in layers:
                layer.strength = strength

    def condition(self, texts: Sequence[EncodedText], controls: Sequence[Control] = (), strength: float = 1) -> Any:
        """Batch the texts and controls for `velocity`. An adapter may have layers in the part that reads text."""
        self.set_strength(strength)
        condition = self.family.condition(self.model, texts, self.device, self.dtype)
        if controls:
            return self.family.controlled(self.model, condition, controls, self.device, self.dtype)
        return condition

    def velocity(self, noisy: Tensor, sigma: Tensor, condition: Any, strength: float = 1) -> Tensor:
        """Predict the velocity in fp32, with the adapter at `strength`. 0 gives the frozen model's."""
        self.set_strength(strength)
        velocity = self.family.velocity(self.model, noisy.to(self.dtype), sigma, condition)
        if velocity.requires_grad:  # gradient checkpointing reruns this pass, perhaps after one at another strength
            velocity.register_hook(lambda grad: self.set_strength(strength))
        return velocity.float()


class Objective(ABC):
    """Turns a model and a batch into a loss. The memory planner measures every forward pass that it makes.

    To add a term to the loss, make the objective a frozen dataclass of its settings, and a field of `TrainSettings`.
    It is in use whenever it differs from its defaults. Any randomness must follow from `batch.seeds`.
    """

    @abstractmethod
    def losses(self, denoiser: Denoiser, batch: Batch) -> Tensor:
        """One loss for each sample, in fp32."""


@dataclass(frozen=True)
class SumOfObjectives(Objective):
    terms: Sequence[Objective]

    def losses(self, denoiser: Denoiser, batch: Batch) -> Tensor:
        first, *others = (term.losses(denoiser, batch) for term in self.terms)
        return sum(others, first)
