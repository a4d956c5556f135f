"""Parsers for the values in run files and dataset files."""

from __future__ import annotations

import difflib
import math
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from .errors import AnimaError, require

Parser = Callable[[Any], Any]
"""Checks one value and gives it its type, or raises a ValueError that says what was expected."""


def parsed(key: str, value: Any, parser: Parser) -> Any:
    try:
        return parser(value)
    except ValueError as error:
        raise AnimaError(f"{key} is {value!r}, but must be {error}.") from None


def unknown_key(key: str, known: Collection[str]) -> AnimaError:
    close = difflib.get_close_matches(key.lower(), sorted(known), n=1)
    return AnimaError(f"unknown key {key!r}." + (f" Did you mean {close[0]!r}?" if close else ""))


def flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("true or false")
    return value


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("text in quotes")
    return value


def number(value: Any) -> float:
    """Numbers in quotes count, because front ends for sd-scripts write them."""
    try:
        if not isinstance(value, bool) and math.isfinite(float(value)):
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError("a number")


def limit(value: Any) -> float:
    """A number, or `inf` for none."""
    return math.inf if value in (math.inf, "inf") else number(value)


def integer(value: Any) -> int:
    if type(value) is int:
        return value
    if not number(value).is_integer():
        raise ValueError("a whole number")
    return int(number(value))


def integers(value: Any) -> tuple[int, ...]:
    parts = value.replace(",", " ").split() if isinstance(value, str) else value if isinstance(value, list) else [value]
    try:
        return tuple(map(integer, parts))
    except ValueError:
        raise ValueError('whole numbers, such as 33, [1, 17, 33] or "17, 33"') from None


def size(value: Any) -> tuple[int, int]:
    sides = re.split("[,x]", value) if isinstance(value, str) else value if isinstance(value, list) else [value]
    try:
        width, height = map(integer, sides * 2 if len(sides) == 1 else sides)
    except ValueError:
        more = "; further sizes go into extra_resolutions" * (len(sides) > 2)
        raise ValueError(f'a size such as 1024, "1024,768" or [1024, 768]{more}') from None
    return width, height


def sizes(value: Any) -> list[tuple[int, int]]:
    """Bare numbers are squares here, so `[512, 768]` is two sizes."""
    try:
        return [size(one) for one in (value if isinstance(value, list) else text(value).replace(",", " ").split())]
    except ValueError:
        raise ValueError('a list of sizes such as [512, 768] or "512, 768x1024"') from None


def one_of(meanings: Mapping[str, str]) -> Parser:
    def parse(value: Any) -> str:
        if text(value).lower() not in meanings:
            raise ValueError(f"one of: {', '.join(meanings)}")
        return meanings[value.lower()]

    return parse


def clean_path(written: str) -> Path:
    """A path as people paste it: perhaps in quotes, with `~`, or with the other system's slashes."""
    require(
        not re.search(r"[\0-\x1f]", written.strip(" \r\n")),
        f"The path {written!r} holds a control character. In TOML, put Windows paths in 'single quotes'.",
    )
    cleaned = written.strip()
    if len(cleaned) > 1 and cleaned[0] + cleaned[-1] in ('""', "''", "“”"):
        cleaned = cleaned[1:-1]
    require(bool(cleaned), "A path is empty.")
    cleaned = cleaned.replace("\\", "/")
    return Path.home() / cleaned[2:] if cleaned.startswith("~/") else Path(cleaned)


def path(value: Any) -> Path:
    return clean_path(text(value))
