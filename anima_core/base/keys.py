"""Key tables for run files and dataset files. Each key is honoured, noted as having no effect, or refused."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .errors import Problems, require
from .settings import settings_of, walk
from .values import Parser, parsed, unknown_key


class Field(NamedTuple):
    """Where a key's value goes: into the field `name` of the settings object called `group`."""

    group: str
    name: str
    parser: Parser


@dataclass(frozen=True)
class Keys:
    fields: Mapping[str, Field]
    idle: Mapping[str, str]
    """Maps space-separated keys to the reason why they have no effect here."""
    unsupported: Mapping[str, object]
    """Maps each refused key to a value that is accepted anyway. False, 0 and empty values always are."""
    reasons: Mapping[str, str] = field(default_factory=dict)
    """Why an unsupported key cannot be honoured."""

    def why_idle(self) -> dict[str, str]:
        return {key: reason for keys, reason in self.idle.items() for key in keys.split()}


def declared_keys(group: str, cls: type, in_network_args: bool = False) -> dict[str, Field]:
    """Collect the keys that a settings class and the groups in it declare."""
    found: dict[str, Field] = {}
    for name, owner, _ in walk(group, cls):
        for declared in settings_of(owner):
            if declared.in_network_args == in_network_args and not declared.custom_key:
                found = joined(found, {declared.key: Field(name, declared.name, declared.parser)})
    return found


def joined(first: Mapping[str, Field], second: Mapping[str, Field]) -> dict[str, Field]:
    if taken := first.keys() & second.keys():
        raise TypeError(f"Two settings have the key {min(taken)}. Declare another `key` for the new one.")
    return {**first, **second}


def gather(
    values: Mapping[str, Any], keys: Keys, note: Callable[[str], None], problems: Problems | None = None
) -> dict[str, dict[str, Any]]:
    """Sort a file's values into keyword arguments for each group. Without `problems`, it raises all that it finds."""
    groups: dict[str, dict[str, Any]] = defaultdict(dict)
    why_idle, idle, found = keys.why_idle(), defaultdict(list), problems or Problems()
    for key, value in values.items():
        with found.collecting():
            if key in keys.fields:
                group, name, parser = keys.fields[key]
                if value != "":
                    groups[group][name] = parsed(key, value, parser)
            elif key in why_idle:
                idle[why_idle[key]].append(key)
            elif key in keys.unsupported:
                why = f": {keys.reasons[key]}" if key in keys.reasons else ""
                shown = key if key.endswith(("_key", "_token")) else f"{key} = {value!r}"
                require(not value or value == keys.unsupported[key], f"{shown} is not supported{why}. Remove it.")
            else:
                raise unknown_key(key, {*keys.fields, *why_idle, *keys.unsupported})
    if problems is None:
        found.raise_any()
    for reason, names in idle.items():
        note(f"No effect from {', '.join(names)}: {reason}.")
    return groups


def spell(keys: Keys, groups: Mapping[str, object]) -> dict[str, Any]:
    """List the given groups' values by their keys. It is the inverse of `gather`."""
    return {key: getattr(groups[f.group], f.name) for key, f in keys.fields.items() if groups.get(f.group) is not None}
