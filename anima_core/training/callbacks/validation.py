"""The loss on held-out images. Noise and sigmas are fixed and the loss is plain L2, so that runs can be compared."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...base.callbacks import Observer, stop_if_asked
from ...base.hashing import key_of, seed_of
from ...data.batches import Batch
from ...data.cache.building import CachedDataset
from ...data.cache.entries import LATENTS, MASK, read_entry
from ...data.cache.plan import CachedItem
from ...families.contract import Family
from ...sampling.flow import NoiseSettings
from ..distributed.context import DistributedContext
from ..distributed.engines import Engine
from ..objectives.flow import item_losses
from ..settings import TrainSettings

SIGMAS = (0.2, 0.4, 0.6, 0.8)


def _noise(cached: CachedItem, sigma: float, shape: torch.Size) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed_of("validation", cached.item.digest, sigma)))


class Validator:
    def __init__(self, data: CachedDataset, settings: TrainSettings, team: DistributedContext) -> None:
        self.data, self.team = data, team
        held = sorted((c for c in data.items if c.item.held_out), key=lambda cached: cached.item.digest)
        if settings.validation.most_batches:
            held = held[: settings.validation.most_batches * settings.batch_size * team.world_size]
        alike: dict[tuple[object, int], list[CachedItem]] = defaultdict(list)
        for cached in held:
            size = (cached.item.source.batch_size or settings.batch_size) * team.world_size
            alike[cached.item.shape, size].append(cached)
        self.batches = [items[i : i + size] for (_, size), items in alike.items() for i in range(0, len(items), size)]
        self.key = key_of([[path.stem for path in (c.latents, c.text, *c.masks[:1], *c.controls[:1])] for c in held])

    def _load(self, items: list[CachedItem]) -> Batch:
        latents = torch.stack([read_entry(cached.latents)[LATENTS] for cached in items])
        everywhere = torch.ones(1, 1, *latents.shape[-2:])
        masks = torch.stack([read_entry(c.masks[0])[MASK] if c.masks else everywhere for c in items])
        texts, controls = [self.data.read_text(c.text) for c in items], [c.controls[0] for c in items if c.controls]
        return Batch(latents, texts, latents, torch.zeros(len(items)), masks, controls=list(map(read_entry, controls)))

    def loss(
        self,
        family: Family[Any],
        model: nn.Module,
        engine: Engine,
        device: torch.device,
        dtype: torch.dtype,
        observer: Observer,
    ) -> float:
        losses: Callable[[Batch], Tensor] = partial(
            item_losses, family, model, settings=NoiseSettings(), device=device, dtype=dtype
        )
        total = 0.0
        for done, items in enumerate(self.batches, 1):
            own = items[self.team.rank :: self.team.world_size]
            batch = self._load(own or items[:1])
            for sigma in SIGMAS:
                stop_if_asked(observer)
                noise = torch.stack([_noise(cached, sigma, batch.latents.shape[1:]) for cached in own or items[:1]])
                noised = replace(batch, noise=noise, sigma=batch.sigma + sigma)
                total += float(engine.look(partial(losses, noised))[: len(own)].sum())
            observer.progress("Validating", done, len(self.batches))
        return self.team.sum(total) / (len(SIGMAS) * sum(map(len, self.batches)))
