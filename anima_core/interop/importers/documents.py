"""Reads a config as TOML, JSON or YAML, by its file name."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from ...base.errors import AnimaError, first_line
from ...base.text_file import MAX_BYTES, read_text
from ...base.toml_file import nested_too_deeply, read_toml, require_bounded
from ..guis.tools import names_in

_RUN_FILE_KEYS = ("pretrained_model_name_or_path", "dit", "network_module", "dataset_config", "train_data_dir")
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
_MAX_YAML_BYTES = 500_000
"""PyYAML takes seconds for each megabyte."""


def format_of(path: Path) -> str:
    """The last known suffix counts, since Notepad saves `config.yaml` as `config.yaml.txt`."""
    return next((_FORMATS[suffix.lower()] for suffix in path.suffixes[::-1] if suffix.lower() in _FORMATS), "TOML")


def lower_keys(table: object) -> dict[str, Any]:
    """Return a table with its keys in lower case. Anything else gives an empty one."""
    return {str(key).lower(): value for key, value in table.items()} if isinstance(table, dict) else {}


def has_run_file_keys(document: Mapping[str, Any]) -> bool:
    """Whether it has a key that only run files have, so that another tool's keys in it are mistakes."""
    return not names_in(document).isdisjoint(_RUN_FILE_KEYS)


def _syntax_error(error: Exception, content: str) -> str:
    """Say where the error is, without quoting the line: it may hold a token."""
    if isinstance(error, json.JSONDecodeError):
        problem = error.msg
        line = error.lineno
    elif isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        problem = str(error.problem)
        line = error.problem_mark.line + 1
    else:
        return f"{first_line(error)}."
    lines = "\n".join(content.split("\n")[max(line - 2, 0) : line])  # a parser often stumbles a line late
    hints = _HINTS | (_JSON_HINTS if isinstance(error, json.JSONDecodeError) else _YAML_HINTS)
    return " ".join([f"{problem} (line {line}).", *(hint for mark, hint in hints.items() if re.search(mark, lines))])


def _yaml_children(node: yaml.Node | None) -> Iterable[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return chain.from_iterable(node.value)
    return node.value if isinstance(node, yaml.SequenceNode) else ()


def _parse_yaml(content: str, path: Path) -> Any:
    """Aliases can make a short file huge or endless, so they are followed before any value is built."""
    require_bounded(yaml.compose(content, yaml.SafeLoader), path, _yaml_children, max_values=_MAX_YAML_BYTES)
    return yaml.safe_load(content)


def read_document(path: Path, note: Callable[[str], None]) -> Any:
    if (kind := format_of(path)) == "TOML":
        return read_toml(path, note)
    content, guess = read_text(path, limit=_MAX_YAML_BYTES if kind == "YAML" else MAX_BYTES)
    if guess:
        note(f"{path.name} is not UTF-8, and was read as {guess}.")
    try:
        document = json.loads(content) if kind == "JSON" else _parse_yaml(content, path)
    except RecursionError:
        raise nested_too_deeply(path) from None
    except (yaml.YAMLError, ValueError) as error:
        raise AnimaError(f"{path} is not valid {kind}: {_syntax_error(error, content)}") from None
    require_bounded(document, path)
    return document
