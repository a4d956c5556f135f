"""Helpers for defining widgets, by hand or from declared settings."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from comfy_api.latest import io

from ..anima_core.base.settings import Setting, Widget, help_texts, settings_of
from ..anima_core.base.values import clean_path, lines, listed_lines, parsed
from ..anima_core.training.settings import Every
from . import sockets
from .host import paths

NONE = "none"
SEEDS = ("seed", "noise_seed")
"""Unless told otherwise, the host's page gives a number of these names a random value after each run."""
_SWITCH_OR_AUTO = {"auto": None, "on": True, "off": False}
_UNBOUNDED = 1_000_000
"""The host needs a range for each number, and would assume a narrow one."""


def settings_schema(name: str, description: str, inputs: list[Any], output: str = "", *, aliases: str) -> io.Schema:
    """Define a settings node. `aliases` are comma-separated search terms."""
    tooltip = "For the input of the same name."
    return io.Schema(
        node_id=f"Anima{name.replace(' ', '')}Settings",
        display_name=f"Anima {name} Settings",
        category="Anima/training/settings",
        description=description,
        search_aliases=aliases.split(", "),
        inputs=inputs,
        outputs=[sockets.settings(name).Output(display_name=output or name.lower(), tooltip=tooltip)],
    )


def added(*inputs: Any) -> list[Any]:
    """Make inputs optional. All added after a node's first release are, so that older API workflows still run."""
    for one in inputs:
        one.optional = True
    return list(inputs)


def float_input(name: str, default: float, least: float, most: float, tooltip: str, step: float = 0.01) -> Any:
    return io.Float.Input(name, default=default, min=least, max=most, step=step, tooltip=tooltip)


def int_input(name: str, default: int, least: int, most: int, tooltip: str) -> Any:
    return io.Int.Input(name, default=default, min=least, max=most, tooltip=tooltip)


def rate_input(name: str, default: float, least: float, tooltip: str) -> Any:
    return io.Float.Input(name, default=default, min=least, max=1, step=1e-6, round=1e-8, tooltip=tooltip)


def bool_input(name: str, default: bool, tooltip: str) -> Any:
    return io.Boolean.Input(name, default=default, tooltip=tooltip)


def combo_input(name: str, options: Iterable[str], tooltip: str, default: str | None = None) -> Any:
    return io.Combo.Input(name, list(options), default=default, tooltip=tooltip)


def text_input(name: str, tooltip: str, default: str = "", multiline: bool = False) -> Any:
    return io.String.Input(name, default=default, multiline=multiline, dynamic_prompts=False, tooltip=tooltip)


def interval(default: int, unit: str, tooltip: str) -> list[Any]:
    units = combo_input("unit", ("steps", "epochs"), "An epoch is one pass over the dataset, including repeats.", unit)
    return [int_input("every", default, 0, 10_000_000, tooltip), units]


def every_of(every: int, unit: str) -> dict[str, Any]:
    """Convert `interval`'s inputs to the fields of an `Every`."""
    return vars(Every(every or None) if unit == "steps" else Every(None, every or None))


def _unset(declared: Setting) -> int:
    """The number that stands for None in a widget: 0, or -1 where 0 is a valid value."""
    return -1 if declared.ge == 0 else 0


def _number_input(declared: Setting, widget: Widget, default: Any, tooltip: str) -> Any:
    is_whole = (widget.type or declared.type) is int
    step = 1 if is_whole else widget.step
    above = None if declared.gt is None else round(declared.gt + step, 10)
    below = None if declared.lt is None else round(declared.lt - step, 10)
    unset = _unset(declared) if declared.optional else None
    least: Any = next(bound for bound in (widget.min, unset, declared.ge, above, -_UNBOUNDED) if bound is not None)
    most: Any = next(bound for bound in (widget.max, declared.le, below, _UNBOUNDED) if bound is not None)
    default = unset if default is None else default
    tooltip = tooltip + (" -1 is the default." if unset == -1 else "")
    if is_whole:
        made = int_input(widget.name, default, least, most, tooltip)
        made.control_after_generate = io.ControlAfterGenerate.fixed if widget.name in SEEDS else None
        return made
    return float_input(widget.name, default, least, most, tooltip, step)


