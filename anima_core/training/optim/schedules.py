"""Learning-rate schedules. Those that transformers has are the same here after the warm-up."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .settings import OptimizerSettings

SCHEDULES = (
    "constant",
    "constant_with_warmup",
    "linear",
    "cosine",
    "cosine_with_restarts",
    "cosine_with_min_lr",
    "polynomial",
    "inverse_sqrt",
    "warmup_stable_decay",
    "cosine_annealing",
    "rex",
)
_ANNEALING = ("cosine_annealing", "rex")
_TO_A_MINIMUM = ("cosine_with_min_lr", "warmup_stable_decay", *_ANNEALING)
READ_BY = {
    "cycles": ("cosine_with_restarts", *_TO_A_MINIMUM),
    "min_rate": _TO_A_MINIMUM,
    "power": ("polynomial",),
    "decay_steps": ("warmup_stable_decay",),
    "cycle_decay": _ANNEALING,
    "timescale": ("inverse_sqrt",),
}
"""The schedules that read each setting."""
REX_D = 0.9
_USUAL_TIMESCALE = 10_000


def _steps(amount: float, total: int) -> int:
    return int(amount * total if amount < 1 else amount)


def _wave(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


def _annealed(s: OptimizerSettings, step: int, total: int) -> float:
    """Each cycle has its share of the warm-up. The last one takes the steps that are left over."""
    length = max(total // s.cycles, 1)
    warmup = _steps(s.warmup, total) // s.cycles
    cycle = min(step // length, s.cycles - 1)
    done = step - cycle * length
    peak = max(s.cycle_decay**cycle, s.min_rate)
    if done < warmup:
        height = (done + 1) / (warmup + 1)
    else:
        left = max(1 - (done - warmup) / max(length - warmup, 1), 0)
        height = left / (1 - REX_D + REX_D * left) if s.schedule == "rex" else _wave(1 - left)
    return s.min_rate + (peak - s.min_rate) * height


def scheduled_rate(s: OptimizerSettings, step: int, total: int) -> float:
    """Compute the learning rate for a step, counted from 0."""
    schedule = "constant" if s.is_schedule_free else s.schedule
    rate = s.learning_rate
    warmup = _steps(s.warmup, total)
    if schedule in _ANNEALING:
        return rate * _annealed(s, step, total)
    if step < warmup:
        return rate * (step + 1) / (warmup + 1)
    done = step - warmup
    length = max(total - warmup, 1)
    if schedule == "warmup_stable_decay":
        stable = max(length - _steps(s.decay_steps, total), 0)
        done = max(done - stable, 0)
        length = max(length - stable, 1)
    if schedule.startswith("constant"):
        return rate
    if schedule == "inverse_sqrt":
        return rate / math.sqrt(1 + done / (s.timescale or warmup or _USUAL_TIMESCALE))
    if schedule in ("linear", "polynomial"):
        return rate * (1 - done / length) ** (s.power if schedule == "polynomial" else 1)
    if schedule in _TO_A_MINIMUM:
        return rate * (s.min_rate + (1 - s.min_rate) * _wave(done * s.cycles / length))
    return rate * _wave((done * s.cycles % length if schedule == "cosine_with_restarts" else done) / length)
