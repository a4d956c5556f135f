"""The sheet of a run's scores: its curves, and beside them the images that they were measured on."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from PIL import Image, ImageDraw, ImageOps

from ...data.media.lettering import ALARM, BACKGROUND, DIM, FRAME, TEXT, font_for, wrapped
from .probes import CAPTION, SETTING, UNRELATED, Probe, Suite
from .report import LIMITS, Report, Scored
from .scores import CURVES
from .store import BASE, DATASET, Samples

THUMBNAIL = 192
_GAP = 10
_LINE = 20
_FONT = 15
_PLOT_WIDTH = 380
_PLOT_HEIGHT = 150
_MAX_COLUMNS = 12
_MAX_ROWS = 24
_GOOD = "#7fd08a"
_LEAST_RANGE = 0.1
"""So that a flat curve looks flat."""
_KINDS = {SETTING: "likeness, obedience", CAPTION: "likeness, copying", UNRELATED: "drift"}
_DIRECTIONS = {"drift": "lower is better", "copying": "lower is better"}


def _write(pen: ImageDraw.ImageDraw, text: str, x: float, y: int, room: int, colour: str, most: int = 1) -> int:
    """Returns the y below the text."""
    font = font_for(text, _FONT)
    for line in wrapped(text, font, room, most):
        pen.text((x, y), line, colour, font)
        y += _LINE
    return y


def _plot(report: Report, name: str) -> Image.Image:
    image = Image.new("RGB", (_PLOT_WIDTH, _PLOT_HEIGHT), BACKGROUND)
    pen = ImageDraw.Draw(image)
    history = report.history
    left = 52
    top = _LINE + 4
    right = _PLOT_WIDTH - 8
    bottom = _PLOT_HEIGHT - _LINE - 4
    steps = [0, *(one.step for one in history)]
    scores = [report.base, *(one.scores for one in history)]
    triggers = list(report.base.likeness_by_trigger) if name == "likeness" else []
    lines = [[one.likeness_by_trigger[word] for one in scores] for word in triggers if len(triggers) > 1]
    lines.append([getattr(one, name) for one in scores])
    high = max(*map(max, lines), min(min(map(min, lines)) + _LEAST_RANGE, 1))
    low = min(*map(min, lines), high - _LEAST_RANGE)

    def point(step: int, value: float) -> tuple[float, float]:
        return left + (right - left) * step / max(steps[-1], 1), bottom - (bottom - top) * (value - low) / (high - low)

    _write(pen, f"{name} ({_DIRECTIONS.get(name, 'higher is better')})", left, 0, right - left, TEXT)
    pen.rectangle((left, top, right, bottom), FRAME)
    for value, y in ((high, top), (low, bottom - _LINE)):
        _write(pen, f"{value:.2f}", 8, y, left, DIM)
    _write(pen, "base", left, bottom + 3, 100, DIM)
    pen.text((right, bottom + 3), f"step {steps[-1]}", DIM, font_for("", _FONT), anchor="ra")
    if report.has_learned:
        x = point(report.best.step, low)[0]
        pen.line((x, top, x, bottom), _GOOD, 2)
    for values in lines:
        points = list(map(point, steps, values))
        colour = TEXT if values is lines[-1] else DIM
        pen.line(points, colour, 2)
        for across, down in points:
            pen.ellipse((across - 3, down - 3, across + 3, down + 3), colour)
    return image


def _columns(report: Report) -> list[Scored]:
    history = report.history
    chosen = {math.ceil((n + 1) * len(history) / _MAX_COLUMNS) - 1 for n in range(_MAX_COLUMNS)}
    return [one for place, one in enumerate(history) if place in chosen or one == report.best] + [*report.rescaled]


def _rows(probes: Sequence[Probe]) -> list[int]:
    """Choose as many prompts of each trigger and kind."""
    groups: dict[tuple[str, str], list[int]] = {}
    for row, probe in enumerate(probes):
        groups.setdefault((probe.kind, probe.trigger), []).append(row)
    return [row for rows in groups.values() for row in rows[: max(_MAX_ROWS // len(groups), 1)]]


def score_sheet(report: Report, suite: Suite, samples: Callable[[str], Samples | None]) -> Image.Image:
    """Draw a column for the base model and each checkpoint, and one of the training images nearest to the best."""
    columns, rows = _columns(report), _rows(suite.probes)
    cell = min(max(suite.prompts[0].width, 112), THUMBNAIL)
    left = _PLOT_WIDTH + 2 * _GAP
    width = left + (len(columns) + 2) * (cell + _GAP)
    most = 12 * _LINE + max(
        len(rows) * (cell + _LINE + _GAP) + 2 * _LINE, len(CURVES) * (_PLOT_HEIGHT + _GAP) + 14 * _LINE
    )
    sheet = Image.new("RGB", (width, most), BACKGROUND)
    pen = ImageDraw.Draw(sheet)
    top = _write(pen, report.result.stem, _GAP, _GAP, width - 2 * _GAP, DIM)
    top = (
        _write(
            pen,
            f"{report.reason} {report.verdict}",
            _GAP,
            top,
            width - 2 * _GAP,
            _GOOD if report.has_learned else ALARM,
            6,
        )
        + _GAP
    )

    for place, name in enumerate(CURVES):
        sheet.paste(_plot(report, name), (_GAP, top + place * (_PLOT_HEIGHT + _GAP)))
    end = _write(pen, LIMITS, _GAP, top + len(CURVES) * (_PLOT_HEIGHT + _GAP), _PLOT_WIDTH, DIM, 12)

    lefts = [left + place * (cell + _GAP) for place in range(len(columns) + 2)]
    headings = [("base model", "", TEXT)]
    for one in columns:
        is_best = one == report.best and report.has_learned
        detail = "recommended" if is_best else ("deleted" if one in report.pruned else "")
        headings.append((one.label, detail, _GOOD if is_best else TEXT))
    for x, (title, detail, colour) in zip(lefts, [*headings, ("nearest in", "the dataset", TEXT)], strict=True):
        _write(pen, detail, x, _write(pen, title, x, top, cell, colour), cell, colour)

    drawn = [samples(BASE), *(samples(one.digest) for one in columns)]
    y = top + 2 * _LINE + _GAP
    dataset = samples(DATASET)
    best = samples(report.best.digest)
    for row in rows:
        probe = suite.probes[row]
        images = [one.image(row) if one and row < len(one.thumbnails) else None for one in drawn]
        if dataset and best and row < len(best.thumbnails) and probe.kind != UNRELATED:
            images.append(dataset.image(int((dataset.features.content @ best.features.content[row]).argmax())))
        y = _write(pen, f"{_KINDS[probe.kind]}: {probe.prompt.prompt}", left, y, width - left - _GAP, DIM)
        for x, image in zip(lefts, images, strict=False):
            if image:
                sheet.paste(ImageOps.contain(image, (cell, cell)), (x, y))
        y += cell + _GAP
    return sheet.crop((0, 0, width, max(y, end + _GAP)))
