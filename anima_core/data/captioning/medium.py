"""Telling photographs from drawings."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from PIL import Image

from .tagger import Tagger

SIDE = 384
_PHOTO_TAGS = ("realistic", "photorealistic", "photo (medium)")
_SEEN = 0.35
_LEAST_SHADING = 0.45


def _is_shaded_throughout(image: Image.Image) -> bool:
    """Most of a photograph changes a little from pixel to pixel. A drawing has flat fills and hard edges."""
    steps = np.abs(np.diff(np.asarray(image.convert("RGB"), np.int16), axis=1)).max(axis=2)
    return bool(((steps >= 1) & (steps <= 12)).mean() >= _LEAST_SHADING)


def are_photographs(images: Sequence[Image.Image], tagger: Tagger | None) -> bool:
    """Whether most are. Without a tagger, a richly shaded painting counts as one."""
    if tagger:
        found = [max(tagger.sees(image, _PHOTO_TAGS)) >= _SEEN for image in images]
    else:
        found = list(map(_is_shaded_throughout, images))
    return sum(found) > len(found) / 2
