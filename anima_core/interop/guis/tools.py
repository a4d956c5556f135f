"""What each GUI and fork of sd-scripts writes, read from the TOML files in this folder.

Keys are listed between spaces, and may have `*`. A condition is `key`, which holds if that key is on, `key=value`, or
`[section]`. Of several conditions, one is enough. A key that run files have themselves is changed only by `meanings`.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

from ...base.toml_file import read_toml

Values = dict[str, Any]


@dataclass(frozen=True)
class Tool:
    id: str
    name: str
    recognised_by: str = ""
    """Keys and `[sections]` that only this tool's files have."""
    shared: bool = True
    """Whether its keys are known in any file. `defaults` and `arguments` always need the file to be recognised."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    differences: Sequence[str] = ()
    """What the tool does that no key of its files shows. They are noted for a recognised file."""
    other_training: Mapping[str, str] = field(default_factory=dict)
    """The conditions for each kind of training that is refused by name."""
    other_models: Mapping[str, str] = field(default_factory=dict)
    """The same, for files that name no text encoder of ours."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    renamed_network_args: Mapping[str, str] = field(default_factory=dict)
    meanings: Mapping[str, Mapping[str, Values]] = field(default_factory=dict)
    """For a key and each of its values, the run-file values that say the same."""
    arguments: Sequence[Mapping[str, str]] = ()
    """`keys` that go `into` a list of arguments `when` a condition holds. `theirs:ours` renames one."""
    idle: Mapping[str, str] = field(default_factory=dict)
    """Keys that cannot matter, by the reason."""
    without: Mapping[str, str] = field(default_factory=dict)
    """Keys of refinements that we lack. They leave the data, the loss and the adapter as they are, so are noted."""
    refused: Mapping[str, str] = field(default_factory=dict)
    """Keys that change what is learned in a way that we lack, by the reason."""
    off: Mapping[str, Any] = field(default_factory=dict)
    """The value that turns a key off, where that is not false, 0, empty or "none"."""
    options: Mapping[str, str] = field(default_factory=dict)
    """For a feature's key, the keys that only tune it."""

    def recognises(self, names: Collection[str]) -> bool:
        return any(name in names for name in self.recognised_by.split())

    def is_on(self, key: str, value: Any) -> bool:
        return is_on(value) and value != self.off.get(key)


@cache
def all_tools() -> tuple[Tool, ...]:
    files = sorted(Path(__file__).parent.glob("*.toml"))
    return tuple(Tool(file.stem, **read_toml(file, lambda note: None)) for file in files)


def is_on(value: Any) -> bool:
    return bool(value) and str(value).lower() not in ("none", "false")


def listed(key: str, table: Mapping[str, str]) -> str | None:
    """Find the entry of a table that lists the key."""
    return next((entry for entry, keys in table.items() if any(fnmatchcase(key, one) for one in keys.split())), None)


def holding(conditions: str, values: Mapping[str, Any]) -> str | None:
    """Return the first key that meets one of the conditions. A section is a key in brackets."""
    for name, _, wanted in (condition.partition("=") for condition in conditions.split()):
        for key, value in values.items():
            is_named = key == name or (not name.startswith("[") and fnmatchcase(key, name))
            if is_named and (fnmatchcase(str(value).lower(), wanted) if wanted else is_on(value)):
                return key
    return None


def names_in(document: Mapping[str, Any]) -> set[str]:
    """Collect a file's keys at any depth, and its sections as `[name]`."""
    names = set()
    for key, value in document.items():
        if isinstance(value, dict):
            names |= {f"[{key}]", *names_in(value)}
        else:
            is_tables = isinstance(value, list) and any(isinstance(one, dict) for one in value)
            names.add(f"[{key}]" if is_tables else key)
    return names


def tools_of(document: Mapping[str, Any]) -> list[Tool]:
    """Find the tools that wrote a file. One GUI can drive another's trainer, so there may be two."""
    names = names_in(document)
    return [tool for tool in all_tools() if tool.recognises(names)]
