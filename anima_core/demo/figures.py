"""The demo's two images, drawn with Pillow alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

_INK, _FAINT, _ACCENT, _PAPER = "#202024", "#c9d6ee", "#2455c3", "#e4e4e8"


def sheet(rows: Mapping[str, Sequence[Image.Image]], side: int = 128, gap: int = 8) -> Image.Image:
    """Rows of images, each under its title."""
    columns = max(map(len, rows.values()))
    row_height = side + 36
    page = Image.new("RGB", (gap + columns * (side + gap), len(rows) * row_height + gap), _PAPER)
    pen = ImageDraw.Draw(page)
    for row, (title, images) in enumerate(rows.items()):
        pen.text((gap, row * row_height + 11), title, _INK, ImageFont.load_default(17))
        for column, image in enumerate(images):
            enlarged = image.resize((side, side), Image.Resampling.BICUBIC)
            page.paste(enlarged, (gap + column * (side + gap), row * row_height + 36))
    return page


def loss_plot(losses: Sequence[float]) -> Image.Image:
    """Each step's loss, and its running mean."""
    left = 70
    right = 770
    top = 45
    bottom = 360
    page = Image.new("RGB", (800, 400), "white")
    pen = ImageDraw.Draw(page)
    font = ImageFont.load_default(15)
    window = max(len(losses) // 30, 1)
    smooth = [float(np.mean(losses[max(end - window, 0) : end])) for end in range(1, len(losses) + 1)]
    highest = max(smooth) * 1.1
    last = max(len(losses) - 1, 1)
    for values, colour, width in ((losses, _FAINT, 1), (smooth, _ACCENT, 3)):
        ys = (bottom - (bottom - top) * min(value / highest, 1) for value in values)
        pen.line([(left + (right - left) * step / last, y) for step, y in enumerate(ys)], colour, width)
    pen.line([(left, top), (left, bottom), (right, bottom)], _INK)
    for share in (0, 0.25, 0.5, 0.75, 1):
        pen.text((left - 8, bottom - (bottom - top) * share), f"{highest * share:.2f}", _INK, font, anchor="rm")
        pen.text((left + (right - left) * share, bottom + 8), str(round(len(losses) * share)), _INK, font, anchor="ma")
    pen.text((left, 14), f"Training loss by step, and its mean over {window} steps", _INK, font)
    return page
