"""Cropping, splitting, rotating and masking an image, as the files that result."""

from __future__ import annotations

import base64
import io
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from PIL import Image, ImageOps

from ...base.errors import AnimaError, require
from ...base.marks import MASK
from ...base.messages import say
from ...base.paths import folded
from ..media.image_files import open_image
from ..media.images import png_bytes
from ..media.looks import scaled_down
from ..media.rendering import layers_of, mask_of
from ..sources.dataset import Item
from ..sources.finding import MASK_ENDING, Found
from ..sources.scan import LONGEST_ASPECT, SHORTEST_SIDE
from .entries import Entry
from .history import Write, content_of
from .places import caption_file
from .tags import without_tags

Box = tuple[float, float, float, float]
"""Left, top, right and bottom, in shares of the upright image."""
MASK_SIDE = 1024


def image_of(entry: Entry) -> Item:
    if not entry.item or entry.item.clip:
        what = say("a video") if entry.item else say("skipped")
        raise AnimaError(say("{name} is {what}, so it cannot be cropped or masked.", name=entry.name, what=what))
    return entry.item


def decode_mask(encoded: str) -> Image.Image:
    """Read a PNG in base64, whose alpha is what to hide."""
    try:
        image = open_image(io.BytesIO(base64.b64decode(encoded, validate=True)))
        return ImageOps.invert(image.convert("RGBA").getchannel("A"))
    except (ValueError, OSError, AnimaError):
        raise AnimaError("The mask is not a PNG in base64.") from None


def _mask_write(image: Path, mask: Image.Image) -> Write:
    """A painted mask is used whether loss masks are on or not."""
    require(mask.getbbox() is not None, say("The mask hides the whole image. Remove the image instead."))
    file = image.with_name(f"{image.stem}{MASK_ENDING}.png")
    return Write(file, content_of(file), png_bytes(scaled_down(mask, MASK_SIDE), MASK))


def masking(entry: Entry, mask: Image.Image) -> Write:
    item = image_of(entry)
    require(
        not entry.found.has_namesake,
        say("Another image has the name of {name}, and would get its mask.", name=entry.name),
    )
    write = _mask_write(item.path, mask.resize(item.size))
    needs_none = mask.getextrema() == (255, 255) and not (item.source.pictures.mask_folder or item.masked_by_alpha)
    return write._replace(after=None) if needs_none else write


def _cut(image: Image.Image, box: Box, turns: int) -> Image.Image:
    left, top, right, bottom = (round(share * side) for share, side in zip(box, image.size * 2, strict=True))
    return image.crop((left, top, right, bottom)).rotate(-90 * turns, expand=True)


def _names_after(image: Path) -> Iterator[Path]:
    """Yield `a_1.png`, `a_2.png` and so on, where no file is named after that, not even a caption."""
    names = [folded(name) for name in os.listdir(image.parent) if folded(name).startswith(folded(image.stem))]
    for number in range(1, 10**6):
        stem = f"{image.stem}_{number}"
        if not any(name.startswith(tuple(folded(stem) + mark for mark in ".-_")) for name in names):
            yield image.with_name(f"{stem}.png")


def cropping(
    entry: Entry, boxes: Sequence[Box], turns: int, painted: Image.Image | None, without: Sequence[str]
) -> tuple[dict[Path, bytes], list[Write]]:
    """Make a PNG of each box, turned clockwise by quarters, with its part of the mask and a copy of the caption."""
    item = image_of(entry)
    require(
        not entry.read_only,
        say("{name} cannot be cropped here: it is one of the {read_only}.", name=entry.name, read_only=entry.read_only),
    )
    require(
        not item.control,
        say("{name} cannot be cropped here, since its control image would no longer fit.", name=entry.name),
    )
    image, alpha = layers_of(item)
    if alpha:
        image.putalpha(alpha)
    image.info = {}
    mask = painted or (None if item.masked_by_alpha else mask_of(item))
    caption = without_tags(entry.caption, without, item.source.wording)
    content = entry.content if caption == entry.caption else f"{caption}\n".encode()
    images = {}
    writes = []
    for path, box in zip(_names_after(item.path), boxes or [(0, 0, 1, 1)], strict=False):
        require(0 <= box[0] < box[2] <= 1 and 0 <= box[1] < box[3] <= 1, "A box lies outside the image.")
        piece = _cut(image, box, turns)
        size = "{}x{}".format(*piece.size)
        require(min(piece.size) >= SHORTEST_SIDE, say("A box of {size} pixels is too small to train.", size=size))
        require(
            max(piece.size) <= LONGEST_ASPECT * min(piece.size),
            say("A box of {size} pixels is too thin to train.", size=size),
        )
        images[path] = png_bytes(piece)
        if caption:
            writes.append(Write(caption_file(item.source, Found(path)), None, content))
        if mask and (part := _cut(mask.resize(image.size), box, turns)).getextrema() != (255, 255):
            writes.append(_mask_write(path, part))
    return images, writes
