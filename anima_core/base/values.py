"""Parsers for the values in run files, dataset files and other trainers' configs."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, FiniteFloat, StrictBool, StrictStr, TypeAdapter, ValidationError

from .errors import AnimaError, require
from .notes import Note
from .spelling import near_key

Parser = Callable[[Any], Any]
"""Checks and converts one value, or raises a ValueError that says what was expected."""
AUTO = "auto"
_LARGEST = 10**9
_NO_IDEA = "It may be another trainer's feature. docs/sd-scripts.md lists ours."


def parsed(key: str, value: Any, parser: Parser) -> Any:
    try:
        return parser(value)
    except ValueError as error:
        raise AnimaError(Note(f"{key} is {value!r}, but must be {error}.", keys=[key])) from None


def unknown_key(key: str, known: Collection[str], hints: Mapping[str, str] | None = None) -> AnimaError:
    """`hints` says what to write for keys that people expect, and that are not here."""
    near = None if key in (hints or ()) else near_key(key, known)
    advice = f"Did you mean {near!r}?" if near else (hints or {}).get(key.lower(), _NO_IDEA)
    return AnimaError(f"unknown key {key!r}. {advice}")


def _parser(annotation: Any, expected: str) -> Parser:
    adapter = TypeAdapter(annotation)

    def parse(value: Any) -> Any:
        try:
            return adapter.validate_python(value)
        except ValidationError:
            raise ValueError(expected) from None

    return parse


def _unquoted(value: Any) -> Any:
    """Accept numbers in quotes, which front ends for sd-scripts write, and refuse true and false."""
    if isinstance(value, str) and value.isdecimal():
        return int(value)  # a seed can have more digits than a float
    if isinstance(value, bool):
        return None
    if isinstance(value, str):
        value = float(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _as_list(value: Any) -> Any:
    if isinstance(value, str):
        return value.replace(",", " ").split()
    return value if isinstance(value, list) else [value]


_Integer = Annotated[int, BeforeValidator(_unquoted)]
flag = _parser(StrictBool, "true or false")
text = _parser(StrictStr, "text in quotes")
number = _parser(Annotated[FiniteFloat, BeforeValidator(_unquoted)], "a number")
integer = _parser(_Integer, "a whole number")
integers = _parser(
    Annotated[tuple[_Integer, ...], BeforeValidator(_as_list)], 'whole numbers, such as 33, [1, 17, 33] or "17, 33"'
)


def limit(value: Any) -> float:
    """Read a number, or `inf` for no limit."""
    return math.inf if value in (math.inf, "inf") else number(value)


def number_or_auto(value: Any) -> float | str:
    try:
        return AUTO if str(value).strip().lower() == AUTO else number(value)
    except ValueError:
        raise ValueError(f'a number, or "{AUTO}"') from None


def size(value: Any) -> tuple[int, int]:
    sides = re.split("[,x]", value) if isinstance(value, str) else _as_list(value)
    try:
        width, height = integers(sides * 2 if len(sides) == 1 else sides)
    except ValueError:
        more = "; further sizes go into extra_resolutions" if len(sides) > 2 else ""
        raise ValueError(f'a size such as 1024, "1024,768" or [1024, 768]{more}') from None
    return width, height


def sizes(value: Any) -> list[tuple[int, int]]:
    """Read a list of sizes. A single number is a square, so `[512, 768]` is two sizes."""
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
    """Read a path as people paste it: perhaps in quotes, with `~`, or with the other system's slashes."""
    require(
        not re.search(r"[\0-\x1f]", written.strip(" \r\n")),
        f"The path {written!r} contains a control character. In TOML, put Windows paths in 'single quotes'.",
    )
    cleaned = written.strip()
    if len(cleaned) > 1 and cleaned[0] + cleaned[-1] in ('""', "''", "“”"):
        cleaned = cleaned[1:-1]
    require(bool(cleaned), "A path is empty.")
    cleaned = cleaned.replace("\\", "/")
    return Path.home() / cleaned[2:] if cleaned.startswith("~/") else Path(cleaned)


def path(value: Any) -> Path:
    return clean_path(text(value))


def listed_lines(written: str) -> tuple[str, ...]:
    """Split a text into its lines, without empty ones and `#` comments."""
    found = map(str.strip, written.replace("\ufeff", "").replace("\xa0", " ").splitlines())  # both survive pasting
    return tuple(line for line in found if line and not line.startswith("#"))


def lines(value: Any) -> Path | tuple[str, ...]:
    """Read a list of texts, or the path of a file that has one on each line. The run file's reader opens that."""
    try:
        return tuple(map(text, value)) if isinstance(value, list | tuple) else path(value)
    except ValueError:
        raise ValueError("a file's path, or a list of texts in quotes") from None


def _within(parser: Parser, expected: str, holds: Callable[[float], bool]) -> Parser:
    def parse(value: Any) -> Any:
        try:
            if holds(result := parser(value)) and abs(result) <= _LARGEST:
                return result
        except ValueError:
            pass
        raise ValueError(expected)

    return parse


positive_integer = _within(integer, "a whole number of at least 1", lambda value: value >= 1)
natural = _within(integer, "a whole number of at least 0", lambda value: value >= 0)
non_negative = _within(number, "a number of at least 0", lambda value: value >= 0)
positive = _within(number, "a number above 0", lambda value: value > 0)
fraction = _within(number, "a number from 0 to 1", lambda value: 0 <= value <= 1)
small_number = _within(number, "a number from -100 to 100", lambda value: abs(value) <= 100)


def loose_text(value: Any) -> str:
    """Read text. YAML reads a name such as 2049 as a number."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError("text in quotes")
    return str(value)


def lower_text(value: Any) -> str:
    return loose_text(value).strip().lower()


def loose_flag(value: Any) -> bool:
    meaning = value.lower() if isinstance(value, str) else value
    if meaning not in (True, False, "true", "false"):
        raise ValueError("true or false")
    return meaning in (True, "true")


def choice(names: str) -> Parser:
    """Make a parser for one of these space-separated names, in any letter case."""
    parse = one_of({name: name for name in names.split()})
    return lambda value: parse(lower_text(value))


def each(parser: Parser) -> Parser:
    """Make a parser for a list, or for one value in its place."""
    return lambda value: [parser(one) for one in (value if isinstance(value, list) else [value])]


def argument(value: Any) -> Any:
    """Read an optimizer's argument: a flag, a number, a name, or several numbers."""
    if isinstance(value, list):
        return tuple(map(number, value))
    if isinstance(value, bool | int | float):
        return value
    try:
        return float(loose_text(value))
    except ValueError:
        return loose_text(value)


def precision(value: Any) -> str:
    """Read a dtype under any of the tools' names, such as `bfloat16`, `BFLOAT_16` or `bf16`."""
    name = lower_text(value).replace("_", "").replace("bfloat", "bf").replace("tfloat", "fp").replace("float", "fp")
    if (name := {"half": "fp16", "fp": "fp32", "single": "fp32"}.get(name, name)) not in ("bf16", "fp16", "fp32"):
        raise ValueError("a 16-bit or 32-bit dtype")
    return name
