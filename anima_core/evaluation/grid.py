"""A labelled grid of images, for comparing them."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageOps
from torch import Tensor

from ..base.errors import AnimaError, require
from ..data.media.images import to_image
from ..data.media.lettering import BACKGROUND, DIM, TEXT, font_for, wrapped

MIN_CELL = 160
MAX_PIXELS = 100_000_000
MAX_CLIP_PIXELS = 300_000_000
_ROW_LINES = 2
_BEST = "#8fdc8f"


class Heading(NamedTuple):
    title: str
    """It may have several lines."""
    detail: str = ""
    is_best: bool = False


class Row(NamedTuple):
    label: str
    pictures: Sequence[Image.Image]


class ClipRow(NamedTuple):
    label: str
    clips: Sequence[Sequence[Image.Image]]


def parse_strengths(written: str) -> list[float]:
    """Parse a list such as `0.5, 0.75, 1`. An empty one means 1."""
    advice = "Write strengths with decimal points and spaces, like 0.5, 0.75, 1"
    is_unclear = re.search(r"(?<![\d.])0,\d+(?![\d.])" if "." in written else r"\d,\d", written)
    require(not is_unclear, f"{written.strip()!r} may have a decimal comma. {advice}")
    strengths = []
    for part in filter(None, re.split(r"[\s,;，、]+", written)):
        try:
            strengths.append(float(part))
        except ValueError:
            raise AnimaError(f"{part!r} is not a number. {advice}") from None
        require(math.isfinite(strengths[-1]), f"{part!r} is not a strength. {advice}")
    return list(dict.fromkeys(strengths)) or [1.0]


def cell_of(size: tuple[int, int], longest: int) -> tuple[int, int]:
    """Choose an image's size in the grid. A tiny one is enlarged, to leave room for its label."""
    side = max(min(longest or max(size), max(size)), MIN_CELL)
    return max(round(size[0] * side / max(size)), 1), max(round(size[1] * side / max(size)), 1)


def cell_images(pixels: Tensor, longest: int) -> list[Image.Image]:
    """Convert `[3, frames, H, W]` pixels to images of their size in the grid."""
    images = map(to_image, pixels.split(1, dim=1))
    return [image.resize(cell_of(image.size, longest), Image.Resampling.LANCZOS) for image in images]


def require_room(cells: Sequence[tuple[int, int]], columns: int, frames: int = 1) -> None:
    """Refuse a grid that is too large. `cells` has one size for each row."""
    pixels = columns * max(width for width, _ in cells) * sum(height for _, height in cells) * frames
    most, kind, lower = (MAX_CLIP_PIXELS, "clips", " or frames") if frames > 1 else (MAX_PIXELS, "images", "")
    require(
        pixels <= most,
        f"A grid of {columns} by {len(cells)} {kind} would have {pixels // 10**6} megapixels, and the limit is "
        f"{most // 10**6}. Lower cell_size{lower}, or compare fewer checkpoints, prompts or strengths.",
    )


def _heading_lines(heading: Heading, size: int, room: int) -> list[tuple[str, str]]:
    """List a heading's lines with their colours. A setting that is too long is broken before its value."""
    lines = []
    for line in heading.title.splitlines():
        key, equals, value = line.partition("=")
        is_long = equals and font_for(line, size).getlength(line) > room
        lines += [key + equals, *wrapped(value, font_for(value, size), room, _ROW_LINES)] if is_long else [line]
    colour = _BEST if heading.is_best else TEXT
    return [*((line, colour) for line in lines), *((line, DIM) for line in heading.detail.splitlines())]


def labelled_grid(title: str, headings: Sequence[Heading], rows: Sequence[Row], longest: int = 0) -> Image.Image:
    """Draw the grid. Each row has a label, and one image for each heading."""
    cells = [cell_of(row.pictures[0].size, longest) for row in rows]
    require_room(cells, len(headings))
    side = max(MIN_CELL, *(width for width, _ in cells))
    size = max(14, side // 20)
    line = size * 4 // 3
    gap = size // 2
    width = gap + len(headings) * (side + gap)
    fonts = [font_for(row.label, size) for row in rows]
    labels = [wrapped(row.label, font, width - 2 * gap, _ROW_LINES) for row, font in zip(rows, fonts, strict=True)]
    above = [_heading_lines(heading, size, side) for heading in headings]
    top = 3 * gap + line * (1 + max(map(len, above)))
    height = top + sum(len(lines) * line + cell[1] + 2 * gap for lines, cell in zip(labels, cells, strict=True))
    grid = Image.new("RGB", (width, height), BACKGROUND)
    pen = ImageDraw.Draw(grid)

    def write(text: str, x: int, y: int, room: int, colour: str) -> None:
        font = font_for(text, size)
        pen.text((x, y), "".join(wrapped(text, font, room, 1)), colour, font)

    write(title, gap, gap, width - 2 * gap, DIM)
    lefts = [gap + column * (side + gap) for column in range(len(headings))]
    for x, own in zip(lefts, above, strict=True):
        for number, (text, colour) in enumerate(own, 1):
            write(text, x, 2 * gap + number * line, side, colour)
    for row, font, lines, cell in zip(rows, fonts, labels, cells, strict=True):
        for text in lines:
            pen.text((gap, top), text, DIM, font)
            top += line
        for x, image in zip(lefts, row.pictures, strict=True):
            grid.paste(ImageOps.contain(image, cell, Image.Resampling.LANCZOS), (x, top + gap // 2))
        top += cell[1] + 2 * gap
    return grid


def grid_frames(title: str, headings: Sequence[Heading], rows: Sequence[ClipRow]) -> Iterator[Image.Image]:
    """Draw a grid for each frame. A clip that ends before the longest holds its last frame."""
    for frame in range(max(len(clip) for row in rows for clip in row.clips)):
        stills = [Row(row.label, [clip[min(frame, len(clip) - 1)] for clip in row.clips]) for row in rows]
        yield labelled_grid(title, headings, stills)
