"""Parsers for other tools' values. All numbers may be text, since YAML 1.1 reads `1e-4` so."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...base.values import Parser, integer, number, one_of

_LARGEST = 10**9


def _within(parser: Parser, expected: str, holds: Callable[[float], bool]) -> Parser:
    def parse(value: Any) -> Any:
        try:
            if holds(result := parser(value)) and abs(result) <= _LARGEST:
                return result
        except ValueError:
            pass
        raise ValueError(expected)

    return parse


count = _within(integer, "a whole number of at least 1", lambda value: value >= 1)
whole = _within(integer, "a whole number of at least 0", lambda value: value >= 0)
amount = _within(number, "a number of at least 0", lambda value: value >= 0)
positive = _within(number, "a number above 0", lambda value: value > 0)
fraction = _within(number, "a number from 0 to 1", lambda value: 0 <= value <= 1)
moderate = _within(number, "a number from -100 to 100", lambda value: abs(value) <= 100)


def words(value: Any) -> str:
    """Read text. YAML reads a name such as 2049 as a number."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError("text in quotes")
    return str(value)


def lower(value: Any) -> str:
    return words(value).strip().lower()


def switch(value: Any) -> bool:
    meaning = value.lower() if isinstance(value, str) else value
    if meaning not in (True, False, "true", "false"):
        raise ValueError("true or false")
    return meaning in (True, "true")


def choice(names: str) -> Parser:
    """Make a parser for one of these space-separated names, in any letter case."""
    parse = one_of({name: name for name in names.split()})
    return lambda value: parse(lower(value))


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
        return float(words(value))
    except ValueError:
        return words(value)


def precision(value: Any) -> str:
    """Read a dtype under any of the tools' names, such as `bfloat16`, `BFLOAT_16` or `bf16`."""
    name = lower(value).replace("_", "").replace("bfloat", "bf").replace("tfloat", "fp").replace("float", "fp")
    if (name := {"half": "fp16", "fp": "fp32", "single": "fp32"}.get(name, name)) not in ("bf16", "fp16", "fp32"):
        raise ValueError("a 16-bit or 32-bit dtype")
    return name
