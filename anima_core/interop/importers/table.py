"""Reads a config's tables and keeps track of their keys, so that none is dropped in silence."""

from __future__ import annotations

import re
import reprlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ...base.errors import Problems
from ...base.values import Parser, loose_text
from .documents import lower_keys

_SHORT = reprlib.Repr()
_SHORT.maxlevel = 2
_SHORT.maxstring = 80


@dataclass(frozen=True)
class Leftovers:
    """What becomes of the keys that a translator does not read. Each table maps space-separated keys to a reason.

    A lacking or refused key counts only if it is on. Write `key=1` for one whose neutral value is not 0 or empty.
    """

    idle: Mapping[str, str]
    """They do not change what is learned."""
    lacking: Mapping[str, str]
    """They change what is learned, and the run goes without them."""
    refused: Mapping[str, str]
    """They ask for a kind of training that we lack, and the reason is its name."""


def _by_key(rules: Mapping[str, str]) -> dict[str, tuple[str, str]]:
    pairs = ((key.partition("="), reason) for keys, reason in rules.items() for key in keys.split())
    return {name: (neutral, reason) for (name, _, neutral), reason in pairs}


def _is_neutral(value: Any, neutral: str) -> bool:
    if value is None or not neutral:
        return not value or (isinstance(value, str) and value.lower() in ("false", "0"))
    if not isinstance(value, str | int | float):
        return False
    with suppress(ValueError, OverflowError):
        return float(value) == float(neutral)
    return str(value).lower() == neutral


def _listed(labels: Iterable[str]) -> str:
    """List keys by their tables, as in `train.{lr, steps}`. The entries of a list share one name."""
    tables: dict[str, dict[str, None]] = defaultdict(dict)
    for label in labels:
        table, dot, key = re.sub(r"\[\d+\]", "[]", label).rpartition(".")
        tables[table + dot][key] = None
    return ", ".join(
        f"{table}{{{', '.join(keys)}}}" if table and len(keys) > 1 else table + ", ".join(keys)
        for table, keys in tables.items()
    )


class Ledger:
    """The lines of the report, the problems, and the tables that were opened."""

    def __init__(self, tool: str) -> None:
        self.tool = tool
        self.problems = Problems()
        self.carried: list[str] = []
        self.differs: list[str] = []
        self.lacking: list[str] = []
        self.to_do: list[str] = []
        self.idle: dict[str, list[str]] = defaultdict(list)
        self.named: set[str] = set()
        """The labels of the keys that a line of the report names."""
        self.tables: list[Table] = []
        self.replacements: dict[str, str] = {}
        """Marks that the tool replaces in every text."""

    def expanded(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self.expanded(one) if isinstance(one, str) else one for one in value]
        for mark, text in self.replacements.items() if isinstance(value, str) else ():
            value = value.replace(mark, text)
        return value

    def refuse(self, label: str, kind: str) -> None:
        self.problems.add(f"{label} asks for {kind}, which Anima Nodes does not have.")

    def account(self, leftovers: Leftovers) -> list[str]:
        """Account for every key that no line names yet, and return the lines for those without a counterpart."""
        idle, lacking, refused = map(_by_key, (leftovers.idle, leftovers.lacking, leftovers.refused))
        read = list[str]()
        unknown = list[str]()
        off = list[str]()
        for table in self.tables:
            for key, value in table.values.items():
                label = table.label(key)
                rule = refused.get(key) or lacking.get(key)
                if key in table.taken:
                    read += [label] if label not in self.named else []
                elif key in idle:
                    self.idle[idle[key][1]].append(label)
                elif not rule:
                    unknown.append(label)  # its value is never shown, since it may be a secret
                elif _is_neutral(value, rule[0]):
                    off.append(label)
                elif key in refused:
                    self.refuse(label, rule[1])
                else:
                    table.lacks(key, rule[1])
        self.carried += [f"Read for the above: {_listed(read)}."] if read else []
        why_unknown = f"{self.tool} ignores keys that it does not know, but a fork or a newer version may read them"
        return [
            *self.lacking,
            *([f"Unknown: {_listed(unknown)}. {why_unknown}."] if unknown else []),
            *(f"No effect from {_listed(labels)}: {reason}." for reason, labels in self.idle.items() if labels),
            *([f"Off in the config: {_listed(off)}."] if off else []),
        ]


