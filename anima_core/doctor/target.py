"""What all checks share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..base.callbacks import Observer
from ..runtime.devices import Backend
from .report import Report
from .synthetic import Sizes

Finding = tuple[bool, str]
"""Whether a check passed, and its detail."""
Checks = dict[str, Callable[[], Finding]]

TOLERANCES = {torch.float32: 5e-3, torch.float16: 2e-2, torch.bfloat16: 8e-2}
"""Relative L2 errors. Rounding stays several times below them, and a fault is far above."""


@dataclass(frozen=True)
class Target:
    """The machine that is being checked."""

    backend: Backend
    dtype: torch.dtype
    sizes: Sizes
    report: Report
    observer: Observer

    @property
    def device(self) -> torch.device:
        return self.backend.device


def with_notes(detail: str, notes: list[str]) -> str:
    """Append the sentences that a run would have shown."""
    return f"{detail}. {' '.join(notes)}" if notes else detail


def relative_error(got: Tensor, want: Tensor) -> float:
    """NaN fails every comparison with a tolerance."""
    got = got.detach().float().cpu()
    want = want.detach().float().cpu()
    return float((got - want).norm() / want.norm())
