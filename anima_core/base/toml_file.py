"""Reads and writes the TOML of run files and dataset files, and reads their JSON."""

from __future__ import annotations

import json
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

from .errors import AnimaError, ManyProblems, require
from .paths import readable
from .text_file import MAX_BYTES, read_text

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_DEPTH = 100
_KEY_PART = r"""[A-Za-z0-9_-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*'"""
_LONG_KEY = re.compile(rf"(?:\.[ \t]*(?:{_KEY_PART})[ \t]*){{{MAX_DEPTH}}}")
"""tomllib's time and memory grow with the square of a dotted key's length."""


def nested_too_deeply(name: object) -> AnimaError:
    return AnimaError(f"{name} is nested too deeply: the limit is {MAX_DEPTH} levels.")


def _children(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list) else ()


def require_bounded(
    document: Any, name: object, children: Callable[[Any], Iterable[Any]] = _children, max_values: int = MAX_BYTES
) -> None:
    """Refuse a document that is too deep for code that recurses, or too large once its references are followed."""
    level = [document]
    left = max_values
    for _ in range(MAX_DEPTH):
        level = list(islice(chain.from_iterable(map(children, level)), left + 1))
        left -= len(level)
        require(left >= 0, f"{name} expands to over {max_values:,} values, far more than a config has.")
    if level:
        raise nested_too_deeply(name)


def _hint(content: str, message: str) -> str:
    """Suggest a fix for a syntax error. The line is quoted with `repr`, which shows invisible characters."""
    place = re.search(r"at line (\d+)", message)
    if not place:
        return ""
    line = content.split("\n")[int(place[1]) - 1]
    if re.search(r'"[^"]*\\', line):
        return " Put Windows paths in 'single quotes'."
    return f" The line is {line[:80]!r}." + (" Retype its no-break spaces." if "\xa0" in line else "")


def parse_toml(content: str, name: object) -> dict[str, Any]:
    require(not _LONG_KEY.search(content), f"{name} is nested too deeply: a key has over {MAX_DEPTH} dotted parts.")
    try:
        document = tomllib.loads(content)
    except tomllib.TOMLDecodeError as error:
        raise AnimaError(f"{name} is not valid TOML: {error}.{_hint(content, str(error))}") from error
    except (RecursionError, ValueError):
        raise AnimaError(f"{name} is nested too deeply, or holds an impossibly long number.") from None
    require_bounded(document, name)
    return document


def _content(path: Path, note: Callable[[str], None]) -> str:
    content, guess = read_text(path)
    if guess:
        note(f"{path.name} is not UTF-8, and was read as {guess}.")
    return content


def read_toml(path: Path, note: Callable[[str], None]) -> dict[str, Any]:
    return parse_toml(_content(path, note), path)


def parse_json(content: str, name: object) -> Any:
    try:
        document = json.loads(content)
    except RecursionError:
        raise nested_too_deeply(name) from None
    except ValueError as error:
        raise AnimaError(f"{name} is not valid JSON: {error}.") from None
    require_bounded(document, name)
    return document


def read_json(path: Path, note: Callable[[str], None]) -> Any:
    return parse_json(_content(path, note), path)


Spell = Callable[[Path], str]


def absolute(path: Path) -> str:
    return readable(path.absolute().as_posix())


def toml_lines(values: Mapping[str, object], spell_path: Spell = absolute) -> list[str]:
    """One line for each value that is not None."""

    def formatted(value: object) -> str:
        return "inf" if value == math.inf else json.dumps(value, ensure_ascii=False, default=spell_path)

    lines = (f"{key} = {formatted(value)}" for key, value in values.items() if value is not None)
    return [line.replace("\x7f", "\\u007f") for line in lines]


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Prefix any `AnimaError` with the file's path."""
    try:
        yield
    except ManyProblems as error:
        raise ManyProblems(error.problems, f"{path}: {error.where}" if error.where else path) from error
    except AnimaError as error:
        raise AnimaError(error.notes[0].prefixed(f"{path}: ")) from error
