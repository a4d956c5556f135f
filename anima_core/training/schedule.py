"""Which samples each step trains on."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ..base.threads import in_threads
from ..data.batches import Batch, Sample, epoch_batches, load_batch
from ..data.cache.building import CachedDataset
from ..data.sources.dataset import Item, steps_per_epoch
from .objectives.selection import objective_for
from .settings import TrainSettings


def _image_of(item: Item) -> object:
    return item.path, item.clip, item.source.wording, item.source.is_reg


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

    @cached_property
    def copies(self) -> dict[object, list[int]]:
        """The places of each image's trained items, by its file and its wording."""
        copies = defaultdict[object, list[int]](list)
        for place, item in enumerate(self.items):
            if not item.held_out:
                copies[_image_of(item)].append(place)
        return copies

    def _smaller(self, samples: Sequence[Sample], scale: float) -> list[Sample] | None:
        """The same samples, from the smallest copies with that share of their side. A batch needs one shape."""
        if scale == 1:
            return None

        def side(place: int) -> float:
            return math.sqrt(math.prod(self.items[place].source.buckets.resolution))

        smaller = []
        for sample in samples:
            copies = self.copies[_image_of(self.items[sample.item])]
            allowed = (place for place in copies if side(place) >= scale * side(sample.item))
            least = min(allowed, key=side)
            smaller.append(sample._replace(item=least) if side(least) < side(sample.item) else sample)
        is_one_shape = len({self.items[sample.item].shape for sample in smaller}) == 1
        return smaller if is_one_shape and smaller != samples else None

    def load(
        self, data: CachedDataset, size_multiple: int, rank: int, start: int
    ) -> Generator[list[Batch], None, None]:
        """Each step's batches for one process, read ahead in threads. Those of auxiliary objectives come last."""

        def own_part(samples: list[Sample], epoch: int) -> Batch:
            own = samples[rank :: self.world_size]
            batch = load_batch(data, own or samples[:1], noise, size_multiple, epoch)
            if smaller := self._smaller(own, max(map(noise.least_scale, batch.sigma.tolist()))):
                batch = load_batch(data, smaller, noise, size_multiple, epoch)
            return batch if own else replace(batch, is_filler=True)

        def loaded(numbered: tuple[int, tuple[int, list[list[Sample]]]]) -> list[Batch]:
            step, (epoch, samples) = numbered
            batches = [made for one in samples for made in objective.batches_from(data, own_part(one, epoch))]
            usual = self.settings.batch_size * len(samples)
            return [*batches, *filter(None, (term.batch_for(data, step, batches[0], usual) for term in auxiliary))]

        noise = self.settings.noise
        objective = objective_for(self.settings)
        auxiliary = objective.auxiliary
        yield from in_threads(loaded, enumerate(self.steps(start), start), ahead=2)
