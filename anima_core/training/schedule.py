"""Which samples each step trains on."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from ..data.batches import Sample, epoch_batches
from ..data.sources.dataset import Item, steps_per_epoch
from .settings import TrainSettings


@dataclass(frozen=True)
class Schedule:
    """Which items each step shows. A step never spans two epochs."""

    items: Sequence[Item]
    settings: TrainSettings
    world_size: int = 1

    def epoch(self, number: int, skipped: int = 0) -> Iterator[list[list[Sample]]]:
        batches = epoch_batches(self.items, self.settings.batch_size, self.settings.seed, number, self.world_size)
        size = self.settings.accumulation
        return (list(batches[start : start + size]) for start in range(skipped * size, len(batches), size))

    @cached_property
    def per_epoch(self) -> int:
        return steps_per_epoch(self.items, self.settings.batch_size, self.settings.accumulation, self.world_size)

    def epoch_of(self, step: int) -> int:
        return -(-step // self.per_epoch)

    def total_steps(self) -> int:
        return self.settings.epochs * self.per_epoch if self.settings.epochs else self.settings.steps

    def steps(self, start: int = 0) -> Iterator[tuple[int, list[list[Sample]]]]:
        """Those after the first `start`, each with its epoch."""
        epochs, into = divmod(start, self.per_epoch)
        skips = enumerate(itertools.chain([into], itertools.repeat(0)), epochs + 1)
        endless = ((epoch, step) for epoch, skipped in skips for step in self.epoch(epoch, skipped))
        return itertools.islice(endless, self.total_steps() - start)
