"""Reads a config as TOML, JSON or YAML, by its file name."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from ...base.errors import AnimaError, first_line
from ...base.text_file import read_text
from ...base.toml_file import read_toml

_FORMATS = {".toml": "TOML", ".json": "JSON", ".jsonc": "JSON", ".yaml": "YAML", ".yml": "YAML"}
_HINTS = {
    r"\\": "Write Windows paths with forward slashes.",
    "\xa0": "Retype its no-break spaces.",
    "“": "Retype its curly quotes.",
    "```": "Delete the ``` lines that were copied with it.",
}
_JSON_HINTS = {
    r",\s*[\]}]": "Delete the comma after the last entry.",
    r"(?m)(^|\s)(//|/\*|#)": "JSON cannot have comments.",
    r"\A\s*\Z": "The file is empty or cut off.",
}
_YAML_HINTS = {"\t": "Indent with spaces, not tabs."}


def format_of(path: Path) -> str:
    """The last known suffix counts, since Notepad saves `config.yaml` as `config.yaml.txt`."""
    return next((_FORMATS[suffix.lower()] for suffix in path.suffixes[::-1] if suffix.lower() in _FORMATS), "TOML")


def lower_keys(table: object) -> dict[str, Any]:
    """Return a table with its keys in lower case. Anything else gives an empty one."""
    return {str(key).lower(): value for key, value in table.items()} if isinstance(table, dict) else {}


def _syntax_error(error: Exception, content: str) -> str:
    """Say where the error is, without quoting the line: it may hold a token."""
    if isinstance(error, json.JSONDecodeError):
        problem, line = error.msg, error.lineno
    elif isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        problem, line = str(error.problem), error.problem_mark.line + 1
    else:
        return f"{first_line(error)}."
    lines = "\n".join(content.split("\n")[max(line - 2, 0) : line])  # a parser often stumbles a line late
    hints = _HINTS | (_JSON_HINTS if isinstance(error, json.JSONDecodeError) else _YAML_HINTS)
    return " ".join([f"{problem} (line {line}).", *(hint for mark, hint in hints.items() if re.search(mark, lines))])


def read_document(path: Path, note: Callable[[str], None]) -> Any:
    if (kind := format_of(path)) == "TOML":
        return read_toml(path, note)
    content, guess = read_text(path)
    if guess:
        note(f"{path.name} is not UTF-8, and was read as {guess}.")
    try:
        return json.loads(content) if kind == "JSON" else yaml.safe_load(content)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise AnimaError(f"{path} is not valid {kind}: {_syntax_error(error, content)}") from None