def declared_input(cls: type, name: str) -> Any:
    """Make the widget for one field of a settings class."""
    declared = next(one for one in settings_of(cls) if one.name == name)
    widget = declared.widget or Widget(name)
    kind = widget.type or declared.type
    default = declared.default if widget.default is None else widget.default
    tooltip = f"{help_texts(cls)[name]} {widget.note}".strip().replace("`", "")
    if declared.choices:
        return combo_input(widget.name, widget.choices or declared.choices, tooltip, default)
    if kind is bool and declared.optional:
        return combo_input(widget.name, _SWITCH_OR_AUTO, tooltip, {v: k for k, v in _SWITCH_OR_AUTO.items()}[default])
    if kind is bool:
        return bool_input(widget.name, default, tooltip)
    if kind in (int, float):
        return _number_input(declared, widget, default, tooltip)
    return text_input(widget.name, tooltip, str(default or ""), multiline=declared.parse is lines)


def _with_widgets(cls: type) -> list[tuple[Setting, Widget]]:
    return [(one, one.widget) for one in settings_of(cls) if one.widget and not (one.widget.custom or one.widget.node)]


def declared_inputs(*classes: type, required: Iterable[Any] = (), optional: Iterable[Any] = ()) -> list[Any]:
    """List a node's inputs: `required`, then `optional`, then an optional widget for each setting that neither names.

    An entry is an input, or the space-separated names of declared widgets. Saved workflows depend on that order.
    """
    made = {widget.name: declared_input(cls, one.name) for cls in classes for one, widget in _with_widgets(cls)}

    def listed(entries: Iterable[Any]) -> list[Any]:
        groups = (map(made.pop, entry.split()) if isinstance(entry, str) else [entry] for entry in entries)
        return [one for group in groups for one in group]

    return [*listed(required), *added(*listed(optional)), *added(*made.values())]


def _field_value(declared: Setting, widget: Widget, value: Any) -> Any:
    if declared.parse is lines:
        return listed_lines(value)
    if parse := widget.parse or declared.parse:
        return parsed(widget.name, value, parse)
    if declared.type is Path:
        return paths.approved(clean_path(value)) if value.strip() else declared.default
    if declared.optional and declared.type is bool:
        return _SWITCH_OR_AUTO[value]
    return None if declared.optional and value in (_unset(declared), "") else value


def field_values(cls: type, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the values of the widgets that `declared_inputs` made to fields of a settings class."""
    present = ((one, widget) for one, widget in _with_widgets(cls) if widget.name in inputs)
    return {one.name: _field_value(one, widget, inputs[widget.name]) for one, widget in present}


def key_values(cls: type, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Convert them to a dataset file's keys. An empty value leaves its key unset."""
    keys = {declared.name: declared.key for declared in settings_of(cls)}
    values = {keys[name]: "" if value is None else value for name, value in field_values(cls, inputs).items()}
    return {key: str(value) if isinstance(value, Path) else value for key, value in values.items()}


def _widget_value(declared: Setting, widget: Widget, value: Any) -> Any:
    if declared.choices and widget.parse:
        return next((title for title in widget.choices if widget.parse(title) == value), value)
    if declared.optional and declared.type is bool:
        return {meaning: name for name, meaning in _SWITCH_OR_AUTO.items()}[value]
    if value is None:
        return _unset(declared) if (widget.type or declared.type) in (int, float) else ""
    if declared.parse is lines:
        return "\n".join(value)
    if isinstance(value, tuple) and not widget.custom:
        are_rules = all(isinstance(one, tuple) for one in value)
        return ",".join("{}={}".format(*rule) for rule in value) if are_rules else " ".join(map(str, value))
    return value


def widget_values(*groups: Any) -> dict[str, Any]:
    """List the settings that have a widget, on whichever node, by its name. It is the inverse of `field_values`."""
    return {
        one.widget.name: _widget_value(one, one.widget, getattr(group, one.name))
        for group in groups
        for one in settings_of(type(group))
        if one.widget
    }
