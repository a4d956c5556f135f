"""sd-scripts' lists of `name=value` strings. Values are read as literals, and never run."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ..base.values import number, text
from ..training.optim.kinds import kind_key

_NEXT_NAME = re.compile(r"[\s,]+(?=[A-Za-z_]\w*\s*=)")


def literal(written: str) -> Any:
    """Parse a Python literal. Anything else stays text."""
    if written.lower() in ("true", "false"):
        return written.lower() == "true"
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # patterns have backslashes that Python does not know
            return ast.literal_eval(written)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return written


def named_values(value: Any, several_in_one: bool = False) -> dict[str, Any]:
    """Parse `name=value` strings. `several_in_one` allows several in one string, if no value contains `=`."""
    values = {}
    for entry in map(text, value if isinstance(value, list) else [value]):
        for argument in filter(str.strip, _NEXT_NAME.split(entry.strip()) if several_in_one else [entry]):
            name, equals, written = (part.strip() for part in argument.partition("="))
            if not equals or not name.isidentifier():
                raise ValueError('a list of "name=value" strings')
            values[name] = literal(written)
    return values


def optimizer_kind(value: Any) -> str:
    """Read `optimizer_type` as the `kind` of `OptimizerSettings`. `KINDS[kind].title` writes it."""
    return kind_key(text(value).strip() or "AdamW")


def optimizer_arguments(value: Any) -> dict[str, Any]:
    """Convert `optimizer_args` to fields of `OptimizerSettings`."""
    try:
        given = named_values(value, several_in_one=True)
        if not isinstance(given.get("betas"), tuple | list | None):
            raise ValueError
    except ValueError:
        raise ValueError('a list such as ["betas=0.9,0.99", "eps=1e-8", "weight_decay=0.01"]') from None
    fields: dict[str, Any] = {}
    for name in given.keys() & {"betas", "eps", "weight_decay"}:
        with suppress(ValueError):  # some classes take None there, and that stays among the further arguments
            one = given[name]
            fields[name] = tuple(map(number, one)) if isinstance(one, tuple | list) else number(one)
    given = {name: float(v) if v in ("inf", "-inf") else v for name, v in given.items() if name not in fields}
    return fields | ({"arguments": tuple(given.items())} if given else {})


def spelled_literals(values: Mapping[str, object]) -> list[str]:
    """Format `optimizer_args`, whose values sd-scripts reads as Python literals."""
    return [
        f"{name}={','.join(map(repr, value)) if isinstance(value, tuple) and len(value) > 1 else repr(value)}"
        for name, value in values.items()
    ]


def spelled(values: Mapping[str, object]) -> list[str]:
    """Format values as `name=value` strings. It is the inverse of `named_values`."""
    return [f"{name}={','.join(map(str, v)) if isinstance(v, tuple) else v}" for name, v in values.items() if v != ()]
