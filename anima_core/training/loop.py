"""The one training loop, for adapters and full weights of every model family."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..base.callbacks import QUIET, Observer
from ..base.errors import AnimaError
from ..base.threads import in_threads
from ..data.batches import Batch, Sample, load_batch
from ..data.cache.building import CachedDataset
from ..families.contract import Family
from ..runtime.activations.checkpointing import checkpointed
from .checkpoints.log import StepRecord
from .distributed.context import SINGLE_PROCESS, DistributedContext
from .distributed.engines import Engine
from .memory.planner import Planner
from .objectives.flow import item_losses
from .optim.fused_backward import FusedStepper
from .optim.step import Stepper
from .optim.updater import Updater
from .schedule import Schedule
from .settings import TrainSettings
from .trainable import TrainableParameters

MAX_SKIPS_IN_A_ROW = 10
_MAX_SKIPS_AT_THE_END = 3
_STEPS_AHEAD = 2


class Diverged(AnimaError):
    """Too many steps in a row were skipped."""


def make_stepper(
    family: Family[Any], model: nn.Module, parameters: list[nn.Parameter], settings: TrainSettings, dtype: torch.dtype
) -> Stepper:
    """For any parameters, at one learning rate and in one process."""
    losses = partial(item_losses, family, model, settings=settings.noise, device=parameters[0].device, dtype=dtype)
    return Stepper(losses, parameters, settings.optimizer, scale_loss=dtype == torch.float16, dtype=dtype)


def trainee_stepper(
    family: Family[Any],
    model: nn.Module,
    trainable: TrainableParameters,
    settings: TrainSettings,
    dtype: torch.dtype,
    engine: Engine | None = None,
    team: DistributedContext = SINGLE_PROCESS,
    note: Callable[[str], None] = QUIET.note,
) -> Stepper:
    parameters, rates = trainable.parameters(), list(trainable.rates.values())
    optimizer = replace(settings.optimizer, learning_rate=settings.base_rate or max(rates))
    shares = [rate / optimizer.learning_rate for rate in rates]
    is_fused = settings.memory.fused_backward
    updater = Updater(parameters, optimizer, shares, settings.fine_tune.stochastic_rounding, is_fused, note)

    def losses(batch: Batch) -> Tensor:
        trainable.begin(batch.seeds)
        return item_losses(family, model, batch, settings.noise, parameters[0].device, dtype)

    is_half = dtype == torch.float16
    return (FusedStepper if is_fused else Stepper)(
        losses,
        parameters,
        optimizer,
        is_half,
        updater=updater,
        constrain=trainable.constrain,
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
    plan = Schedule(data.dataset.items, settings, team.world_size)
    total, skips = plan.total_steps(), 0

    def own_part(samples: list[Sample], epoch: int) -> Batch:
        own = samples[team.rank :: team.world_size]
        batch = load_batch(data, own or samples[:1], settings.noise, family.size_multiple, epoch)
        return batch if own else replace(batch, is_filler=True)

    def load(step: tuple[int, list[list[Sample]]]) -> tuple[int, list[Batch]]:
        epoch, batches = step
        return epoch, [own_part(samples, epoch) for samples in batches]

    with checkpointed(family.blocks(model) if settings.memory.gradient_checkpointing and not planner else ()):
        for index, (epoch, batches) in enumerate(in_threads(load, plan.steps(start), ahead=_STEPS_AHEAD), start):
            rate = stepper.settings.rate_at(index, total)
            result = take_step(batches, rate, observer)
            skips = skips + 1 if result.skipped else 0
            loss, norm = (None, None) if skips else result
            yield StepRecord(index + 1, epoch, loss, stepper.updater.effective_rate(rate), norm)
            if skips >= min(MAX_SKIPS_IN_A_ROW if index + 1 < total else _MAX_SKIPS_AT_THE_END, total):
                stepper.steps -= skips  # they changed nothing, and a resumed run should not pass over their data
                raise Diverged(
                    f"The loss or its gradient was NaN or infinite for {skips} steps in a row, up to step {index + 1}. "
                    "Lower the learning rate, prefer bf16 to fp16, and check the model's file."
                )
