"""`optimizer_type` and `optimizer_args`, to and from the optimizer's settings."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ..base.values import number, text
from ..training.optim.kinds import kind_key
from .literals import named_values


def optimizer_kind(value: Any) -> str:
    """Read `optimizer_type` as the `kind` of `OptimizerSettings`. `KINDS[kind].title` writes it."""
    return kind_key(text(value).strip() or "AdamW")


def optimizer_arguments(value: Any) -> dict[str, Any]:
    """Convert `optimizer_args` to fields of `OptimizerSettings`."""
    try:
        given = named_values(value, several_in_one=True)
        if not isinstance(given.get("betas"), tuple | list | None):
            raise ValueError
    except ValueError:
        raise ValueError('a list such as ["betas=0.9,0.99", "eps=1e-8", "weight_decay=0.01"]') from None
    fields: dict[str, Any] = {}
    for name in given.keys() & {"betas", "eps", "weight_decay"}:
        with suppress(ValueError):  # some classes take None there, and that stays among the further arguments
            one = given[name]
            fields[name] = tuple(map(number, one)) if isinstance(one, tuple | list) else number(one)
    given = {name: float(v) if v in ("inf", "-inf") else v for name, v in given.items() if name not in fields}
    return fields | ({"arguments": tuple(given.items())} if given else {})


def spelled_literals(values: Mapping[str, object]) -> list[str]:
    """Format `optimizer_args`, whose values sd-scripts reads as Python literals."""
    return [
        f"{name}={','.join(map(repr, value)) if isinstance(value, tuple) and len(value) > 1 else repr(value)}"
        for name, value in values.items()
    ]
