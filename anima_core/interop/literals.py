"""sd-scripts' lists of `name=value` strings. Values are read as literals, and never run."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Mapping
from typing import Any

from ..base.values import text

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


def entries_of(value: Any, several_in_one: bool = False) -> list[str]:
    """List `name=value` strings one by one. `several_in_one` allows several in one string, if no value contains `=`."""
    texts = map(text, value if isinstance(value, list) else [value])
    split = (_NEXT_NAME.split(entry.strip()) if several_in_one else [entry] for entry in texts)
    return [entry for entries in split for entry in entries if entry.strip()]


def named_values(value: Any, several_in_one: bool = False) -> dict[str, Any]:
    """Parse `name=value` strings."""
    values = {}
    for argument in entries_of(value, several_in_one):
        name, equals, written = (part.strip() for part in argument.partition("="))
        if not equals or not name.isidentifier():
            raise ValueError('a list of "name=value" strings')
        values[name] = literal(written)
    return values


def spelled(values: Mapping[str, object]) -> list[str]:
    """Format values as `name=value` strings. It is the inverse of `named_values`."""
    return [f"{name}={','.join(map(str, v)) if isinstance(v, tuple) else v}" for name, v in values.items() if v != ()]