class Table:
    """One table of a config. Keys may be in any letter case, and those that it lacks are looked up in `parent`."""

    def __init__(self, values: object, name: str, ledger: Ledger, parent: Table | None = None) -> None:
        self.values = lower_keys(values)
        self.name = name
        self.parent = parent
        self._ledger = ledger
        self.taken: set[str] = set()
        ledger.tables.append(self)
        if not isinstance(values, dict):
            ledger.problems.require(values is None, f"{name} must be a table of keys and values.")
        elif len(values) > len(self.values):
            keys = [str(key).lower() for key in values]
            twice = next(key for key in keys if keys.count(key) > 1)
            ledger.problems.add(f"{self.label(twice)} is set twice, in different letter cases. Keep one.")

    def label(self, key: str) -> str:
        if key not in self.values and self.parent and self.parent.has(key):
            return self.parent.label(key)
        return f"{self.name}.{key}" if self.name else key

    def labels(self, keys: str) -> str:
        """Name those of the space-separated keys that the config has."""
        return ", ".join(self.label(key) for key in keys.split() if self.has(key))

    def has(self, key: str) -> bool:
        return self.values.get(key) not in (None, "") or bool(self.parent and self.parent.has(key))

    def get(self, key: str, parser: Parser, default: Any = None) -> Any:
        """Parse a key's value. A bad one is recorded as a problem and gives the default, so that reading goes on."""
        self.taken.add(key)
        default = self.parent.get(key, parser, default) if self.parent else default
        if (value := self.values.get(key)) is None or (value == "" and parser is not loose_text):
            return default
        if isinstance(value, str) and (variable := re.search(r"\$\{\w+\}", value)):
            self._ledger.to_do.append(f"{self.label(key)} has {variable[0]}. Write it out: variables are not read.")
        with self._ledger.problems.collecting(f"{self.label(key)}: "):
            try:
                return parser(self._ledger.expanded(value))
            except ValueError as error:
                self._ledger.problems.add(f"{self.label(key)} is {_SHORT.repr(value)}, but must be {error}.")
        return default

    def need(self, key: str, parser: Parser, stand_in: Any) -> Any:
        self._ledger.problems.require(self.has(key), f"it needs {self.label(key)}.")
        return self.get(key, parser, stand_in)

    def _take(self, key: str) -> Any:
        self.taken.add(key)
        self._ledger.named.add(self.label(key))
        return self.values.get(key)

    def table(self, key: str) -> Table:
        return Table(self._take(key), self.label(key), self._ledger)

    def tables(self, key: str, inherit: bool = False) -> list[Table]:
        return tables_of(self._take(key), self.label(key), self._ledger, self if inherit else None)

    def rest(self) -> list[str]:
        return [key for key in self.values if key not in self.taken]

    def lacks(self, key: str, reason: str) -> None:
        """Report a setting that changes what the tool learns, and that the run goes without."""
        self._ledger.lacking.append(f"{self.label(key)} = {_SHORT.repr(self._take(key))} is left out: {reason}.")

    def ignore(self, keys: Iterable[str], reason: str) -> None:
        for key in [key for key in keys if key in self.values]:
            self._take(key)
            self._ledger.idle[reason].append(self.label(key))

    def leave_out(self, reason: str) -> None:
        """Report the whole table as having no effect."""
        self._ledger.tables.remove(self)
        self._ledger.idle[reason].append(self.name.replace("[", " ").replace("]", ""))


def tables_of(entries: object, name: str, ledger: Ledger, parent: Table | None = None) -> list[Table]:
    if not isinstance(entries, list):
        ledger.problems.require(entries is None, f"{name} must be a list of tables.")
        return []
    return [Table(entry, f"{name}[{index}]", ledger, parent) for index, entry in enumerate(entries, 1)]
