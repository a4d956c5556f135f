"""Image augmentation. Each crop and flip of an image is a view, and each view is cached separately."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageOps

from ...base.settings import Settings, Widget, setting
from .buckets import Size
from .looks import Look

MAX_CROPS = 100
HEAVY_CROP = 0.2
_FILLS_THE_WIDTH = 0.7
_HEADROOM = 0.05
_LEAST_MOVE = 0.2
FILTERS = {
    "lanczos": Image.Resampling.LANCZOS,
    "bicubic": Image.Resampling.BICUBIC,
    "bilinear": Image.Resampling.BILINEAR,
    "area": Image.Resampling.BOX,
    "nearest": Image.Resampling.NEAREST,
}
_FILTER_ALIASES = {"cubic": "bicubic", "linear": "bilinear", "box": "area", "lanczos4": "lanczos"}
_GOLDEN = (5**0.5 - 1) / 2


class View(NamedTuple):
    position: float = 0.5
    """Where the crop lies along the side that is too long, from 0 to 1."""
    flipped: bool = False


@dataclass(frozen=True)
class PictureSettings(Settings):
    """How images are resized, cropped, flipped and masked."""

    flip: bool = setting(False, key="flip_aug")
    """Also train each image flipped horizontally."""
    random_crop: bool = False
    """Crop at several positions, and not in the centre."""
    crop_variants: int = setting(4, ge=1, le=MAX_CROPS)
    """How many random crops of each image are cached."""
    interpolation: str = setting("lanczos", key="resize_interpolation", choices=FILTERS, aliases=_FILTER_ALIASES)
    """The filter for resizing images."""
    alpha_mask: bool = setting(False, widget=Widget("masks", custom=True))
    """Weight the loss by the image's alpha channel. The colours of transparent pixels stay as they are."""
    mask_folder: Path | None = setting(None, key="conditioning_data_dir")
    """A folder of loss masks that are named like their images. Only their white areas are trained."""
    masks_beside: bool = setting(False, key="masked_loss", widget=Widget("masks", custom=True))
    """Use OneTrainer's `name-masklabel.png` beside each image as its loss mask."""
    crop_to_subject: bool = True
    """Where a bucket cuts off over a fifth of an image, move the crop from the centre to where its detail is."""
    skip_unusable: bool = False
    """Leave out images that are blank, or far more blurred or smaller than the others."""
    duplicates_as_one: bool = False
    """Leave out smaller copies, and train each group of near-duplicates as often as a single image."""

    def views(self, digest: str, size: Size, bucket: Size, look: Look | None = None) -> list[View]:
        """List an image's views. Its hash places the first crop, and any number of further ones spread evenly."""
        positions = [_around_subject(size, bucket, look) if look and self.crop_to_subject else 0.5]
        if self.random_crop:
            scale = scale_of(size, bucket)
            if excess := round(max(size[0] * scale - bucket[0], size[1] * scale - bucket[1])):
                start = int(digest[:8], 16) / 16**8
                offsets = (int((start + index * _GOLDEN) % 1 * (excess + 1)) for index in range(self.crop_variants))
                positions = list(dict.fromkeys(round(offset / excess, 6) for offset in offsets))
        return [View(position, flipped) for position in positions for flipped in (False, True)[: 1 + self.flip]]


def scale_of(size: Size, bucket: Size) -> float:
    return max(bucket[0] / size[0], bucket[1] / size[1])


def crop_loss(size: Size, bucket: Size) -> float:
    """Return the fraction of the image that is cropped away."""
    return max(0, 1 - bucket[0] * bucket[1] / (size[0] * size[1] * scale_of(size, bucket) ** 2))


def _around_subject(size: Size, bucket: Size, look: Look) -> float:
    """Choose a crop's position. Of a figure that is too tall for it, the head is kept."""
    lost = crop_loss(size, bucket)
    if lost <= HEAVY_CROP:
        return 0.5
    is_tall = size[1] / bucket[1] > size[0] / bucket[0]
    start, end = (look.top, look.bottom) if is_tall else (look.left, look.right)
    spare = 1 - lost - (end - start)
    is_figure = is_tall and spare < 0 and look.right - look.left < _FILLS_THE_WIDTH
    wanted = start - _HEADROOM if is_figure else start - spare / 2
    position = min(max(wanted / lost, 0), 1)
    is_cut = start < lost / 2 or end > 1 - lost / 2
    return round(position, 2) if is_cut and abs(position - 0.5) > _LEAST_MOVE else 0.5


def show(image: Image.Image, bucket: Size, view: View, interpolation: str = "lanczos") -> Image.Image:
    """Scale to cover the bucket, and crop."""
    shown = ImageOps.fit(image, bucket, FILTERS[interpolation], centering=(view.position, view.position))
    return ImageOps.mirror(shown) if view.flipped else shown
