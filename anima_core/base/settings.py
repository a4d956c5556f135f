"""Declaring a setting once, as a field of a frozen dataclass.

    @dataclass(frozen=True)
    class SliderSettings(Settings):
        strength: float = setting(1.0, key="slider_strength", gt=0, widget=Widget(max=10))
        '''The field's docstring is its tooltip, and its row in the manual.'''

The range check, the node's widget, the run file's key, the run's identity and the manual all follow from that. A field
with a plain default is a setting too. A field whose type is a dataclass is a group of further settings.
"""

from __future__ import annotations

import ast
import inspect
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cache, cached_property
from itertools import pairwise
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

import pydantic

from . import values
from .errors import AnimaError, require_choice
from .notes import Note
from .values import Parser

_PARSERS = {bool: values.flag, int: values.integer, float: values.number, str: values.text, Path: values.path}


@dataclass(frozen=True)
class Widget:
    """How a node's input differs from its setting. Whatever is left out follows from the setting."""

    name: str = ""
    min: float | None = None
    max: float | None = None
    step: float = 0.01
    default: Any = None
    type: Any = None
    choices: Collection[str] = ()
    parse: Parser | None = None
    note: str = ""
    """Added to the help text, for what holds only in the node."""
    node: str = ""
    """The node that has the input, if that is not the group's own."""
    custom: bool = False
    """The node defines and reads the input itself, for example because it stands for two settings."""


@dataclass(frozen=True)
class Setting:
    """A field's declaration. `settings_of` fills in the last four attributes from the field."""

    key: str = ""
    """Its name in run files and dataset files. Empty means the field's name."""
    in_network_args: bool = False
    """The key is an entry of `network_args`, and not a key of the run file itself."""
    custom_key: bool = False
    """`interop.run_settings` reads and writes the key itself, for example because it holds several settings."""
    ge: float | None = None
    gt: float | None = None
    le: float | None = None
    lt: float | None = None
    allow_inf: bool = False
    choices: Collection[str] = ()
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Other trainers' names for the choices."""
    parse: Parser | None = None
    """Reads the value from a file, where the type alone does not say how."""
    affects_result: bool = True
    """Whether it counts toward the run's identity, so that changing it starts a new run."""
    is_input: bool = False
    """A path that is read, and so is looked for beside the run file. One that changes the result always is."""
    widget: Widget | None = field(default_factory=Widget)
    name: str = ""
    type: Any = None
    optional: bool = False
    default: Any = None

    @property
    def parser(self) -> Parser:
        """An optional number that must be above 0 reads 0 as None, since front ends write 0 for "not set"."""
        if self.parse or self.choices:
            return self.parse or values.one_of({name: name for name in self.choices} | dict(self.aliases))
        if self.type not in _PARSERS:
            raise TypeError(f"The setting {self.name} needs `parse`, to be read from a file.")
        parse = values.limit if self.allow_inf else _PARSERS[self.type]
        return (lambda value: parse(value) or None) if self.optional and self.gt == 0 else parse

    @property
    def range_text(self) -> str:
        """Such as "at least 1". It is empty if there are no bounds."""
        bounds = {"at least": self.ge, "above": self.gt, "at most": self.le, "below": self.lt}
        parts = [f"{words} {bound}" for words, bound in bounds.items() if bound is not None]
        if self.ge is not None and len(parts) == 2:
            return f"from {self.ge} to {parts[1].removeprefix('at most ')}"
        return "0 or more" if parts == ["at least 0"] else " and ".join(parts)

    @cached_property
    def _bounds(self) -> pydantic.TypeAdapter[float]:
        bounds = pydantic.Field(strict=True, ge=self.ge, gt=self.gt, le=self.le, lt=self.lt)
        return pydantic.TypeAdapter(Annotated[float, bounds])

    def check(self, value: Any, bounds: bool = True) -> None:
        try:
            self._check(value, bounds)
        except AnimaError as error:
            raise AnimaError(Note(str(error), keys=[self.key])) from None

    def _check(self, value: Any, bounds: bool) -> None:
        name = self.widget.name if self.widget and not self.widget.custom else self.key
        label = name if self.custom_key or name == self.key else f"{name} ({self.key})"
        if value is None and (self.optional or self.default is None):
            return
        if self.choices:
            require_choice(label, value, self.choices)
        if isinstance(value, float) and not math.isfinite(value) and not (self.allow_inf and value > 0):
            raise AnimaError(f"{label} must be a finite number, not {value}.")
        if bounds and self.range_text:
            try:
                self._bounds.validate_python(value)
            except pydantic.ValidationError:
                raise AnimaError(f"{label} must be {self.range_text}, not {value!r}.") from None


def setting(default: Any, **declaration: Any) -> Any:
    """Declare a dataclass field. The keywords are `Setting`'s attributes."""
    return field(default=default, metadata={Setting: Setting(**declaration)})


class Settings:
    """Base class for settings dataclasses. It checks each field against its declaration."""

    def __post_init__(self) -> None:
        self._check()

    def _check(self, unbounded: Collection[str] = ()) -> None:
        for declared in settings_of(type(self)):
            declared.check(getattr(self, declared.name), declared.name not in unbounded)


@cache
def _fields_of(cls: type) -> tuple[Setting, ...]:
    hints = get_type_hints(cls)
    found = []
    for one in fields(cls):
        hint = hints[one.name]
        declared = one.metadata.get(Setting, Setting())
        types = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
        widget = declared.widget and replace(declared.widget, name=declared.widget.name or one.name)
        named = replace(declared, name=one.name, key=declared.key or one.name, widget=widget)
        found.append(replace(named, type=types[0], optional=NoneType in types, default=one.default))
    return tuple(found)


def settings_of(cls: type) -> list[Setting]:
    """List a dataclass's own settings, without its groups."""
    return [declared for declared in _fields_of(cls) if not is_dataclass(declared.type)]


def groups_of(cls: type) -> list[Setting]:
    """List the fields that hold groups. One whose default is None is off until one of its keys is set."""
    return [declared for declared in _fields_of(cls) if is_dataclass(declared.type)]


def walk(name: str, settings: Any) -> Iterator[tuple[str, Any, bool]]:
    """Yield `(name, group, is off by default)` for a settings class or object and all groups in it, breadth first."""
    queue = [(name, settings, False)]
    for name, group, is_off_by_default in queue:
        yield name, group, is_off_by_default
        for inner in groups_of(group if isinstance(group, type) else type(group)):
            if (value := inner.type if isinstance(group, type) else getattr(group, inner.name)) is not None:
                queue.append((inner.name, value, inner.default is None))


@cache
def help_texts(cls: type) -> dict[str, str]:
    """Read each field's docstring from the source, since Python does not keep them."""
    texts = {}
    for owner in filter(is_dataclass, reversed(cls.__mro__)):
        definition: Any = ast.parse(inspect.getsource(owner)).body[0]
        for before, statement in pairwise(definition.body):
            if isinstance(before, ast.AnnAssign) and isinstance(statement, ast.Expr):
                texts[ast.unparse(before.target)] = " ".join(ast.literal_eval(statement.value).split())
    return texts
