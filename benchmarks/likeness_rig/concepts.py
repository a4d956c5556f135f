"""Poses of jointed figures, and layouts of emoji. A dataset shows one with many subjects."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from . import styles
from .trial import BACKGROUNDS, SIDE, Pair, Trial

_DESIGN_POSES = [
    (150, 170, -150, -170, 10, 5, -10, -5),
    (90, 90, -90, -90, 10, 5, -10, -5),
    (15, 10, -15, -10, 10, 5, -10, -5),
    (100, 170, -15, -10, 80, 0, -10, -5),
]
_HELD_OUT_POSES = [
    (45, -45, -45, 45, 25, 20, -25, -20),
    (15, 10, -120, -175, 8, 5, -8, -5),
    (90, 175, -90, -175, 70, 0, -70, 0),
    (130, 130, -50, -50, 8, 5, -85, -85),
    (20, 15, -20, -15, 30, 25, -30, -25),
]
"""Degrees from straight down: both parts of each arm, and then of each leg."""
_DESIGN_LAYOUTS = [[(0.5, 0.5, 0.7)], [(0.25, 0.72, 0.4)], [(0.27, 0.5, 0.42), (0.73, 0.5, 0.42)]]
_HELD_OUT_LAYOUTS = [
    [(0.5, 0.5, 0.6)],
    [(0.72, 0.28, 0.45)],
    [(x, y, 0.4) for x in (0.27, 0.73) for y in (0.27, 0.73)],
    [(0.35, 0.55, 0.6), (0.82, 0.2, 0.25)],
]
"""The centre and the size of each copy of the subject."""
_IMAGES = 8
_NEW = 4

Draw = Callable[[int, Sequence[Any]], Image.Image]


def _figure(subject: int, pose: Sequence[float], rng: random.Random) -> Image.Image:
    looks = random.Random(subject)
    image = Image.new("RGB", (2 * SIDE, 2 * SIDE), looks.choice(BACKGROUNDS))
    pen = ImageDraw.Draw(image)
    shirt, trousers, hair = (tuple(looks.randrange(20, 220) for _ in range(3)) for _ in range(3))
    skin = looks.choice(["#f2d3b1", "#c68642", "#8d5524"])
    unit = rng.uniform(72, 90)
    width = round(unit * looks.uniform(0.25, 0.45))
    x = SIDE + rng.uniform(-35, 35)
    hips = SIDE + 30 + rng.uniform(-20, 20)
    shoulders = hips - 1.3 * unit

    def dot(at: tuple[float, float], radius: float, colour: str | tuple[int, ...]) -> None:
        pen.ellipse((at[0] - radius, at[1] - radius, at[0] + radius, at[1] + radius), colour)

    limbs = [(1, shoulders, shirt), (-1, shoulders, shirt), (1, hips, trousers), (-1, hips, trousers)]
    for number, (side, height, colour) in enumerate(limbs):
        at = (x + side * width * 0.6, height)
        for angle in pose[2 * number : 2 * number + 2]:
            turn = math.radians(angle + rng.uniform(-8, 8))
            end = (at[0] + 0.85 * unit * math.sin(turn), at[1] + 0.85 * unit * math.cos(turn))
            pen.line((at, end), colour, width)
            dot(at, width / 2, colour)
            at = end
        dot(at, width * 0.6, skin)
    pen.rounded_rectangle((x - width, shoulders - width / 2, x + width, hips), width / 2, shirt)
    dot((x, shoulders - 0.75 * unit), 0.45 * unit, hair)
    dot((x, shoulders - 0.62 * unit), 0.36 * unit, skin)
    for side in (-1, 1):
        dot((x + side * 0.14 * unit, shoulders - 0.65 * unit), 4, "black")
    return image.reduce(2)


def _laid_out(layer: Image.Image, background: str, layout: Sequence[Any], rng: random.Random) -> Image.Image:
    image = Image.new("RGB", (SIDE, SIDE), background)
    for *centre, size in layout:
        side = round(SIDE * size * rng.uniform(0.9, 1.1))
        small = layer.resize((side, side), Image.Resampling.LANCZOS)
        image.paste(small, tuple(round(SIDE * (at + rng.uniform(-0.04, 0.04)) - side / 2) for at in centre), small)
    return image


def _trials(title: str, concepts: Sequence[Sequence[Any]], draw: Draw, rng: random.Random) -> Iterator[Trial]:
    """The base model draws each of the dataset's subjects in one of the other ways."""
    drawn = [[draw(subject, concept) for subject in range(_IMAGES + _NEW)] for concept in concepts]
    for own in drawn:
        others = [images for images in drawn if images is not own]
        usual = [rng.choice(others) for _ in range(_IMAGES)]
        pairs = []
        for new in range(_IMAGES, _IMAGES + _NEW):
            for other in others:
                old = rng.choice([n for n in range(_IMAGES) if usual[n] is not other] or [new])
                pairs.append(Pair(f"{title}: the same new subject in another", own[new], other[new]))
                pairs.append(Pair(f"{title}: a subject of the dataset in another", own[new], other[old]))
        yield Trial("concept", own[:_IMAGES], [images[n] for n, images in enumerate(usual)], pairs)


def poses(is_design: bool) -> Iterator[Trial]:
    rng = random.Random(is_design)
    first = 0 if is_design else 100
    chosen = _DESIGN_POSES if is_design else _HELD_OUT_POSES
    return _trials("Poses", chosen, lambda subject, pose: _figure(first + subject, pose, rng), rng)


def layouts(folder: Path, is_design: bool) -> Iterator[Trial]:
    rng = random.Random(is_design)
    (layers,) = styles.emoji(folder, (styles.DESIGN if is_design else styles.HELD_OUT)[:1], _IMAGES + _NEW)

    def draw(subject: int, layout: Sequence[Any]) -> Image.Image:
        return _laid_out(layers[subject], BACKGROUNDS[subject % len(BACKGROUNDS)], layout, rng)

    return _trials("Layouts", _DESIGN_LAYOUTS if is_design else _HELD_OUT_LAYOUTS, draw, rng)
