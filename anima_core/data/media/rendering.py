"""Rendering an item's files into the cropped pixels and the loss mask that are trained."""

from __future__ import annotations

import io
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

from PIL import Image

from ...base.callbacks import QUIET, Observer
from ...base.errors import AnimaError, require
from ...base.threads import in_threads
from ..sources.dataset import Item
from ..sources.trash import even_if_removed
from .animations import frame_at
from .digests import digest_of, digest_of_bytes
from .image_files import open_image
from .images import Layers, decode_layers
from .video_files import read_frames
from .views import View, show


def _opened(item: Item, path: Path, digest: str) -> Image.Image:
    try:
        data = even_if_removed(item.source.folder, path).read_bytes()
    except OSError as error:
        raise AnimaError(f"Cannot read {path}: {error.strerror}.") from error
    require(digest_of_bytes(data) == digest, f"{path} changed after it was checked. Run again.")
    return open_image(io.BytesIO(data))


def _layers(item: Item, path: Path, digest: str, is_mask: bool = False) -> Layers:
    return decode_layers(_opened(item, path, digest), is_mask)


def layers_of(item: Item) -> Layers:
    return decode_layers(frame_at(_opened(item, item.path, item.digest), item.still_frame))


def mask_of(item: Item) -> Image.Image | None:
    """The whole loss mask. White is trained."""
    if item.mask is None:
        return None
    if item.masked_by_alpha and item.still_frame:
        return layers_of(item).alpha
    layers = _layers(item, item.mask.path, item.mask.digest, is_mask=True)
    return layers.alpha if item.masked_by_alpha and layers.alpha else layers.as_mask()


def render_frames(
    item: Item, views: list[View], wanted: Collection[int], observer: Observer = QUIET, checked: bool = True
) -> Iterator[tuple[int, list[Image.Image]]]:
    """Yield the wanted frames of an item's video in order, each in every view."""
    assert item.clip
    path = even_if_removed(item.source.folder, item.path)
    if checked:
        require(digest_of(path, observer) == item.digest, f"{item.path} changed after it was checked. Run again.")

    def shown(image: Image.Image) -> list[Image.Image]:
        return [show(image, item.bucket, view, item.source.pictures.interpolation) for view in views]

    frames = in_threads(shown, read_frames(path, item.clip.timing, wanted, observer))
    yield from zip(sorted(wanted), frames, strict=True)


def render_control(item: Item, view: View) -> Image.Image:
    assert item.control
    return show(
        _layers(item, item.control.path, item.control.digest).on_white(),
        item.bucket,
        view,
        item.source.pictures.interpolation,
    )


def render_images(item: Item, views: list[View]) -> list[Image.Image]:
    """Render an image, or a clip's first frame, in each view."""
    if item.clip:
        return next(render_frames(item, views, [item.clip.start]))[1]
    layers = layers_of(item)
    image = layers.colour if item.masked_by_alpha else layers.on_white()
    return [show(image, item.bucket, view, item.source.pictures.interpolation) for view in views]


def render_small(item: Item, side: int) -> Image.Image:
    """Render all of an image, or of a clip's first frame, at most `side` pixels long. A JPEG is decoded small."""
    if item.clip:
        scale = min(side / max(item.size), 1)
        size = max(round(item.size[0] * scale), 1), max(round(item.size[1] * scale), 1)
        return next(render_frames(replace(item, bucket=size), [View()], [item.clip.start], checked=False))[1][0]
    opened = _opened(item, item.path, item.digest)
    opened.draft(None, (side, side))
    image = decode_layers(frame_at(opened, item.still_frame)).on_white()
    image.thumbnail((side, side), Image.Resampling.BICUBIC)
    return image


def render_masks(item: Item, views: list[View]) -> list[Image.Image]:
    """Render the loss mask in each view. Bilinear is used, as Lanczos would ring at the edges."""
    if (mask := mask_of(item)) is None:
        return [Image.new("L", item.bucket, 255) for _ in views]
    return [show(mask, item.bucket, view, "bilinear") for view in views]
