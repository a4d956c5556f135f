"""What an objective is, and the model as it sees it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ...base.encoders import Control, EncodedText
from ...base.errors import require
from ...data.batches import Batch
from ...data.cache.building import CachedDataset
from ...families.contract import Family
from ...methods.lora.layers import LoraLinear
from ...runtime.experts import Experts

MAX_PROMPTS = 10_000


def require_few(key: str, prompts: Sequence[str]) -> None:
    """An objective's prompts are all encoded and cached before the first step."""
    require(len(prompts) <= MAX_PROMPTS, f"{key} has {len(prompts):,} prompts, and the limit is {MAX_PROMPTS:,}.")


@dataclass(frozen=True)
class Denoiser:
    """A model of any family, with the device and dtype that it computes in."""

    family: Family[Any]
    model: nn.Module
    device: torch.device
    dtype: torch.dtype
    experts: Experts | None = None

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
        if controls and (self.family.takes_control(self.model) or self.family.may_take_start_image):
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
    By default it is in use whenever it differs from its defaults. Randomness must follow from `batch.seeds`.
    """

    @property
    def is_in_use(self) -> bool:
        return self != type(self)()

    def batches_from(self, data: CachedDataset, batch: Batch) -> list[Batch]:
        """Turn one of the dataset's batches into those that are trained, one after another. It runs on a thread."""
        return [batch]

    @abstractmethod
    def losses(self, denoiser: Denoiser, batch: Batch) -> Tensor:
        """One loss for each sample, in fp32."""


class AuxiliaryObjective(Objective):
    """An objective with batches of its own. Their backward pass comes after the dataset's, so it needs no more VRAM.

    Its `losses` are summed, not averaged. They are no part of the logged loss, so that runs can be compared.
    """

    name: ClassVar[str]

    @abstractmethod
    def batch_for(self, data: CachedDataset, step: int, like: Batch, samples_per_step: int) -> Batch | None:
        """Make a step's batch, with `name` as its `term` and no larger than `like`, which is the step's first.

        Whether there is one must be the same in all processes. `samples_per_step` is one process's usual number.
        """


@dataclass(frozen=True)
class SumOfObjectives(Objective):
    terms: Sequence[Objective]

    @property
    def auxiliary(self) -> list[AuxiliaryObjective]:
        return [term for term in self.terms if isinstance(term, AuxiliaryObjective)]

    def batches_from(self, data: CachedDataset, batch: Batch) -> list[Batch]:
        batches = [batch]
        for term in self.terms:
            batches = [made for one in batches for made in term.batches_from(data, one)]
        return batches

    def losses(self, denoiser: Denoiser, batch: Batch) -> Tensor:
        own = (term for term in self.terms if (term.name if isinstance(term, AuxiliaryObjective) else "") == batch.term)
        first, *others = (term.losses(denoiser, batch) for term in own)
        return sum(others, first)
