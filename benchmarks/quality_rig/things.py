"""What the quality benchmark draws: the toy model's shapes, characters that it has never seen, styles and poses."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from PIL import Image, ImageDraw

from anima_core.demo.drawings import COLOURS, OVERSAMPLE, SHAPES, SIZE, Colour, Outline

Parts = list[tuple[Outline, Colour]]
Style = Callable[[Outline, Colour], Parts]

CREAM, BROWN, PINK, TEAL, NAVY = (250, 240, 215), (140, 90, 50), (245, 140, 180), (40, 185, 185), (40, 55, 130)
RED, ORANGE, YELLOW, GREEN, BLUE, PURPLE = COLOURS.values()


class Pose(NamedTuple):
    x: float
    y: float
    radius: float


def oval(x: float, y: float, across: float, down: float = 0, turns: tuple[float, float] = (0, 1)) -> Outline:
    angles = (2 * math.pi * (turns[0] + (turns[1] - turns[0]) * i / 32) for i in range(33))
    return [(x + across * math.cos(angle), y + (down or across) * math.sin(angle)) for angle in angles]


def box(left: float, top: float, right: float, bottom: float) -> Outline:
    return [(left, top), (right, top), (right, bottom), (left, bottom)]


def _robot(head: Colour, eyes: Colour) -> Parts:
    face = [(oval(x, -0.4, 0.22), eyes) for x in (-0.38, 0.38)]
    return [(box(-0.45, 0, 0.45, 1), BROWN), (box(-0.85, -0.95, 0.85, 0.15), head), *face]


def _cone(scoop: Colour, topping: Colour) -> Parts:
    return [
        ([(-0.6, 0), (0.6, 0), (0, 1.1)], ORANGE),
        (oval(0, -0.3, 0.75, 0.6), scoop),
        (oval(0, -0.7, 0.33), topping),
    ]


CHARACTERS: dict[str, Parts] = {
    "house": [
        (box(-0.75, -0.1, 0.75, 0.95), YELLOW),
        ([(-1.05, -0.05), (0, -1.05), (1.05, -0.05)], RED),
        (box(-0.25, 0.3, 0.25, 0.95), NAVY),
    ],
    "tree": [(box(-0.25, 0, 0.25, 1.05), BROWN), (oval(0, -0.35, 0.95, 0.7), GREEN)]
    + [(oval(x, y, 0.2), RED) for x, y in ((-0.45, -0.25), (0.4, -0.5))],
    "teal robot": _robot(TEAL, YELLOW),
    "blue robot": _robot(BLUE, CREAM),
    "boat": [
        ([(-1.05, 0.35), (1.05, 0.35), (0.6, 0.95), (-0.6, 0.95)], BLUE),
        ([(-0.05, -1.05), (-0.05, 0.25), (-0.9, 0.25)], YELLOW),
        ([(0.1, -0.8), (0.85, 0.25), (0.1, 0.25)], RED),
    ],
    "flower": [(box(-0.17, 0, 0.17, 1.05), GREEN)]
    + [(oval(x, y - 0.25, 0.38), PURPLE) for x, y in ((-0.5, 0), (0.5, 0), (0, -0.45), (0, 0.4))]
    + [(oval(0, -0.25, 0.3), YELLOW)],
    "pink cone": _cone(PINK, RED),
    "mint cone": _cone(TEAL, PURPLE),
}


STYLES: dict[str, Style] = {
    "plain": lambda outline, colour: [(outline, colour)],
    "badge": lambda outline, colour: [(oval(0, 0, 1.3), TEAL), (outline, colour)],
    "card": lambda outline, colour: [(box(-1.15, -1.15, 1.15, 1.15), PINK), (outline, colour)],
    "core": lambda outline, colour: [(outline, colour), (oval(0, 0.1, 0.4), CREAM)],
    "shadow": lambda outline, colour: [([(x + 0.3, y + 0.3) for x, y in outline], TEAL), (outline, colour)],
    "lying": lambda outline, colour: [([(1.15 * x, 0.55 * y + 0.4) for x, y in outline], colour)],
    "leaning": lambda outline, colour: [([(0.7 * x - 0.5 * y, y) for x, y in outline], colour)],
}


class Thing(NamedTuple):
    """One of `CHARACTERS`, or a shape in a colour and a style."""

    name: str
    colour: str = ""
    style: str = "plain"

    def parts(self) -> Parts:
        return STYLES[self.style](SHAPES[self.name], COLOURS[self.colour]) if self.colour else CHARACTERS[self.name]


def layer(thing: Thing, pose: Pose, side: int = SIZE) -> Image.Image:
    """Draw a thing on transparency, with smooth edges."""
    image = Image.new("RGBA", (side * OVERSAMPLE,) * 2)
    pen = ImageDraw.Draw(image)
    for outline, colour in thing.parts():
        points = [
            ((pose.x + x * pose.radius) * OVERSAMPLE, (pose.y + y * pose.radius) * OVERSAMPLE) for x, y in outline
        ]
        pen.polygon(points, fill=(*colour, 255))
    return image.reduce(OVERSAMPLE)


def picture(thing: Thing, pose: Pose, background: Colour) -> Image.Image:
    return Image.alpha_composite(Image.new("RGBA", (SIZE, SIZE), background), layer(thing, pose)).convert("RGB")
