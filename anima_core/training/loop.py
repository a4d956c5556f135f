"""The one training loop, for adapters and full weights of every model family."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..data.batches import Batch, Visit, epoch_batches, load_batch
from ..data.cache import CachedDataset
from ..data.dataset import Item, steps_per_epoch
from ..data.threads import in_threads
from ..errors import AnimaError
from ..families.contract import Family
from ..protocols import QUIET, Observer
from ..runtime.checkpointing import checkpointed
from .fused import FusedStepper
from .objective import item_losses
from .parallel import Engine
from .planner import Planner
from .settings import TrainSettings
from .step import Stepper
from .team import ALONE, Team
from .trainees import Trainee
from .updater import Updater

MOST_SKIPS_IN_A_ROW = 10
_MOST_SKIPS_AT_THE_END = 3
_STEPS_AHEAD = 2


class StepRecord(NamedTuple):
    """Steps and epochs count from 1. A skipped step has no loss."""

    step: int
    epoch: int
    loss: float | None
    learning_rate: float
    grad_norm: float | None


class Diverged(AnimaError):
    """Too many steps in a row were skipped."""


@dataclass(frozen=True)
class Plan:
    """Which items each step shows. A step never spans two epochs."""

    items: Sequence[Item]
    settings: TrainSettings
    processes: int = 1

    def epoch(self, number: int, skipped: int = 0) -> Iterator[list[list[Visit]]]:
        batches = epoch_batches(self.items, self.settings.batch_size, self.settings.seed, number, self.processes)
        size = self.settings.accumulation
        return (list(batches[start : start + size]) for start in range(skipped * size, len(batches), size))

    @cached_property
    def per_epoch(self) -> int:
        return steps_per_epoch(self.items, self.settings.batch_size, self.settings.accumulation, self.processes)

    def epoch_of(self, step: int) -> int:
        return -(-step // self.per_epoch)

    def total_steps(self) -> int:
        return self.settings.epochs * self.per_epoch if self.settings.epochs else self.settings.steps

    def steps(self, start: int = 0) -> Iterator[tuple[int, list[list[Visit]]]]:
        """Those after the first `start`, each with its epoch."""
        epochs, into = divmod(start, self.per_epoch)
        skips = enumerate(itertools.chain([into], itertools.repeat(0)), epochs + 1)
        endless = ((epoch, step) for epoch, skipped in skips for step in self.epoch(epoch, skipped))
        return itertools.islice(endless, self.total_steps() - start)


def make_stepper(
    family: Family[Any], model: nn.Module, parameters: list[nn.Parameter], settings: TrainSettings, dtype: torch.dtype
) -> Stepper:
    """For any parameters, at one learning rate and in one process."""
    losses = partial(item_losses, family, model, settings=settings.noise, device=parameters[0].device, dtype=dtype)
    return Stepper(losses, parameters, settings.optimizer, scale_loss=dtype == torch.float16, dtype=dtype)


def trainee_stepper(
    family: Family[Any],
    model: nn.Module,
    trainee: Trainee,
    settings: TrainSettings,
    dtype: torch.dtype,
    engine: Engine | None = None,
    team: Team = ALONE,
    note: Callable[[str], None] = QUIET.note,
) -> Stepper:
    parameters, rates = trainee.parameters(), list(trainee.rates.values())
    optimizer = replace(settings.optimizer, learning_rate=settings.base_rate or max(rates))
    shares = [rate / optimizer.learning_rate for rate in rates]
    is_fused = settings.memory.fused_backward
    updater = Updater(parameters, optimizer, shares, settings.fine_tune.stochastic_rounding, is_fused, note)

    def losses(batch: Batch) -> Tensor:
        trainee.begin(batch.seeds)
        return item_losses(family, model, batch, settings.noise, parameters[0].device, dtype)

    is_half = dtype == torch.float16
    return (FusedStepper if is_fused else Stepper)(
        losses,
        parameters,
        optimizer,
        is_half,
        updater=updater,
        constrain=trainee.constrain,
        engine=engine,
        team=team,
        dtype=dtype,
    )


def training_steps(
    family: Family[Any],
    model: nn.Module,
    stepper: Stepper,
    data: CachedDataset,
    settings: TrainSettings,
    observer: Observer,
    start: int = 0,
    planner: Planner | None = None,
) -> Iterator[StepRecord]:
    """Train from step `start` on, yielding after each step. Without a planner, checkpointing is all or nothing."""
    take_step = partial(planner.step, stepper) if planner else stepper.step
    team = stepper.team
    plan = Plan(data.dataset.items, settings, team.processes)
    total, skips = plan.total_steps(), 0

    def own_part(visits: list[Visit], epoch: int) -> Batch:
        own = visits[team.rank :: team.processes]
        batch = load_batch(data, own or visits[:1], settings.noise, family.size_multiple, epoch)
        return batch if own else replace(batch, is_filler=True)

    def load(step: tuple[int, list[list[Visit]]]) -> tuple[int, list[Batch]]:
        epoch, batches = step
        return epoch, [own_part(visits, epoch) for visits in batches]

    with checkpointed(family.blocks(model) if settings.memory.gradient_checkpointing and not planner else ()):
        for index, (epoch, batches) in enumerate(in_threads(load, plan.steps(start), ahead=_STEPS_AHEAD), start):
            rate = stepper.settings.rate_at(index, total)
            result = take_step(batches, rate, observer)
            skips = skips + 1 if result.skipped else 0
            loss, norm = (None, None) if skips else result
            yield StepRecord(index + 1, epoch, loss, stepper.updater.effective_rate(rate), norm)
            if skips >= min(MOST_SKIPS_IN_A_ROW if index + 1 < total else _MOST_SKIPS_AT_THE_END, total):
                stepper.steps -= skips  # they changed nothing, and a resumed run should not pass over their data
                raise Diverged(
                    f"The loss or its gradient was NaN or infinite for {skips} steps in a row, up to step {index + 1}. "
                    "Lower the learning rate, prefer bf16 to fp16, and check the model's file."
                )
