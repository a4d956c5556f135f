"""Draws the toy model's training data, flat shapes on plain backgrounds, and the new concept for the demo."""

from __future__ import annotations

import math
import random
from dataclasses import dataclass

from PIL import Image, ImageDraw

SIZE = 64
OVERSAMPLE = 4

Colour = tuple[int, int, int]
Outline = list[tuple[float, float]]


def _around(radii: list[float]) -> Outline:
    """Points at equal angles, clockwise from the top."""
    turn = 2 * math.pi / len(radii)
    return [(r * math.sin(i * turn), -r * math.cos(i * turn)) for i, r in enumerate(radii)]


def _disc(x: float, y: float, radius: float) -> Outline:
    return [(x + dx, y + dy) for dx, dy in _around([radius] * 48)]


def _quarter_turns(points: Outline) -> Outline:
    turned = [complex(x, y) * 1j**turn for turn in range(4) for x, y in points]
    return [(point.real, point.imag) for point in turned]


COLOURS: dict[str, Colour] = {
    "red": (220, 45, 45),
    "orange": (245, 140, 30),
    "yellow": (245, 215, 50),
    "green": (50, 170, 80),
    "blue": (50, 100, 225),
    "purple": (150, 65, 200),
}
BACKGROUNDS: dict[str, Colour] = {"white": (245, 245, 245), "grey": (135, 135, 140), "black": (22, 22, 28)}
SHAPES: dict[str, Outline] = {
    "circle": _disc(0, 0, 0.92),
    "square": _quarter_turns([(0.82, -0.82)]),
    "triangle": [(0, -0.95), (1, 0.85), (-1, 0.85)],
    "star": [(x, y + 0.1) for x, y in _around([1.1, 0.48] * 5)],
    "cross": _quarter_turns([(-0.33, -1), (0.33, -1), (0.33, -0.33)]),
}

CONCEPT = "toadstool"
_CONCEPT_PARTS: list[tuple[Outline, Colour]] = [
    ([(-0.28, 0), (0.28, 0), (0.4, 1), (-0.4, 1)], (226, 190, 130)),
    ([(1.1 * math.cos(i * math.pi / 24), 0.15 - 1.1 * math.sin(i * math.pi / 24)) for i in range(25)], (215, 40, 50)),
    *[(_disc(x, y, 0.2), (250, 245, 235)) for x, y in ((-0.56, -0.2), (0, -0.58), (0.56, -0.2))],
]


@dataclass(frozen=True)
class Scene:
    """One of `SHAPES` in one of `COLOURS`, or the `CONCEPT`, which has its own colours. Lengths are in pixels."""

    subject: str
    colour: str | None
    background: str
    x: float
    y: float
    radius: float

    @property
    def caption(self) -> str:
        return describe(self.subject, self.colour, self.background)

    def draw(self) -> Image.Image:
        parts = parts_of(self.subject, self.colour)
        placed = [([(self.x + x * self.radius, self.y + y * self.radius) for x, y in o], c) for o, c in parts]
        return paint(placed, BACKGROUNDS[self.background])


def parts_of(subject: str, colour: str | None) -> list[tuple[Outline, Colour]]:
    return _CONCEPT_PARTS if colour is None else [(SHAPES[subject], COLOURS[colour])]


def describe(subject: str, colour: str | None, background: str) -> str:
    return f"a {colour + ' ' if colour else ''}{subject} on a {background} background"


def paint(parts: list[tuple[Outline, Colour]], background: Colour) -> Image.Image:
    """Fill outlines in order, with smooth edges."""
    image = Image.new("RGB", (SIZE * OVERSAMPLE,) * 2, background)
    pen = ImageDraw.Draw(image)
    for outline, colour in parts:
        pen.polygon([(x * OVERSAMPLE, y * OVERSAMPLE) for x, y in outline], fill=colour)
    return image.reduce(OVERSAMPLE)


def random_scene(rng: random.Random, subject: str | None = None, background: str | None = None) -> Scene:
    subject = subject or rng.choice(list(SHAPES))
    colour = None if subject == CONCEPT else rng.choice(list(COLOURS))
    x, y = (SIZE / 2 + rng.uniform(-5, 5) for _ in range(2))
    return Scene(subject, colour, background or rng.choice(list(BACKGROUNDS)), x, y, rng.uniform(18, 24))
