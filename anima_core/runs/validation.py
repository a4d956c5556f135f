"""What a run's validation losses say about it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

Losses = Mapping[int, float]
"""Validation losses by their steps."""
_MARGIN = 1.01
"""A run that has hardly moved yet is as likely to be a little above its start as below."""


def validation_losses(entries: Iterable[dict[str, Any]]) -> dict[int, float]:
    return {e["step"]: e["validation_loss"] for e in entries if isinstance(e.get("validation_loss"), float)}


def best_step(losses: Losses) -> int | None:
    return min((step for step in losses if step), key=losses.__getitem__, default=None)


def is_worse(losses: Losses) -> bool:
    """Whether every later validation loss is clearly above the base model's."""
    best = best_step(losses)
    return bool(best and 0 in losses and losses[best] > losses[0] * _MARGIN)


def verdict(losses: Losses, best_file: str) -> str:
    if not (best := best_step(losses)):
        return ""
    if is_worse(losses):
        return (
            f"This run made the model worse: its validation loss was {losses[0]:.5f} before training, and never under "
            f"{losses[best]:.5f} after. Lower the learning rate, and train again."
        )
    file = f" That checkpoint is {best_file}." if best_file else ""
    return f"The validation loss was lowest at step {best}, with {losses[best]:.5f}.{file}"
