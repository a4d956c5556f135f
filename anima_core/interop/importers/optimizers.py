"""Converts other tools' optimizers and loss functions."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ...training.optim.kinds import KINDS, Kind
from ..arguments import spelled
from ..run_keys import RUN_KEYS
from .parsers import words
from .table import Table
from .translation import Translation

_ADAMW_RATES = {"adapter": (1e-5, 1e-4, 1e-3), "fine-tune": (1e-6, 1e-5, 1e-4)}
"""The lowest, the usual and the highest rate."""


def _kind(name: str) -> Kind | None:
    with suppress(ValueError):
        return KINDS[RUN_KEYS.fields["optimizer_type"].parser(name)]
    return None


def _size(value: Any) -> int:
    return len(value) if isinstance(value, tuple) else 1


def _takes(kind: Kind, name: str, value: Any) -> bool:
    if name in ("betas", "eps"):
        return _size(getattr(kind, name)) == _size(value)
    return name == "weight_decay" or name in kind.arguments


def set_optimizer(t: Translation, table: Table, key: str, names: str, arguments: Mapping[str, Any]) -> bool:
    """Set the first of the space-separated `names` that we have, or else AdamW. Returns whether it is one of them.

    A name after `~` is a stand-in: the same method in another implementation. Set the learning rate first.
    """
    theirs = f"{table.label(key)} = {table.get(key, words, 'its default')}"
    name = next((name for name in names.split() if _kind(name.lstrip("~"))), "")
    kind = _kind(name.lstrip("~")) or KINDS["adamw"]
    if not name:
        least, usual, most = _ADAMW_RATES["adapter" if t.is_adapter else "fine-tune"]
        rate = t.values.get("learning_rate", 0)
        t.values["learning_rate"] = rate if least <= rate <= most else usual
        t.to_do.append(
            f"{theirs} is an optimizer that we lack, so the run has AdamW with learning_rate = "
            f"{t.values['learning_rate']:g}. Check that rate, since it does not transfer between optimizers."
        )
    elif name.startswith("~"):
        t.differs.append(f"{theirs} became {kind.title}, without that variant's own features.")
    given = {name: value for name, value in arguments.items() if value is not None}
    passed = {n: value for n, value in given.items() if _takes(kind, n, value) and (name or n == "weight_decay")}
    t.set(table, key, optimizer_type=kind.title, optimizer_args=spelled(passed) or None)
    if left_out := [name for name in given if name not in passed]:
        t.lacking.append(f"The optimizer's {', '.join(left_out)}: not passed on to {kind.title}.")
    return bool(name)


def set_huber(t: Translation, table: Table, keys: str, loss_type: str, threshold: float) -> None:
    t.set(table, keys, loss_type=loss_type, huber_schedule="constant", huber_c=threshold)
    t.differs.append(f"loss_type = {loss_type} is the smooth pseudo-Huber loss, and about twice {t.tool}'s in size.")


def note_loss_scale(t: Translation, cause: str, scale: float) -> None:
    if scale != 1:
        t.differs.append(
            f"{cause} makes {t.tool}'s gradients {scale:g} times ours. Adam and its kin take the same steps for that, "
            "but gradient clipping sets in at another point."
        )
