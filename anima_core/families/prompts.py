"""ComfyUI's prompt syntax: `(text)` weighs 1.1 times more, `(text:1.4)` sets a weight, and `\\(` is a bracket."""

from __future__ import annotations

import math
import re
from contextlib import suppress
from typing import NamedTuple

from ..base.errors import require

EMPHASIS = 1.1
_BRACKET = re.compile(r"(?<!\\)[()]")


class Piece(NamedTuple):
    text: str
    weight: float


def _unescaped(text: str) -> str:
    return re.sub(r"\\([()])", r"\1", text)


def _top_level(text: str) -> list[str]:
    """Split before and after each outermost pair of brackets. After a stray `)`, no pair is outermost."""
    cuts = [0]
    depth = 0
    for bracket in _BRACKET.finditer(text):
        step = 1 if bracket[0] == "(" else -1
        if step == 1 and depth == 0:
            cuts.append(bracket.start())
        elif step == -1 and depth == 1:
            cuts.append(bracket.end())
        depth += step
    return [text[start:end] for start, end in zip(cuts, [*cuts[1:], len(text)], strict=True) if start < end]


def parse_prompt(prompt: str) -> list[Piece]:
    pieces = []
    waiting = [Piece(part, 1.0) for part in reversed(_top_level(prompt))]
    while waiting:
        text, weight = waiting.pop()
        if not (text.startswith("(") and text.endswith(")") and not text.endswith("\\)")):
            pieces.append(Piece(_unescaped(text), weight))
            continue
        inner = text[1:-1]
        weight = weight * EMPHASIS
        before, _, number = inner.rpartition(":")
        if before:
            with suppress(ValueError):
                weight = float(number)
                inner = before
        require(math.isfinite(weight), f"The weight of {text[:60]!r} in the prompt is not a finite number.")
        waiting += [Piece(part, weight) for part in reversed(_top_level(inner))]
    return pieces


def parse_caption(caption: str) -> list[Piece]:
    """Read a caption literally: brackets stay, and escaped ones lose their backslash."""
    return [Piece(_unescaped(caption), 1.0)] if caption else []
