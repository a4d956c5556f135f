"""The optimizer's settings, and its learning-rate schedule."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ...base.errors import AnimaError, require, require_choice
from ...runtime.devices import backend_of
from .kinds import KINDS

SCHEDULES = (
    "constant",
    "constant_with_warmup",
    "linear",
    "cosine",
    "cosine_with_restarts",
    "cosine_with_min_lr",
    "polynomial",
)
_READ_BY = {
    "cycles": ("cosine_with_restarts", "cosine_with_min_lr"),
    "min_rate": ("cosine_with_min_lr",),
    "power": ("polynomial",),
}


def _numbers(value: float | Sequence[float]) -> tuple[float, ...]:
    return tuple(value) if isinstance(value, Sequence) else (value,)


@dataclass(frozen=True)
class OptimizerSettings:
    """`betas`, `eps` and `weight_decay` left at None become the defaults of the optimizer's library."""

    learning_rate: float = 2e-6
    betas: Any = None
    eps: Any = None
    weight_decay: Any = None
    max_grad_norm: float = 1.0
    """0 turns clipping off."""
    schedule: str = "constant"
    warmup: float = 0
    """A number of steps, or below 1 a share of the run."""
    kind: str = "adamw"
    arguments: tuple[tuple[str, float], ...] = ()
    """Those that only this kind has."""
    cycles: int = 1
    min_rate: float = 0.0
    """The share of the rate that `cosine_with_min_lr` falls to."""
    power: float = 1.0
    ema_decay: float = 0.0
    """Above 0, the result is this moving average of the weights."""

    def __post_init__(self) -> None:
        require_choice("The optimizer", self.kind, KINDS)
        kind = KINDS[self.kind]
        for name in ("betas", "eps", "weight_decay"):
            usual = getattr(kind, name)
            if getattr(self, name) is None:
                object.__setattr__(self, name, usual)
            count = len(_numbers(usual))
            wanted = f"no {name}" if not count else f"{name} of {count} numbers" if count > 1 else f"one {name}"
            require(len(_numbers(getattr(self, name))) == count, f"{kind.title} takes {wanted}.")
        for name, value in self.arguments:
            known = ", ".join(["weight_decay", *(n for n in ("betas", "eps") if getattr(kind, n)), *kind.arguments])
            require(name in kind.arguments, f"{kind.title} has no argument {name!r} here. It takes {known}.")
            is_flag = kind.arguments[name] is bool
            fits = isinstance(value, bool) == is_flag and isinstance(value, int | float)
            require(fits, f"{kind.title}'s {name} must be {'True or False' if is_flag else 'a number'}, not {value!r}.")
        object.__setattr__(self, "arguments", tuple(sorted((n, kind.arguments[n](v)) for n, v in self.arguments)))
        require(all(0 <= beta < 1 for beta in self.betas), f"Betas must be from 0 to below 1, not {self.betas}.")
        require(all(eps > 0 for eps in _numbers(self.eps)), f"eps must be above 0, not {self.eps}.")
        for name in ("learning_rate", "weight_decay", "max_grad_norm", "warmup"):
            require(getattr(self, name) >= 0, f"{name} must be 0 or more, not {getattr(self, name)}.")
        require_choice("The schedule (lr_scheduler)", self.schedule, SCHEDULES)
        unread = self.idle_settings()
        require(self.cycles >= 1 or "cycles" in unread, f"The number of cycles must be at least 1, not {self.cycles}.")
        require(self.power > 0 or "power" in unread, f"The schedule's power must be above 0, not {self.power}.")
        require(0 <= self.min_rate <= 1, f"lr_scheduler_min_lr_ratio must be from 0 to 1, not {self.min_rate}.")
        require(0 <= self.ema_decay < 1, f"ema_decay must be from 0 to below 1, not {self.ema_decay}.")
        require(not self.is_schedule_free or self.betas[0] > 0, f"{kind.title} needs a first beta above 0.")

    @property
    def is_schedule_free(self) -> bool:
        return self.kind == "adamwschedulefree"

    @property
    def sets_own_rate(self) -> bool:
        """Adafactor does unless it is told not to, in sd-scripts too."""
        given = dict(self.arguments)
        return self.kind == "adafactor" and bool(given.get("relative_step", True) or given.get("warmup_init"))

    def idle_settings(self) -> list[str]:
        """The settings that were changed from their defaults, but that these choices never read."""
        unscheduled = self.is_schedule_free or self.sets_own_rate
        unread = [name for name, readers in _READ_BY.items() if unscheduled or self.schedule not in readers]
        unread += ["schedule"] * (unscheduled and self.schedule != "constant_with_warmup")
        unread += ["learning_rate", "warmup"] * self.sets_own_rate
        return [name for name in unread if getattr(self, name) != getattr(OptimizerSettings, name)]

    def rate_at(self, step: int, total: int) -> float:
        """The learning rate for a step, counted from 0."""
        warmup = int(self.warmup * total if self.warmup < 1 else self.warmup)
        if step < warmup:
            return self.learning_rate * (step + 1) / (warmup + 1)
        done, length = step - warmup, max(total - warmup, 1)
        if self.is_schedule_free or self.schedule.startswith("constant"):
            return self.learning_rate
        if self.schedule in ("linear", "polynomial"):
            return self.learning_rate * (1 - done / length) ** (self.power if self.schedule == "polynomial" else 1)
        turns = {"cosine_with_restarts": done * self.cycles % length, "cosine_with_min_lr": done * self.cycles}
        wave = (1 + math.cos(math.pi * (turns.get(self.schedule, done) / length))) / 2
        min_rate = self.min_rate if self.schedule == "cosine_with_min_lr" else 0
        return self.learning_rate * (min_rate + (1 - min_rate) * wave)

    def build(self, parameters: Sequence[nn.Parameter] | Sequence[dict[str, Any]]) -> torch.optim.Optimizer:
        """Takes parameters or groups of them."""
        kind, first = KINDS[self.kind], parameters[0]
        options: dict[str, Any] = {"lr": self.learning_rate, "weight_decay": self.weight_decay, **dict(self.arguments)}
        options |= {name: getattr(self, name) for name in ("betas", "eps") if getattr(kind, name)}
        if self.kind == "adamw":
            parameter = first["params"][0] if isinstance(first, dict) else first
            options["fused"] = backend_of(parameter.device).has_fused_adamw or None
        if self.sets_own_rate:
            options |= {"lr": None, "relative_step": True}
        try:
            optimizer = kind.load()(parameters, **options)
        except (ValueError, TypeError, AssertionError) as error:
            raise AnimaError(f"{kind.title} refuses its settings: {error}") from error
        if self.is_schedule_free:
            optimizer.train()
        return optimizer
