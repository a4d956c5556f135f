"""Which samples each step trains on."""

from __future__ import annotations

import itertools
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ..base.threads import in_threads
from ..data.batches import Batch, Sample, epoch_batches, load_batch
from ..data.cache.building import CachedDataset
from ..data.sources.dataset import Item, steps_per_epoch
from .objectives.selection import objective_for
from .settings import TrainSettings


@dataclass(frozen=True)
class Schedule:
    """The order of samples over a run's steps. A step never spans two epochs."""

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
        """The epoch and the samples of each step after the first `start`."""
        epochs, into = divmod(start, self.per_epoch)
        skips = enumerate(itertools.chain([into], itertools.repeat(0)), epochs + 1)
        endless = ((epoch, step) for epoch, skipped in skips for step in self.epoch(epoch, skipped))
        return itertools.islice(endless, self.total_steps() - start)

    def load(
        self, data: CachedDataset, size_multiple: int, rank: int, start: int
    ) -> Generator[list[Batch], None, None]:
        """Each step's batches for one process, read ahead in threads. Those of auxiliary objectives come last."""

        def own_part(samples: list[Sample], epoch: int) -> Batch:
            own = samples[rank :: self.world_size]
            batch = load_batch(data, own or samples[:1], self.settings.noise, size_multiple, epoch)
            return batch if own else replace(batch, is_filler=True)

        def loaded(numbered: tuple[int, tuple[int, list[list[Sample]]]]) -> list[Batch]:
            step, (epoch, samples) = numbered
            batches = [made for one in samples for made in objective.batches_from(data, own_part(one, epoch))]
            usual = self.settings.batch_size * len(samples)
            return [*batches, *filter(None, (term.batch_for(data, step, batches[0], usual) for term in auxiliary))]

        objective = objective_for(self.settings)
        auxiliary = objective.auxiliary
        yield from in_threads(loaded, enumerate(self.steps(start), start), ahead=2)
