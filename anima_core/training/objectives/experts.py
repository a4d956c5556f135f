"""Training one LoRA for both experts of a model, each at its own noise levels."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch

from ...base.hashing import seed_of
from ...base.settings import Settings, Widget, setting
from ...base.values import number
from ...data.batches import Batch
from ...data.cache.building import CachedDataset
from ...sampling.flow import TIMESTEPS
from .flow import FlowLoss


def _as_sigma(value: Any) -> float | None:
    return (given / TIMESTEPS if (given := number(value)) > 1 else given) or None


@dataclass(frozen=True)
class ExpertSettings(Settings):
    """For a run with both experts of a model, such as A14B."""

    boundary: float | None = setting(
        None, key="timestep_boundary", gt=0, lt=1, parse=_as_sigma, widget=Widget("timestep_boundary", step=0.001)
    )
    """The noise level from which the high-noise expert runs, from 0 to 1 or in timesteps. 0 is 0.875 for text-to-video
    and 0.9 for image-to-video."""


@dataclass(frozen=True)
class OneExpertLoss(FlowLoss):
    """A batch goes to the expert of its first sample. Samples on the other side get a new sigma."""

    boundary: float = 0.5

    def batches_from(self, data: CachedDataset, batch: Batch) -> list[Batch]:
        is_high = batch.sigma >= self.boundary
        if (is_astray := is_high != is_high[0]).any():
            side: dict[str, Any] = {"min_timestep" if is_high[0] else "max_timestep": self.boundary * TIMESTEPS}
            generator = torch.Generator().manual_seed(seed_of("expert", *batch.seeds))
            tokens = batch.noise[0, 0, 0].numel() // 4
            redrawn = replace(self.settings, **side).draw_sigmas(len(is_high), tokens, generator)
            batch = replace(batch, sigma=torch.where(is_astray, redrawn, batch.sigma))
        return [batch]
