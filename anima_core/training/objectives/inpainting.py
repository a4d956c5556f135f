"""The flow loss with a new inpainting mask for each sample."""

from __future__ import annotations

import random
from dataclasses import dataclass, replace

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from ...base.encoders import REPAINT
from ...data.batches import Batch
from ...data.cache.building import CachedDataset
from .flow import FlowLoss


def random_mask(height: int, width: int, seed: int) -> Tensor:
    """Draw one to three boxes, ellipses or brush strokes. A fifth are inverted, which teaches outpainting."""
    rng = random.Random(f"mask {seed}")
    image = Image.new("1", (width, height))
    draw = ImageDraw.Draw(image)
    for _ in range(rng.randint(1, 3)):
        points = [(rng.uniform(0, width), rng.uniform(0, height)) for _ in range(4)]
        x, y = points[0]
        across = width * rng.uniform(0.1, 0.35)
        down = height * rng.uniform(0.1, 0.35)
        if shape := rng.choice((draw.rectangle, draw.ellipse, None)):
            shape((x - across, y - down, x + across, y + down), fill=1)
        else:
            draw.line(points, fill=1, width=round(min(across, down) / 2), joint="curve")
    return torch.from_numpy(np.array(image) != (rng.random() < 0.2))[None]


@dataclass(frozen=True)
class InpaintingLoss(FlowLoss):
    def batches_from(self, data: CachedDataset, batch: Batch) -> list[Batch]:
        height, width = batch.controls[0][REPAINT].shape[1:]
        pairs = zip(batch.controls, batch.seeds, strict=True)
        return [replace(batch, controls=[one | {REPAINT: random_mask(height, width, seed)} for one, seed in pairs])]
