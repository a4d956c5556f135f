"""The templates' thumbnails. They are diagrams, and show no model's output."""

from __future__ import annotations

import math
import random
from collections.abc import Callable

from PIL import Image, ImageDraw, ImageFont

from anima_core.demo.drawings import COLOURS, CONCEPT, SHAPES, parts_of

SIDE, _OVERSAMPLE = 400, 3
_PAPER, _CARD, _INK, _DIM, _BLUE, _AMBER = "#171a21", "#262b36", "#f2f4f8", "#9aa3b5", "#6aa9ff", "#ffb454"
_GREEN = "#5ed38a"


class _Page:
    """Lengths are in the thumbnail's pixels."""

    def __init__(self) -> None:
        self.image = Image.new("RGB", (SIDE * _OVERSAMPLE,) * 2, _PAPER)
        self.pen = ImageDraw.Draw(self.image)

    def box(self, x: float, y: float, width: float, height: float, colour: str = _CARD) -> None:
        corners = [value * _OVERSAMPLE for value in (x, y, x + width, y + height)]
        self.pen.rounded_rectangle(corners, min(10, height / 2) * _OVERSAMPLE, colour)

    def line(self, points: list[tuple[float, float]], colour: str) -> None:
        self.pen.line([(x * _OVERSAMPLE, y * _OVERSAMPLE) for x, y in points], colour, 4 * _OVERSAMPLE, "curve")

    def text(self, words: str, y: float, size: int, colour: str) -> None:
        self.pen.text(
            (SIDE * _OVERSAMPLE / 2, y * _OVERSAMPLE), words, colour, ImageFont.load_default(size * _OVERSAMPLE), "mm"
        )

    def tile(self, x: float, y: float, side: float, subject: str = CONCEPT, colour: str | None = None) -> None:
        self.box(x, y, side, side)
        for outline, fill in parts_of(subject, colour):
            points = [
                ((x + side * (0.5 + 0.32 * u)) * _OVERSAMPLE, (y + side * (0.5 + 0.32 * v)) * _OVERSAMPLE)
                for u, v in outline
            ]
            self.pen.polygon(points, fill)

    def lines_of_text(self, x: float, y: float, *lengths: float) -> None:
        for row, length in enumerate(lengths):
            self.box(x, y + 18 * row, length, 7, _DIM)

    def curve(self, x: float, y: float, width: float, height: float) -> None:
        self.box(x, y, width, height)
        rng, shares = random.Random(0), [index / 30 for index in range(31)]
        for colour, floor, noise in ((_AMBER, 0.3, 0.0), (_BLUE, 0.16, 0.025)):
            values = (floor + 0.55 * math.exp(-4 * share) + rng.uniform(-noise, noise) for share in shares)
            self.line(
                [(x + 14 + s * (width - 28), y + height * (1 - v)) for s, v in zip(shares, values, strict=True)], colour
            )

    def arrow(self) -> None:
        self.line([(184, 160), (214, 160)], _INK)
        self.line([(203, 148), (215, 160), (203, 172)], _INK)


def _from_text(page: _Page) -> None:
    page.box(30, 90, 140, 140)
    page.lines_of_text(48, 128, 100, 80, 104, 56)
    page.arrow()
    page.tile(230, 90, 140, "star", "yellow")


def _from_image(page: _Page) -> None:
    page.tile(30, 90, 140, "triangle", "green")
    page.arrow()
    page.tile(230, 90, 140, "triangle", "purple")


def _dataset(page: _Page) -> None:
    for index, (subject, colour) in enumerate(zip([*SHAPES, "star"], COLOURS, strict=True)):
        x, y = 56 + index % 3 * 100, 44 + index // 3 * 120
        page.tile(x, y, 88, subject, colour)
        page.lines_of_text(x + 4, y + 96, 80 - 11 * (index % 4))


def _training(*tiles: tuple[str, str | None]) -> Callable[[_Page], None]:
    def draw(page: _Page) -> None:
        page.curve(30, 50, 226, 220)
        for index, (subject, colour) in enumerate(tiles):
            page.tile(266, 50 + 116 * index, 104, subject, colour)

    return draw


def _recommended(page: _Page) -> None:
    page.box(30, 50, 340, 124)
    points = [(69.5 + 87 * index, y) for index, y in enumerate((152.0, 104.0, 74.0, 96.0))]
    page.line(points, _BLUE)
    page.box(points[2][0] - 9, points[2][1] - 9, 18, 18, _GREEN)
    page.box(200, 184, 87, 87, _GREEN)
    for index, tile in enumerate((("square", "blue"), ("circle", "red"), (CONCEPT, None), (CONCEPT, None))):
        page.tile(30 + 87 * index, 188, 79, *tile)


