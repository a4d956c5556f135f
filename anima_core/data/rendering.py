"""From an item's files to the pixels and the loss mask that are trained."""

from __future__ import annotations

import hashlib
import io
from pathlib import Path

from PIL import Image

from ..errors import AnimaError, require
from .dataset import Item
from .image_files import open_image
from .images import Layers, decode_layers
from .views import View, show


def _layers(path: Path, digest: str) -> Layers:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise AnimaError(f"Cannot read {path}: {error.strerror}.") from error
    require(hashlib.sha256(data).hexdigest() == digest, f"{path} changed after it was checked. Run again.")
    return decode_layers(open_image(io.BytesIO(data)))


def render_pictures(item: Item, views: list[View]) -> list[Image.Image]:
    layers = _layers(item.path, item.digest)
    image = layers.colour if item.masked_by_alpha else layers.on_white()
    return [show(image, item.bucket, view, item.source.pictures.interpolation) for view in views]


def render_masks(item: Item, views: list[View]) -> list[Image.Image]:
    """White is trained. Lanczos would ring at a mask's edges."""
    if item.mask is None:
        return [Image.new("L", item.bucket, 255) for _ in views]
    layers = _layers(*item.mask)
    mask = layers.alpha if item.masked_by_alpha and layers.alpha else layers.as_mask()
    return [show(mask, item.bucket, view, "bilinear") for view in views]
