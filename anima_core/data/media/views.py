"""The ways in which one image is shown: its crops and mirror images. Each is cached on its own."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageOps

from ...base.errors import require, require_choice
from .buckets import Size

MAX_CROPS = 100
FILTERS = {
    "lanczos": Image.Resampling.LANCZOS,
    "bicubic": Image.Resampling.BICUBIC,
    "bilinear": Image.Resampling.BILINEAR,
    "area": Image.Resampling.BOX,
    "nearest": Image.Resampling.NEAREST,
}
_GOLDEN = (5**0.5 - 1) / 2


class View(NamedTuple):
    position: float = 0.5
    """Where the crop lies along the side that has room, from 0 to 1."""
    flipped: bool = False


@dataclass(frozen=True)
class PictureSettings:
    flip: bool = False
    random_crop: bool = False
    crop_variants: int = 4
    interpolation: str = "lanczos"
    alpha_mask: bool = False
    """Alpha weighs the loss, and the colours under it stay as they are."""
    mask_folder: Path | None = None
    masks_beside: bool = False
    """Use OneTrainer's `<name>-masklabel.png`."""

    def __post_init__(self) -> None:
        require_choice("resize_interpolation", self.interpolation, FILTERS)
        require(
            1 <= self.crop_variants <= MAX_CROPS,
            f"crop_variants must be from 1 to {MAX_CROPS}, not {self.crop_variants}.",
        )

    def views(self, digest: str, size: Size, bucket: Size) -> list[View]:
        """Crops start at a place that follows from the image, and spread evenly however many there are."""
        positions = [0.5]
        if self.random_crop:
            scale = scale_of(size, bucket)
            if room := round(max(size[0] * scale - bucket[0], size[1] * scale - bucket[1])):
                start = int(digest[:8], 16) / 16**8
                offsets = (int((start + index * _GOLDEN) % 1 * (room + 1)) for index in range(self.crop_variants))
                positions = list(dict.fromkeys(round(offset / room, 6) for offset in offsets))
        return [View(position, flipped) for position in positions for flipped in (False, True)[: 1 + self.flip]]


def scale_of(size: Size, bucket: Size) -> float:
    return max(bucket[0] / size[0], bucket[1] / size[1])


def crop_loss(size: Size, bucket: Size) -> float:
    """The share of the image that is cut away."""
    return max(0, 1 - bucket[0] * bucket[1] / (size[0] * size[1] * scale_of(size, bucket) ** 2))


def show(image: Image.Image, bucket: Size, view: View, interpolation: str = "lanczos") -> Image.Image:
    """Scale to cover the bucket, and crop."""
    shown = ImageOps.fit(image, bucket, FILTERS[interpolation], centering=(view.position, view.position))
    return ImageOps.mirror(shown) if view.flipped else shown
