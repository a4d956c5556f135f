"""Short ways to write a settings node and its widgets."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from comfy_api.latest import io

from ..anima_core.training.settings import Every

NONE = "none"


def settings_schema(
    name: str, description: str, socket: Any, inputs: list[Any], output: str = "", *, aliases: str
) -> io.Schema:
    """`aliases` are further words to find it by, with commas between them."""
    tooltip = "For the input of the same name."
    return io.Schema(
        node_id=f"Anima{name}Settings",
        display_name=f"Anima {name} Settings",
        category="Anima/training/settings",
        description=description,
        search_aliases=aliases.split(", "),
        inputs=inputs,
        outputs=[socket.Output(display_name=output or name.lower(), tooltip=tooltip)],
    )


def added(*inputs: Any) -> list[Any]:
    """Inputs that came after a node's first release are optional, so that API workflows without them still run."""
    for one in inputs:
        one.optional = True
    return list(inputs)


def number(name: str, default: float, least: float, most: float, tooltip: str, step: float = 0.01) -> Any:
    return io.Float.Input(name, default=default, min=least, max=most, step=step, tooltip=tooltip)


def whole(name: str, default: int, least: int, most: int, tooltip: str) -> Any:
    return io.Int.Input(name, default=default, min=least, max=most, tooltip=tooltip)


def rate(name: str, default: float, least: float, tooltip: str) -> Any:
    return io.Float.Input(name, default=default, min=least, max=1, step=1e-6, round=1e-8, tooltip=tooltip)


def switch(name: str, default: bool, tooltip: str) -> Any:
    return io.Boolean.Input(name, default=default, tooltip=tooltip)


def choice(name: str, options: Iterable[str], tooltip: str, default: str | None = None) -> Any:
    return io.Combo.Input(name, list(options), default=default, tooltip=tooltip)


def words(name: str, tooltip: str, default: str = "", multiline: bool = False) -> Any:
    return io.String.Input(name, default=default, multiline=multiline, dynamic_prompts=False, tooltip=tooltip)


def interval(default: int, unit: str, tooltip: str) -> list[Any]:
    units = choice("unit", ("steps", "epochs"), "An epoch shows every image, as often as it repeats.", unit)
    return [whole("every", default, 0, 10_000_000, tooltip), units]


def every_of(every: int, unit: str) -> dict[str, Any]:
    """`interval`'s values as the fields of an `Every`."""
    return vars(Every(every or None) if unit == "steps" else Every(None, every or None))
