"""The one training loop, for adapters and full weights of every model family."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from ..data.batches import Batch, Visit, epoch_batches, load_batch
from ..data.cache import CachedDataset
from ..data.dataset import Item, steps_per_epoch
from ..data.threads import in_threads
from ..errors import require
from ..families.contract import Family
from ..protocols import Observer
from ..runtime.checkpointing import checkpointed
from .objective import item_losses
from .settings import TrainSettings
from .step import Stepper

MOST_SKIPS_IN_A_ROW = 10
_STEPS_AHEAD = 2


class StepRecord(NamedTuple):
    """Steps and epochs count from 1. A skipped step has no loss."""

    step: int
    epoch: int
    loss: float | None
    learning_rate: float
    grad_norm: float | None


@dataclass(frozen=True)
class Plan:
    """Which items each step shows. A step never spans two epochs."""

    items: Sequence[Item]
    settings: TrainSettings

    def epoch(self, number: int) -> list[list[list[Visit]]]:
        batches = epoch_batches(self.items, self.settings.batch_size, self.settings.seed, number)
        size = self.settings.accumulation
        return [batches[start : start + size] for start in range(0, len(batches), size)]

    def total_steps(self) -> int:
        s = self.settings
        return s.epochs * steps_per_epoch(self.items, s.batch_size, s.accumulation) if s.epochs else s.steps

    def steps(self) -> Iterator[tuple[int, list[list[Visit]]]]:
        endless = ((epoch, step) for epoch in itertools.count(1) for step in self.epoch(epoch))
        return itertools.islice(endless, self.total_steps())


def make_stepper(
    family: Family[Any], model: nn.Module, parameters: list[nn.Parameter], settings: TrainSettings, dtype: torch.dtype
) -> Stepper:
    losses = partial(item_losses, family, model, settings=settings.noise, device=parameters[0].device, dtype=dtype)
    return Stepper(losses, parameters, settings.optimizer, scale_loss=dtype == torch.float16)


def training_steps(
    family: Family[Any],
    model: nn.Module,
    stepper: Stepper,
    data: CachedDataset,
    settings: TrainSettings,
    observer: Observer,
) -> Iterator[StepRecord]:
    """Train, yielding after each step."""
    plan = Plan(data.dataset.items, settings)
    total, skips = plan.total_steps(), 0

    def load(step: tuple[int, list[list[Visit]]]) -> tuple[int, list[Batch]]:
        epoch, batches = step
        return epoch, [load_batch(data, visits, settings.noise, family.size_multiple, epoch) for visits in batches]

    with checkpointed(family.blocks(model) if settings.memory.gradient_checkpointing else ()):
        for index, (epoch, batches) in enumerate(in_threads(load, plan.steps(), ahead=_STEPS_AHEAD)):
            rate = settings.optimizer.rate_at(index, total)
            result = stepper.step(batches, rate, observer)
            skips = skips + 1 if result.skipped else 0
            loss, norm = (None, None) if skips else result
            yield StepRecord(index + 1, epoch, loss, rate, norm)
            require(
                skips < min(MOST_SKIPS_IN_A_ROW, total),
                f"The loss or its gradient was NaN or infinite for {skips} steps in a row, up to step {index + 1}. "
                "Lower the learning rate, prefer bf16 to fp16, and check the model's file.",
            )
