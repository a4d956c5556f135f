"""`learning_rate = "auto"`: a short range test on the run's own model, adapter, optimizer and images.

A few steps are trained at several rates, each from the same start. The rate with the lowest loss on further samples is
as fast as this adapter can move without overshooting. A run of more samples gets as far at a lower rate, by the square
root of their number, as a random walk does. The result stays inside the range that the model states.
"""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from copy import copy
from dataclasses import replace
from functools import cache
from statistics import fmean
from typing import TYPE_CHECKING

import torch

from ..base.callbacks import stop_if_asked
from ..base.errors import AnimaError, cleaning_up, require
from ..base.messages import say
from ..data.batches import Batch, epoch_batches, load_batch
from ..data.cache.building import CachedDataset
from ..data.sources.dataset import Item
from ..families.profile import Profile
from ..methods.lora.settings import LoraSettings
from ..runtime.upcasting import upcast
from .optim.loss_scaler import LossScaler
from .schedule import Schedule
from .settings import TrainSettings

if TYPE_CHECKING:
    from .trainer import Trainer

STAGE = say("Measuring the learning rate")
STEPS = 20
_SCORED_SAMPLES = 10
_USUAL_TRIALS = 5
_TIMED_STEPS = 6
_MAX_SIDE = 512
_SEARCH_LIMITS = 1e-3 / 2**14, 1e-3 * 2**14
"""For a model that states no range."""
_REFERENCE_ALPHA = 32
_MAX_PRESERVATION_FACTOR = 3
"""A preserved run must tie the concept to its trigger, which is slower than changing what every prompt draws."""


def best_rate(loss_at: Callable[[float], float], untrained: float, low: float, high: float) -> float:
    """Find the rate with the lowest loss, by halving and doubling, and then a parabola through the best three.

    The search starts midway between `low` and `high`, and ends at the first rate that is better and outside them.
    """

    def rate(doublings: float) -> float:
        return math.sqrt(low * high) * 2**doublings

    @cache
    def loss(doublings: int) -> float:
        found = loss_at(rate(doublings))
        return found if math.isfinite(found) else math.inf

    def is_better(doublings: int, than: int) -> bool:
        if doublings > than:  # rounding can hide a small update
            return loss(doublings) <= loss(than)
        return loss(doublings) < loss(than)

    at = 0
    while rate(at) >= low and loss(at) > untrained:  # beyond divergence, the loss no longer says which way is better
        at -= 1
    for way in (1, -1):
        while low <= rate(at) <= high and is_better(at + way, than=at):
            at += way
    if not low <= rate(at) <= high:
        return rate(at)
    curvature = loss(at - 1) - 2 * loss(at) + loss(at + 1)
    if not 0 < curvature < math.inf:
        return rate(at)
    return rate(at + (loss(at - 1) - loss(at + 1)) / (2 * curvature))


