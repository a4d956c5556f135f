"""What the pixels alone say of an image: whether it is blank, how sharp it is, and where its detail lies."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageFilter

SIDE = 512
_BLUR = 1.5
_STRONGEST = 0.005
"""The share of the pixels that count as edges."""
_NOISE = 10
_LEAST_COVER = 0.001
_OUTSIDE = 0.04
"""The share of the detail that may lie beyond each side of the box."""


class Look(NamedTuple):
    sharpness: float = 0.0
    """How much steeper its edges are than after a slight blur: 0.1 for a blurred image, and over 1 for a crisp one."""
    left: float = 0.0
    top: float = 0.0
    right: float = 1.0
    bottom: float = 1.0
    """The box around its detail, in shares of the image."""

    @property
    def is_blank(self) -> bool:
        return not self.sharpness


def scaled_down(image: Image.Image, side: int) -> Image.Image:
    scale = min(side / max(image.size), 1)
    size = max(round(image.width * scale), 1), max(round(image.height * scale), 1)
    return image.resize(size, Image.Resampling.BICUBIC, reducing_gap=2)


def is_blank(image: Image.Image) -> bool:
    """Whether an RGB image is of one colour, but for noise and a few specks."""
    pixels = np.asarray(image.reduce(max(max(image.size) // 64, 1)), np.int16).reshape(-1, 3)
    return bool((np.abs(pixels - np.median(pixels, axis=0)) > _NOISE).any(axis=1).mean() < _LEAST_COVER)


def _steps(grey: Image.Image) -> list[Any]:
    """The differences between neighbouring pixels, downwards and to the right."""
    values = np.asarray(grey, np.int16)
    return [np.abs(np.diff(values, axis=axis)).astype(np.float32) for axis in (0, 1)]


def _steepest(steps: Any) -> float:
    count = max(round(steps.size * _STRONGEST), 1)
    return float(np.sort(steps, axis=None)[-count:].mean())


def _span(detail: Any) -> tuple[float, float]:
    start, end = np.searchsorted(detail.cumsum(), detail.sum() * np.array([_OUTSIDE, 1 - _OUTSIDE]))
    return round(float(start) / len(detail), 3), round(float(end + 1) / len(detail), 3)


def look_of(image: Image.Image) -> Look:
    """The softer direction counts, so that motion blur shows, and black bars do not hide a blur."""
    image = scaled_down(image, SIDE)
    if min(image.size) < 2 or is_blank(image):
        return Look()
    grey = image.convert("L")
    steps = _steps(grey)
    own = list(map(_steepest, steps))
    blurred = map(_steepest, _steps(grey.filter(ImageFilter.GaussianBlur(_BLUR))))
    ratios = [one / max(other, 1) for one, other in zip(own, blurred, strict=True) if one >= max(own) / 8]
    detail = steps[0][:, 1:] ** 2 + steps[1][1:] ** 2 + 1e-6
    left, right = _span(detail.sum(axis=0))
    top, bottom = _span(detail.sum(axis=1))
    return Look(max(round(min(ratios) - 1, 3), 0.001), left, top, right, bottom)


def detail_of(image: Image.Image) -> float:
    """For comparing the frames of one shot. Blurring, fading and blending all lower it."""
    return sum(float(np.square(steps).mean()) for steps in _steps(image.convert("L")) if steps.size)
