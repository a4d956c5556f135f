"""Training a model that makes videos from text to also go on from a given first frame."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from ...base.settings import Settings, Widget, setting
from ...data.batches import Batch
from ...data.cache.building import CachedDataset
from .flow import FlowLoss


@dataclass(frozen=True)
class StartFrame(Settings):
    """For a model such as TI2V-5B, which makes videos with or without a start image."""

    is_given: bool = setting(False, key="image_to_video", widget=Widget("image_to_video"))
    """For TI2V-5B: train each clip from its clean first frame, and draw the previews from a start image."""


@dataclass(frozen=True)
class StartFrameLoss(FlowLoss):
    """The flow loss of a clip's later frames. A still image is trained whole."""

    def batches_from(self, data: CachedDataset, batch: Batch) -> list[Batch]:
        if (frames := batch.latents.shape[2]) == 1:
            return [batch]
        weights = (torch.arange(frames) > 0).view(1, 1, -1, 1, 1) * (frames / (frames - 1))
        return [replace(batch, loss_weights=weights if batch.loss_weights is None else weights * batch.loss_weights)]