def share_for_run(schedule: Schedule, preservation_weight: float) -> float:
    """The run's share of the test's best rate. More samples lower it. LR decay and preservation raise it."""
    total = schedule.total_steps()
    optimizer = schedule.settings.optimizer
    samples = total * sum(item.repeats for item in schedule.items) / schedule.per_epoch
    rates = (optimizer.rate_at(step, total) for step in range(0, total, -(-total // 1000)))
    against_preservation = min(1 + 4 * preservation_weight, _MAX_PRESERVATION_FACTOR)
    return min(math.sqrt(STEPS / samples) * against_preservation * optimizer.learning_rate / fmean(rates), 1)


def _rounded(rate: float) -> float:
    return float(f"{rate:.2g}")


def scaled_range(rates: tuple[float, float], lora: LoraSettings) -> tuple[float, float]:
    """Scale a model's range to an adapter. Its factor alpha / rank cancels the rank, which leaves 1 / sqrt(alpha)."""
    factor = math.sqrt(_REFERENCE_ALPHA / (lora.alpha * lora.plus_ratio))
    return _rounded(rates[0] * factor), _rounded(rates[1] * factor)


def rate_range(settings: TrainSettings, profile: Profile) -> tuple[float, float] | None:
    """The rates that a run may choose for itself, if its model or its settings limit them."""
    most = settings.optimizer.max_auto_rate
    if not (settings.lora and (profile.rates or most)):
        return None
    low, high = profile.rates or _SEARCH_LIMITS
    high = most or high
    return scaled_range((min(low, high), high), settings.lora)


def _at_least_resolution(items: Sequence[Item]) -> list[Item]:
    """Keep each image's smallest size, where a dataset has several. The others keep their places, and no repeats."""
    least: dict[object, int] = {}
    for item in items:
        least[item.path, item.clip] = min(item.volume, least.get((item.path, item.clip), item.volume))
    return [item if item.volume == least[item.path, item.clip] else replace(item, repeats=0) for item in items]


def _cropped(batch: Batch, side: int) -> Batch:
    """Keep the middle of latents that are much larger than a square of this side. A control image needs them whole."""
    height, width = batch.latents.shape[-2:]
    if batch.controls or height * width <= 1.5 * side**2:
        return batch
    top, left = (max(length - side, 0) // 2 for length in (height, width))
    parts = {name: getattr(batch, name) for name in ("latents", "noise", "input_noise", "loss_weights")}
    cropped = {
        name: part[..., top : top + side, left : left + side] for name, part in parts.items() if part is not None
    }
    return replace(batch, **cropped)


def _batches(trainer: Trainer, data: CachedDataset) -> list[Batch]:
    """The run's first samples, one at a time, each with its own noise. All processes get the same."""
    settings = trainer.settings
    side = trainer.denoiser.family.size_multiple
    epochs = (
        epoch_batches(_at_least_resolution(data.dataset.items), 1, settings.seed, epoch) for epoch in itertools.count(1)
    )
    samples = itertools.islice(
        (sample for epoch in epochs for batch in epoch for sample in batch), STEPS + _SCORED_SAMPLES
    )
    most = _MAX_SIDE // trainer.denoiser.family.latent_space.space_factor
    batches = (_cropped(load_batch(data, [one], settings.noise, side), most) for one in samples)
    return [trainer.objective.batches_from(data, batch)[0] for batch in batches]


def _loss(trainer: Trainer, batches: Sequence[Batch]) -> float:
    losses = []
    with trainer.evaluating(), torch.no_grad(), upcast(trainer.denoiser.device, trainer.denoiser.dtype):
        for batch in batches:
            stop_if_asked(trainer.observer)
            losses.append(trainer.objective.losses(trainer.denoiser, batch))
    loss = float(torch.cat(losses).mean())
    return trainer.distributed.broadcast(lambda: loss)


@contextmanager
def _trial(trainer: Trainer, rate: float) -> Iterator[Trainer]:
    """A trainer with a fresh optimizer at a constant rate. The weights are put back afterwards."""
    start = [parameter.detach().to("cpu", copy=True) for parameter in trainer.parameters]
    constant = replace(trainer.settings.optimizer, auto_rate=False, schedule="constant", ema_decay=0)
    trial = copy(trainer)
    trial.updater = trainer.updater_for(replace(constant, learning_rate=rate), lambda message: None)
    trial.scaler = LossScaler(enabled=trainer.scaler.enabled)
    try:
        yield trial
    finally:
        with cleaning_up("Restoring the adapter"), torch.no_grad():
            trainer.zero_grad()
            for parameter, values in zip(trainer.parameters, start, strict=True):
                parameter.copy_(values)


def seconds_per_volume(trainer: Trainer, data: CachedDataset) -> float:
    """Time the run's first steps, for each unit of `Item.volume`. The very first may compile, and does not count."""
    family = trainer.denoiser.family
    rate = trainer.updater.settings.learning_rate
    steps = trainer.schedule.load(data, family.size_multiple, trainer.distributed.rank, 0)
    timed = []
    with closing(steps), _trial(trainer, rate) as trial:
        for batches in itertools.islice(steps, _TIMED_STEPS + 1):
            start = time.monotonic()
            trial.planned_step(batches, rate)
            cells = sum(batch.latents[:, 0].numel() for batch in batches if not batch.term)
            timed.append((time.monotonic() - start, cells * family.latent_space.space_factor**2))
    seconds, volumes = zip(*timed[-_TIMED_STEPS:], strict=True)
    return sum(seconds) / sum(volumes)


def _test(trainer: Trainer, data: CachedDataset, low: float, high: float) -> float:
    """Find the test's best rate. The trainer and its weights are left as they were."""
    batches = _batches(trainer, data)
    trained = batches[:STEPS]
    unseen = batches[STEPS:]
    counter = itertools.count()

    def loss_at(rate: float) -> float:
        number = next(counter)
        with _trial(trainer, rate) as trial:
            for done, batch in enumerate(trained, number * STEPS):
                trainer.observer.progress(STAGE, done, max(number + 2, _USUAL_TRIALS) * STEPS, f"trying {rate:.2g}")
                if trial.planned_step([batch], rate).skipped:
                    return math.inf
            return _loss(trial, unseen)

    if not math.isfinite(untrained := _loss(trainer, unseen)):
        raise AnimaError(
            say("The loss is NaN or infinite before any training. Prefer bf16 to fp16, and check the model's file.")
        )
    return best_rate(loss_at, untrained, low, high)


def measure_rate(trainer: Trainer, data: CachedDataset) -> float:
    """Choose the learning rate of a run that has not started, and say so if the model's range decided."""
    settings = trainer.settings
    assert settings.lora
    share = share_for_run(trainer.schedule, settings.preservation.weight if data.preserved else 0)
    if not (allowed := rate_range(settings, trainer.denoiser.family.profile(trainer.denoiser.model))):
        low, high = _SEARCH_LIMITS
        best = _test(trainer, data, low, high)
        require(
            low <= best <= high,
            say(
                "No best learning rate was found from {low:.0e} to {high:.0f}. Check the images, masks and "
                "optimizer, or give a number.",
                low=low,
                high=high,
            ),
        )
        return _rounded(best * share)
    low, high = allowed
    wanted = _test(trainer, data, low / share, high / share) * share
    if not low <= wanted <= high:
        direction = say("lower") if wanted < low else say("higher")
        trainer.observer.note(
            say(
                "The model's range decided the learning rate. At an alpha of {alpha:g} it is {low:g} to "
                "{high:g}, and the test preferred a {direction} rate.",
                alpha=settings.lora.alpha,
                low=low,
                high=high,
                direction=direction,
            )
        )
    return min(max(_rounded(wanted), low), high)
