"""Converts other tools' optimizers and loss functions."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ...base.errors import MissingPackage
from ...base.values import loose_text
from ...training.optim.kinds import KINDS, Kind
from ...training.optim.loading import takes_argument
from ..literals import spelled
from .table import Table
from .translation import Translation

_ADAMW_RATES = {"adapter": (1e-5, 1e-4, 1e-3), "fine-tune": (1e-6, 1e-5, 1e-4)}
"""The lowest, the usual and the highest rate."""
_SECRET = re.compile("token|_key|password|secret")


def _size(value: Any) -> int:
    return len(value) if isinstance(value, tuple) else 1


def _takes(kind: Kind, name: str, value: Any, is_stand_in: bool) -> bool:
    if name in ("betas", "eps") and (own := getattr(kind, name)) is not None:
        return not is_stand_in or _size(own) == _size(value)
    if name in ("betas", "eps", "weight_decay", *kind.arguments):
        return True
    if is_stand_in or not name.isidentifier() or _SECRET.search(name):
        return False
    try:
        return takes_argument(kind.load(), name)
    except MissingPackage:
        return True


def set_optimizer(t: Translation, table: Table, key: str, ours: str, arguments: Mapping[str, Any]) -> None:
    """Set the optimizer that we call `ours`, or AdamW if there is none. Set the learning rate first.

    A name after `~` is a stand-in: the same method in another implementation.
    """
    theirs = f"{table.label(key)} = {table.get(key, loose_text, 'its default')}"
    name = ours.lstrip("~")
    kind = KINDS.get(name)
    given = {name: value for name, value in arguments.items() if value is not None}
    passed = {n: value for n, value in given.items() if kind and _takes(kind, n, value, name != ours)}
    if not kind:
        least, usual, most = _ADAMW_RATES["adapter" if t.is_adapter else "fine-tune"]
        kind = KINDS["adamw"]
        rate = t.values["learning_rate"]
        t.values["learning_rate"] = rate if least <= rate <= most else usual
        t.lacking.append(f"{theirs} is an optimizer that we lack, so the run has AdamW.")
        t.to_do.append(
            f"Check learning_rate = {t.values['learning_rate']:g}, since the rate of {theirs} may not suit AdamW."
        )
    elif name != ours:
        t.differs.append(f"{theirs} became {kind.title}, without that variant's own features.")
    t.set(table, key, optimizer_type=kind.title, optimizer_args=spelled(passed) or None)
    if left_out := [name for name in given if name not in passed]:
        t.lacking.append(f"These arguments are not passed on to {kind.title}: {', '.join(left_out)}.")


def set_huber(t: Translation, table: Table, keys: str, loss_type: str, threshold: float) -> None:
    t.set(table, keys, loss_type=loss_type, huber_schedule="constant", huber_c=threshold)
    t.differs.append(f"loss_type = {loss_type} is the smooth pseudo-Huber loss, and about twice {t.tool}'s in size.")


def note_loss_scale(t: Translation, cause: str, scale: float) -> None:
    if scale != 1:
        t.differs.append(
            f"{cause} makes {t.tool}'s gradients {scale:g} times ours. Adam and its kin take the same steps for that, "
            "but gradient clipping sets in at another point."
        )
