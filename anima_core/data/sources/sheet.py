"""The contact sheet: images as they will be cropped, with the text that they are trained with."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import groupby

from PIL import Image, ImageDraw, ImageOps

from ...base.callbacks import QUIET, Observer, stop_if_asked
from ...base.hashing import key_of
from ...base.messages import say
from ...base.threads import in_threads
from ..media.clips import Clip
from ..media.lettering import ALARM, BACKGROUND, DIM, FRAME, TEXT, font_for, wrapped
from ..media.rendering import render_frames, render_images, render_masks
from ..media.views import crop_loss
from .dataset import Dataset, Item
from .report import short_name

PICTURES = 48
MAX_IMAGES = 1000
_SIDE = 240
_GAP = 12
_LINE = 16
_TEXT_LINES = 4


def chosen(items: Sequence[Item], count: int) -> list[Item]:
    """Choose items evenly across the dataset, including those that lose most to their crop."""
    worst = sorted(range(len(items)), key=lambda index: -crop_loss(items[index].size, items[index].bucket))
    shown = set(worst[: count // 6])
    others = sorted(worst[count // 6 :])
    wanted = count - len(shown)
    shown.update(others[index * len(others) // wanted] for index in range(wanted if others else 0))
    return [items[index] for index in sorted(shown)]


def _tinted(item: Item, image: Image.Image) -> Image.Image:
    """Tint what a loss mask leaves out."""
    if not item.mask:
        return image
    tinted = Image.blend(image, Image.new("RGB", image.size, "#200040"), 0.75)
    return Image.composite(image, tinted, render_masks(item, item.views()[:1])[0])


def _four_frames(clips: Sequence[tuple[Item, Clip]], observer: Observer) -> Iterator[Image.Image]:
    """Tile four frames of each clip of one video, which is read once."""
    first = clips[0][0]
    side = _SIDE // 2
    numbers = [[clip.span[index * (clip.frames - 1) // 3] for index in range(4)] for _, clip in clips]
    rendered = render_frames(first, first.views()[:1], {n for four in numbers for n in four}, observer, checked=False)
    small = {number: ImageOps.contain(_tinted(first, frame), (side, side)) for number, (frame,) in rendered}
    for four in numbers:
        width, height = small[four[0]].size
        tiled = Image.new("RGB", (2 * width, 2 * height))
        for index, number in enumerate(four):
            tiled.paste(small[number], (index % 2 * width, index // 2 * height))
        yield tiled


def _thumbnails(items: Sequence[Item], observer: Observer) -> Iterator[Image.Image]:
    def still(item: Item) -> Image.Image:
        image = _tinted(item, render_images(item, item.views()[:1])[0])
        return ImageOps.contain(image, (_SIDE, _SIDE), Image.Resampling.LANCZOS)

    for video, group in groupby(items, lambda item: item.clip and (item.path, id(item.source))):
        if video:
            yield from _four_frames([(item, item.clip) for item in group if item.clip], observer)
        else:
            yield from in_threads(still, group)


def _labels(dataset: Dataset, item: Item) -> tuple[str, str, str]:
    sizes = "{}x{} > {}x{}".format(*item.size, *item.bucket)
    facts = f"{sizes}, crop {crop_loss(item.size, item.bucket):.0%}" + (
        f", x{item.repeats}" if item.repeats > 1 else ""
    )
    facts += ", held out" if item.held_out else ""
    name = short_name(dataset, item.path) + (f", {item.clip.start}-{item.clip.span[-1]}" if item.clip else "")
    return name.replace("\n", " "), facts + (", reg" if item.source.is_reg else ""), item.texts()[0]


def sheet_key(dataset: Dataset, count: int = PICTURES) -> str:
    """Changes whenever the sheet would."""
    shown = chosen(dataset.items, count)
    parts = [(i.digest, repr(i.mask), i.views(), i.source.pictures.interpolation, _labels(dataset, i)) for i in shown]
    return key_of(len(dataset.items), parts, *filter(None, (item.clip or item.corrections for item in shown)))


def contact_sheet(dataset: Dataset, count: int = PICTURES, observer: Observer = QUIET) -> Image.Image:
    dataset.require_pictures()
    items = chosen(dataset.items, count)
    columns = min(len(items), math.ceil(math.sqrt(len(items) * 1.3)))
    width = _SIDE + _GAP
    height = _SIDE + (2 + _TEXT_LINES) * _LINE + 2 * _GAP
    top = _LINE + 2 * _GAP
    sheet = Image.new("RGB", (_GAP + columns * width, top + -(-len(items) // columns) * height), BACKGROUND)
    draw = ImageDraw.Draw(sheet)
    draw.text((_GAP, _GAP), f"{len(items)} of {len(dataset.items)}, as they are trained", DIM, font_for(""))
    for index, (item, image) in enumerate(zip(items, _thumbnails(items, observer), strict=True)):
        stop_if_asked(observer)
        x, y = _GAP + index % columns * width, top + index // columns * height
        draw.rectangle((x, y, x + _SIDE - 1, y + _SIDE - 1), FRAME)
        sheet.paste(image, (x + (_SIDE - image.width) // 2, y + (_SIDE - image.height) // 2))
        name, facts, text = _labels(dataset, item)
        font = font_for(name + text)
        colour = TEXT if item.caption else ALARM
        lines = [(line, DIM) for label in (name, facts) for line in wrapped(label, font, _SIDE, 1)]
        lines += [(line, colour) for line in wrapped(text or "no caption", font, _SIDE, _TEXT_LINES)]
        for row, (line, fill) in enumerate(lines):
            draw.text((x, y + _SIDE + 4 + row * _LINE), line, fill, font)
        observer.progress(say("Drawing the contact sheet"), index + 1, len(items))
    return sheet
