"""Preservation: on prompts without the trigger word, the adapted model should predict what the frozen one does."""

from __future__ import annotations

import math
import random
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from ...base.errors import require
from ...base.hashing import seed_of
from ...base.settings import Settings, Widget, setting
from ...base.values import lines
from ...data.batches import Batch
from ...data.cache.building import CachedDataset
from ...families import likely_family
from ...pipeline.denoiser import Denoiser
from ...pipeline.prompts import LONGEST_SIDE
from ...runtime.transfer import send
from ...sampling import flow
from .base import AuxiliaryObjective, require_few

LOWEST_SIGMA = 0.5


def _shrunk(latents: Tensor, data: CachedDataset, size: int) -> Tensor:
    """Pick rows and columns, down to the area of a square of this size. Averaging would weaken the latents."""
    family = likely_family(None, data.family)
    factor = family.latent_space.space_factor
    multiple = family.size_multiple // factor
    frames, height, width = latents.shape[2:]
    scale = min(size / factor / math.sqrt(height * width), 1)
    sides = (max(round(side * scale / multiple), 1) * multiple for side in (height, width))
    return functional.interpolate(latents, (frames, *sides), mode="nearest-exact")


@dataclass(frozen=True)
class Preservation(Settings, AuxiliaryObjective):
    """Keeps an adapter from changing what other prompts draw. It needs no regularisation images."""

    name: ClassVar[str] = "preservation"

    weight: float = setting(0.0, key="preservation_weight", ge=0, widget=Widget(default=1.0, max=100))
    """How much a change on other prompts counts, beside the training loss. Try 1. 0 is off."""
    prompts: tuple[str, ...] = setting((), key="preservation_prompts", parse=lines)
    """The prompts to preserve, one on each line. A run file lists them, or names the file that has them. With none,
    they are the captions without the trigger word, and a built-in list. Without a trigger word, only these count."""
    ratio: float = setting(0.15, key="preservation_ratio", gt=0, le=1)
    """Preserved samples for each training sample. Each takes about 1.5 times as long as a training sample."""
    size: int | None = setting(None, key="preservation_size", gt=0, le=LONGEST_SIDE, widget=Widget(step=16))
    """Preserve at about this resolution, where the training images are larger. 512 takes a fifth of 1024's time."""

    def __post_init__(self) -> None:
        self._check()
        require_few("preservation_prompts", self.prompts)

    @property
    def is_in_use(self) -> bool:
        return self.weight > 0

    def idle_settings(self) -> list[str]:
        unread = () if self.is_in_use else ("prompts", "ratio", "size")
        return [name for name in unread if getattr(self, name) != getattr(Preservation, name)]

    def batch_for(self, data: CachedDataset, step: int, like: Batch, samples_per_step: int) -> Batch | None:
        require(
            data.preserved is not None, "The prompts to preserve are not cached. Call cache_for_run on the dataset."
        )
        usual = self.ratio * samples_per_step
        count = min(math.floor((step + 1) * usual) - math.floor(step * usual), len(like.latents))
        if not (count and data.preserved):
            return None
        seed = seed_of(self.name, *like.seeds)
        generator = torch.Generator().manual_seed(seed)
        rng = random.Random(seed)
        latents = like.latents[:count]
        if self.size and not like.controls:
            latents = _shrunk(latents, data, self.size)
        return Batch(
            latents,
            [data.read_text(rng.choice(data.preserved)) for _ in range(count)],
            torch.randn(latents.shape, generator=generator),
            LOWEST_SIGMA + (1 - LOWEST_SIGMA) * torch.rand(count, generator=generator),
            torch.full((count,), self.weight / (count if usual >= 1 else usual)),
            seeds=tuple(rng.getrandbits(63) for _ in range(count)),
            controls=like.controls[:count],
            term=self.name,
        )

    def losses(self, denoiser: Denoiser, batch: Batch) -> Tensor:
        assert batch.loss_weights is not None
        parts = batch.latents, batch.noise, batch.sigma, batch.loss_weights
        latents, noise, sigma, weights = (send(part, denoiser.device, torch.float32) for part in parts)
        noisy = flow.noised(latents, noise, sigma)
        with torch.no_grad():
            frozen = denoiser.velocity(noisy, sigma, denoiser.condition(batch.texts, batch.controls, 0), 0)
        adapted = denoiser.velocity(noisy, sigma, denoiser.condition(batch.texts, batch.controls))
        return (adapted - frozen).square().flatten(1).mean(1) * weights