def _memory(page: _Page) -> None:
    page.curve(30, 50, 340, 160)
    page.box(30, 228, 340, 36)
    page.box(30, 228, 104, 36, _GREEN)


def _layers(page: _Page) -> None:
    page.curve(30, 50, 226, 220)
    for index in range(7):
        page.box(270, 50 + 33 * index, 100, 22, _BLUE)


def _grid(page: _Page) -> None:
    for row, colour in enumerate(("blue", "green", "orange")):
        for column, tile in enumerate((("square", colour), ("circle", "red"), (CONCEPT, None), (CONCEPT, None))):
            page.tile(44 + 80 * column, 44 + 80 * row, 72, *tile)


def _sweep(page: _Page) -> None:
    page.box(200, 40, 87, 232, _GREEN)
    for column, tile in enumerate((("square", "blue"), ("circle", "red"), (CONCEPT, None), ("star", "red"))):
        page.box(30 + 87 * column, 44, 79, 50)
        page.lines_of_text(40 + 87 * column, 56, 56, 36)
        for row in range(2):
            page.tile(30 + 87 * column, 102 + 87 * row, 79, *tile)


def _nodes(page: _Page) -> None:
    for y in (70, 180):
        page.line([(100, y + 35), (140, 160)], _DIM)
        page.box(30, y, 74, 70)
        page.lines_of_text(42, y + 22, 50, 34)
    page.line([(260, 160), (290, 160)], _DIM)
    page.curve(132, 100, 136, 120)
    page.tile(286, 118, 84)


def _film(has_start: bool) -> Callable[[_Page], None]:
    def draw(page: _Page) -> None:
        page.curve(30, 50, 340, 124)
        if has_start:
            page.box(26, 184, 87, 87, _AMBER)
        for index in range(4):
            page.box(30 + 87 * index, 188, 79, 79)
            page.tile(33 + 98 * index, 224 - 11 * index, 40, "star", "yellow")

    return draw


def _slider(page: _Page) -> None:
    for index, side in enumerate((40, 52, 64, 76, 88)):
        page.tile(26 + 47 * index + 6 * index * (index - 1), 190 - side, side, "star", "yellow")
    page.box(30, 226, 340, 10, _DIM)
    page.box(268, 216, 30, 30, _BLUE)


def _control(page: _Page) -> None:
    page.box(30, 90, 140, 140)
    page.line([(100, 116), (142, 196), (58, 196), (100, 116)], _INK)
    page.arrow()
    page.tile(230, 90, 140, "triangle", "green")


def _checklist(page: _Page) -> None:
    page.box(50, 44, 300, 228)
    for row, length in enumerate((190, 140, 210, 164)):
        y = 84 + 50 * row
        page.line([(76, y), (86, y + 11), (106, y - 12)], _GREEN)
        page.lines_of_text(124, y - 3, length)


_THUMBNAILS = {
    "text_to_image": ("Text to image", _from_text),
    "image_to_image": ("Image to image", _from_image),
    "check_dataset": ("Check a dataset", _dataset),
    "train_auto": ("Automatic LoRA", _recommended),
    "train_two_characters": ("Two characters", _training((CONCEPT, None), ("star", "yellow"))),
    "train_lora": ("Character LoRA", _training((CONCEPT, None), (CONCEPT, None))),
    "train_style_lora": ("Style LoRA", _training(("star", "purple"), ("cross", "purple"))),
    "train_low_memory": ("Low-memory LoRA", _memory),
    "train_text_encoder_lora": ("Qwen3 LoRA too", _training((CONCEPT, None), ("circle", "red"))),
    "train_slider": ("Concept slider", _slider),
    "train_control": ("Control model", _control),
    "train_wan_22_experts": ("Wan 2.2 A14B LoRA", _film(False)),
    "train_wan_22_5b": ("Wan 2.2 5B LoRA", _film(False)),
    "fine_tune": ("Full fine-tune", _layers),
    "compare_checkpoints": ("Compare checkpoints", _grid),
    "sweep": ("Sweep settings", _sweep),
    "train_with_stock_nodes": ("With stock nodes", _nodes),
    "train_wan_text_to_video": ("Text-to-video LoRA", _film(has_start=False)),
    "train_wan_image_to_video": ("Image-to-video LoRA", _film(has_start=True)),
    "doctor": ("Check this machine", _checklist),
    "demo": ("Demo: no download", _training(("circle", "red"), (CONCEPT, None))),
}


def thumbnail(name: str) -> Image.Image:
    page, (title, draw) = _Page(), _THUMBNAILS[name]
    draw(page)
    page.text(title, 318, 32, _INK)
    page.text("Wan 2.2" if "_wan_22_" in name else "Wan 2.1" if "_wan_" in name else "Anima", 356, 19, _DIM)
    return page.image.reduce(_OVERSAMPLE)
