"""From the cache to batches. The order and every random draw follow from the seed and the position alone."""

from __future__ import annotations

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..base.encoders import Control, EncodedText
from ..base.hashing import seed_of
from ..sampling.flow import NoiseSettings
from .cache.building import CachedDataset
from .cache.entries import LATENTS, MASK, read_entry
from .sources.dataset import Item

IMAGE_ID_LENGTH = 12


class Sample(NamedTuple):
    """One use of an item in an epoch, with the seed of its noise, timestep and augmentation."""

    item: int
    seed: int


@dataclass(frozen=True)
class Batch:
    latents: Tensor
    texts: Sequence[EncodedText]
    noise: Tensor
    sigma: Tensor
    loss_weights: Tensor | None = None
    """`[B, 1, 1, h, w]`, from loss masks and the prior-loss weight."""
    input_noise: Tensor | None = None
    """The noise that is added to the input in place of `noise`, which stays in the target."""
    seeds: tuple[int, ...] = ()
    """Each item's seed for adapter dropout."""
    is_filler: bool = False
    """A batch with no weight in the loss, for a process that got no item but must still take part in the step."""
    controls: Sequence[Control] = ()
    """One for each item, or none."""
    term: str = ""
    """The name of the auxiliary objective that made this batch for itself. Empty for a batch of the dataset."""
    images: tuple[str, ...] = ()
    """The start of each item's hash, by which the log names it."""
    strength: float = 1.0
    """The adapter's strength for this batch."""


class EpochBatches(Sequence[list[Sample]]):
    """An epoch's batches, held in arrays: repeats can make millions of them."""

    def __init__(self, items: Sequence[Item], sizes: Sequence[int], rng: random.Random) -> None:
        """`sizes` has each item's batch size. Batches are ordered by the seed of their first sample."""
        numbers: dict[tuple[object, int], int] = {}
        groups = [numbers.setdefault((item.shape, size), len(numbers)) for item, size in zip(items, sizes, strict=True)]
        shown = np.repeat(np.arange(len(items), dtype=np.int32), [item.repeats for item in items])
        seeds = np.fromiter(map(rng.getrandbits, itertools.repeat(63)), np.int64, len(shown))
        group_of = np.array(groups, np.int32)[shown]
        order = np.lexsort((seeds, group_of))
        self._items = shown[order]
        self._seeds = seeds[order]
        edges = np.searchsorted(group_of[order], np.arange(len(numbers) + 1))
        by_group = (np.arange(edges[n], edges[n + 1], size) for (_, size), n in numbers.items())
        starts = np.concatenate([edges[:0], *by_group])
        self._edges, self._order = np.append(starts, len(shown)), np.argsort(self._seeds[starts], kind="stable")

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        part = slice(*self._edges[self._order[index] :][:2])
        return list(map(Sample, self._items[part].tolist(), self._seeds[part].tolist()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)


def epoch_batches(
    items: Sequence[Item], batch_size: int, seed: int, epoch: int, processes: int = 1
) -> Sequence[list[Sample]]:
    """Shuffle the items, with their repeats, into batches of one bucket. Incomplete batches are kept.

    `batch_size` is for each process, and a batch holds the items of all.
    """
    sizes = [(item.source.batch_size or batch_size) * processes for item in items]
    return EpochBatches(items, sizes, random.Random(seed_of(seed, "epoch", epoch)))


def load_batch(
    data: CachedDataset, samples: Sequence[Sample], settings: NoiseSettings, token_side: int, epoch: int = 1
) -> Batch:
    latents = []
    texts = []
    noise = []
    shown = []
    sigma = []
    weights = []
    controls = []
    for sample in samples:
        cached = data.items[sample.item]
        generator = torch.Generator().manual_seed(sample.seed)
        source = cached.item.source
        width, height = cached.item.bucket
        variants = random.Random(sample.seed)  # a stream of its own, so that variants do not change the noise
        view = int(variants.random() * len(cached.all_latents))
        text = variants.choice(cached.all_texts)
        dropped = torch.rand((), generator=generator) < source.caption_dropout
        whole_epoch = source.dropout_every_n_epochs and epoch % source.dropout_every_n_epochs == 0
        texts.append(data.read_text(data.empty_text if dropped or whole_epoch else text))
        latents.append(read_entry(cached.all_latents[view])[LATENTS])
        if cached.controls:
            controls.append(read_entry(cached.controls[view]))
        sigma.append(settings.draw_sigmas(1, width * height // token_side**2, generator))
        noise.append(torch.randn(latents[-1].shape, generator=generator))
        if settings.ip_noise_gamma:
            shown.append(settings.perturbed(noise[-1], generator))
        mask = read_entry(cached.masks[view])[MASK] if cached.masks else torch.ones(1, 1, *latents[-1].shape[-2:])
        weights.append(mask * source.loss_weight)
    loss_weights = torch.stack(weights)
    return Batch(
        torch.stack(latents),
        texts,
        torch.stack(noise),
        torch.cat(sigma),
        None if loss_weights.eq(1).all() else loss_weights,
        torch.stack(shown) if shown else None,
        tuple(sample.seed for sample in samples),
        controls=controls,
        images=tuple(data.items[sample.item].item.digest[:IMAGE_ID_LENGTH] for sample in samples),
    )
