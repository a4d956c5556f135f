"""The time left: the steps, the images that are drawn between them, and those that are drawn afterwards."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from ...data.cache.building import CachedDataset
from ..range_test import seconds_per_volume
from ..settings import Every
from ..trainer import Trainer
from .base import Callback

_PASSES_PER_STEP = 2.3
"""A LoRA's step takes about as long as so many passes without gradients."""


@dataclass
class Meter:
    """Times the drawing of images."""

    clock: Callable[[], float] = time.monotonic
    seconds: float = 0
    seconds_per_work: float | None = None
    """That of the latest images, since the first ones also pay for loading and compiling."""

    @contextmanager
    def timing(self, work: int) -> Iterator[None]:
        start = self.clock()
        try:
            yield
            if work:
                self.seconds_per_work = (self.clock() - start) / work
        finally:
            self.seconds += self.clock() - start


class Drawer(Protocol):
    def work_left(self, trainer: Trainer) -> int:
        """The `Prompt.work` of what it has still to draw."""


def times_due(every: Every, trainer: Trainer) -> int:
    """Count the later steps at which something is due. The last always is."""
    intervals = (every.every_steps, (every.every_epochs or 0) * trainer.schedule.per_epoch)
    total = trainer.total_steps
    due = {step for one in intervals if one for step in range((trainer.step // one + 1) * one, total, one)}
    return len(due) + (trainer.step < total)


class ForecastCallback(Callback):
    def __init__(self, data: CachedDataset, meter: Meter, drawers: Sequence[Drawer], work_after: int) -> None:
        self.data = data
        self.meter = meter
        self.drawers = drawers
        self._work_after = work_after
        self._first: tuple[int, float] | None = None
        self._drawn_for = -1.0
        self._work_left = 0
        self._volume = 1.0

    def on_train_begin(self, trainer: Trainer) -> None:
        """A whole job says its time before the first step, from a few steps that are taken back."""
        if self._work_after and trainer.step < trainer.total_steps:
            self._report(trainer, seconds_per_volume(trainer, self.data) * self._step_volume(trainer))

    def on_step_end(self, trainer: Trainer) -> None:
        """The first step is left out, since it may compile."""
        trained = self.meter.clock() - self.meter.seconds
        if self._first is None:
            self._first = trainer.step, trained
        else:
            self._report(trainer, (trained - self._first[1]) / (trainer.step - self._first[0]))

    def _step_volume(self, trainer: Trainer) -> float:
        volume = sum(item.volume * item.repeats for item in trainer.schedule.items)
        return volume / trainer.schedule.per_epoch / trainer.distributed.world_size

    def _report(self, trainer: Trainer, step_seconds: float) -> None:
        if self._drawn_for != self.meter.seconds:
            self._drawn_for = self.meter.seconds
            self._work_left = self._work_after + sum(drawer.work_left(trainer) for drawer in self.drawers)
            self._volume = self._step_volume(trainer)
        per_work = self.meter.seconds_per_work or step_seconds / self._volume / _PASSES_PER_STEP
        trainer.callbacks.on_time_left(step_seconds * (trainer.total_steps - trainer.step) + per_work * self._work_left)
