"""Key tables for run files and dataset files. Each key is honoured, noted as having no effect, or refused."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from .errors import AnimaError, Problems
from .notes import Kind, Note, as_note, no_effect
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
    """Why an unsupported key cannot be honoured, and what to write instead."""
    removable: Collection[str] = ()
    """The unsupported keys that do not change what is learned."""
    hints: Mapping[str, str] = field(default_factory=dict)
    """What to write for keys that people expect, and that are not here."""

    @cached_property
    def known(self) -> frozenset[str]:
        return frozenset({*self.fields, *self.why_idle(), *self.unsupported})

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


def unsupported(key: str, value: object, reason: str, removable: bool = False) -> AnimaError:
    shown = key if key.endswith(("_key", "_token")) else f"{key} = {value!r}"
    advice = "Remove it." if removable else "The run would learn something else without it."
    return AnimaError(Note(f"{shown} is not supported: {reason}. {advice}", keys=[key]))


def gather(
    values: Mapping[str, Any], keys: Keys, note: Callable[[str], None], problems: Problems | None = None
) -> dict[str, dict[str, Any]]:
    """Sort a file's values into keyword arguments for each group. Without `problems`, it raises all that it finds."""
    groups: dict[str, dict[str, Any]] = defaultdict(dict)
    why_idle = keys.why_idle()
    idle = defaultdict(list)
    found = problems or Problems()
    for key, value in values.items():
        with found.collecting():
            if key in keys.fields:
                group, name, parser = keys.fields[key]
                if value != "":
                    groups[group][name] = parsed(key, value, parser)
            elif key in why_idle:
                idle[why_idle[key]].append(key)
            elif key not in keys.unsupported:
                raise unknown_key(key, keys.known, keys.hints)
            elif value and value != keys.unsupported[key]:
                raise unsupported(key, value, keys.reasons.get(key, "it is not implemented"), key in keys.removable)
    if problems is None:
        found.raise_any()
    note_idle(idle, note)
    return groups


def note_idle(keys_by_reason: Mapping[str, Collection[str]], note: Callable[[str], None]) -> None:
    for reason, names in keys_by_reason.items():
        if names:
            note(no_effect(names, reason))


def note_merged(messages: Iterable[str], note: Callable[[str], None]) -> None:
    """Pass on notes, with one for all keys that are idle for the same reason. The others come first."""
    idle = defaultdict[str, dict[str, None]](dict)
    for message in map(as_note, dict.fromkeys(messages)):
        if message.kind is Kind.NO_EFFECT:
            idle[message.cause] |= dict.fromkeys(message.keys)
        else:
            note(message)
    note_idle(idle, note)


def spell(keys: Keys, groups: Mapping[str, object]) -> dict[str, Any]:
    """List the given groups' values by their keys. It is the inverse of `gather`."""
    return {key: getattr(groups[f.group], f.name) for key, f in keys.fields.items() if groups.get(f.group) is not None}
