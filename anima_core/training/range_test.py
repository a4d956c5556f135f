"""`learning_rate = "auto"`: a short range test on the run's own model, adapter, optimizer and images.

A few steps are trained at several rates, each from the same start. The rate that fits them best is as fast as this
adapter can move without overshooting. A run of more samples gets as far at a lower rate, by the square root of their
number, as a random walk does.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import cache
from statistics import fmean
from typing import TYPE_CHECKING

import torch

from ..base.callbacks import stop_if_asked
from ..base.errors import AnimaError, cleaning_up
from ..data.batches import Batch, epoch_batches, load_batch
from ..data.cache.building import CachedDataset
from ..runtime.upcasting import upcast
from .optim.loss_scaler import LossScaler
from .schedule import Schedule

if TYPE_CHECKING:
    from .trainer import Trainer

STAGE, STEPS = "Measuring the learning rate", 20
_FIRST_RATE, _MAX_DOUBLINGS, _USUAL_TRIALS = 1e-3, 14, 5
_MAX_PRESERVATION_FACTOR = 3
"""A preserved run must tie the concept to its trigger, which is slower than changing what every prompt draws."""


def best_rate(loss_at: Callable[[float], float], untrained: float) -> float:
    """Find the rate with the lowest loss, by halving and doubling, and then a parabola through the best three."""

    @cache
    def loss(doublings: int) -> float:
        if abs(doublings) > _MAX_DOUBLINGS:
            raise AnimaError(
                f"No best learning rate was found from {_FIRST_RATE / 2**_MAX_DOUBLINGS:.0e} to "
                f"{_FIRST_RATE * 2**_MAX_DOUBLINGS:.0f}. Check the images, masks and optimizer, or give a number."
            )
        found = loss_at(_FIRST_RATE * 2**doublings)
        return found if math.isfinite(found) else math.inf

    at = 0
    while loss(at) > untrained:  # beyond divergence, the loss no longer says which way is better
        at -= 1
    for way in (1, -1):
        while loss(at + way) < loss(at) or (way == 1 and loss(at + 1) == loss(at)):  # rounding can hide a small update
            at += way
    lower, best, higher = loss(at - 1), loss(at), loss(at + 1)
    curvature = lower - 2 * best + higher
    return _FIRST_RATE * 2 ** (at + ((lower - higher) / (2 * curvature) if 0 < curvature < math.inf else 0))


def rate_for_run(best: float, schedule: Schedule) -> float:
    """Scale the test's best rate to a run's samples, and raise it by as much as its schedule and preservation brake."""
    total, optimizer = schedule.total_steps(), schedule.settings.optimizer
    samples = total * sum(item.repeats for item in schedule.items) / schedule.per_epoch
    rates = (optimizer.rate_at(step, total) for step in range(0, total, -(-total // 1000)))
    against_preservation = min(1 + 4 * schedule.settings.preservation.weight, _MAX_PRESERVATION_FACTOR)
    share = math.sqrt(STEPS / samples) * against_preservation * optimizer.learning_rate / fmean(rates)
    return float(f"{best * min(share, 1):.2g}")


def _batches(trainer: Trainer, data: CachedDataset) -> list[Batch]:
    """The run's first samples, one at a time. All processes get the same, so their number does not matter."""
    settings, side = trainer.settings, trainer.denoiser.family.size_multiple
    epochs = (epoch_batches(data.dataset.items, 1, settings.seed, epoch) for epoch in itertools.count(1))
    samples = itertools.islice((sample for epoch in epochs for batch in epoch for sample in batch), STEPS)
    return [trainer.objective.batches_from(data, load_batch(data, [one], settings.noise, side))[0] for one in samples]


def _loss(trainer: Trainer, batches: Sequence[Batch]) -> float:
    """The loss on some of the trained samples. On fresh noise, a subtle concept's gain would drown."""
    losses = []
    with trainer.evaluating(), torch.no_grad(), upcast(trainer.denoiser.device, trainer.denoiser.dtype):
        for batch in batches[::2]:
            stop_if_asked(trainer.observer)
            losses.append(trainer.objective.losses(trainer.denoiser, batch))
    loss = float(torch.cat(losses).mean())
    return trainer.distributed.broadcast(lambda: loss)


def measure_rate(trainer: Trainer, data: CachedDataset) -> float:
    """Choose the learning rate of a run that has not started. The trainer and its weights are left as they were."""
    batches, start = (
        _batches(trainer, data),
        [parameter.detach().to("cpu", copy=True) for parameter in trainer.parameters],
    )
    constant = replace(trainer.settings.optimizer, auto_rate=False, schedule="constant", ema_decay=0)
    counter = itertools.count()

    def loss_at(rate: float) -> float:
        trial, number = copy(trainer), next(counter)
        trial.updater = trainer.updater_for(replace(constant, learning_rate=rate), lambda message: None)
        trial.scaler = LossScaler(enabled=trainer.scaler.enabled)
        try:
            for done, batch in enumerate(batches, number * STEPS):
                trainer.observer.progress(STAGE, done, max(number + 2, _USUAL_TRIALS) * STEPS, f"trying {rate:.2g}")
                if trial.planned_step([batch], rate).skipped:
                    return math.inf
            return _loss(trial, batches)
        finally:
            with cleaning_up("Restoring the adapter"), torch.no_grad():
                trainer.zero_grad()
                for parameter, values in zip(trainer.parameters, start, strict=True):
                    parameter.copy_(values)

    if not math.isfinite(untrained := _loss(trainer, batches)):
        raise AnimaError(
            "The loss is NaN or infinite before any training. Prefer bf16 to fp16, and check the model's file."
        )
    return rate_for_run(best_rate(loss_at, untrained), trainer.schedule)
