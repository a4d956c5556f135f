"""What an objective is."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from ...base.errors import require
from ...data.batches import Batch
from ...data.cache.building import CachedDataset
from ...pipeline.denoiser import Denoiser

MAX_PROMPTS = 10_000


def require_few(key: str, prompts: Sequence[str]) -> None:
    """An objective's prompts are all encoded and cached before the first step."""
    require(len(prompts) <= MAX_PROMPTS, f"{key} has {len(prompts):,} prompts, and the limit is {MAX_PROMPTS:,}.")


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
