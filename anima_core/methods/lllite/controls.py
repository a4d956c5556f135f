"""Making an LLLite's control from an image."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ...base.encoders import PIXELS, REPAINT, Control
from ...base.hashing import key_of
from .edges import canny
from .settings import EDGES, FOLDER, LLLiteSettings


@dataclass(frozen=True)
class LLLiteControls:
    """Keeps a control image's pixels. The mask is the middle of the image, for previews and validation."""

    settings: LLLiteSettings

    @property
    def from_first_frame(self) -> bool:
        return self.settings.source != FOLDER

    @property
    def identity(self) -> str:
        settings = self.settings
        return key_of("lllite", settings.inpaints, settings.source == EDGES and [settings.edge_low, settings.edge_high])

    def encode(self, pixels: Tensor, frames: int) -> Control:
        image = (pixels + 1) / 2
        height, width = pixels.shape[1:]
        if self.settings.source == EDGES:
            image = canny(image, self.settings.edge_low, self.settings.edge_high).expand_as(image).float()
        middle = torch.zeros(1, height, width, dtype=torch.bool)
        middle[:, height // 4 : height * 3 // 4, width // 4 : width * 3 // 4] = True
        return {PIXELS: (image * 255).round().byte()} | ({REPAINT: middle} if self.settings.inpaints else {})
