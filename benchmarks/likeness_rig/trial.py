"""One dataset, what a base model would draw for its captions, and the images that a score must tell apart."""

from __future__ import annotations

import io
import random
from typing import NamedTuple

from PIL import Image

SIDE = 256
BACKGROUNDS = ("#ffffff", "#b6e3f4", "#ffd5dc", "#2f4858", "#c9e8b0", "#f4b860")


class Pair(NamedTuple):
    near_miss: str
    right: Image.Image
    wrong: Image.Image


class Trial(NamedTuple):
    kind: str
    dataset: list[Image.Image]
    base: list[Image.Image]
    pairs: list[Pair]


def rendered(svg: str) -> Image.Image:
    import resvg_py

    png = resvg_py.svg_to_bytes(svg_string=svg, width=SIDE, height=SIDE, skip_system_fonts=True)
    return Image.open(io.BytesIO(bytes(png))).convert("RGBA")


def placed(layer: Image.Image, background: str, rng: random.Random) -> Image.Image:
    """Put a drawing on a background, at a size, place and angle of its own."""
    side = round(SIDE * rng.uniform(0.75, 1))
    layer = layer.resize((side, side), Image.Resampling.LANCZOS).rotate(rng.uniform(-8, 8), Image.Resampling.BICUBIC)
    image = Image.new("RGB", (SIDE, SIDE), background)
    image.paste(layer, (rng.randint(0, SIDE - side), rng.randint(0, SIDE - side)), layer)
    return image
