"""The optimizer and its learning-rate schedule."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from ..errors import require, require_choice

SCHEDULES = ("constant", "constant_with_warmup", "linear", "cosine")


@dataclass(frozen=True)
class OptimizerSettings:
    learning_rate: float = 2e-6
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.01
    max_grad_norm: float = 1.0
    """0 turns clipping off."""
    schedule: str = "constant"
    warmup: float = 0
    """A number of steps, or below 1 a share of the run."""

    def __post_init__(self) -> None:
        require(self.learning_rate > 0, f"The learning rate must be above 0, not {self.learning_rate}.")
        require(all(0 <= beta < 1 for beta in self.betas), f"Betas must be from 0 to below 1, not {self.betas}.")
        require(self.eps > 0, f"eps must be above 0, not {self.eps}.")
        for name in ("weight_decay", "max_grad_norm", "warmup"):
            require(getattr(self, name) >= 0, f"{name} must be 0 or more, not {getattr(self, name)}.")
        require_choice("The schedule (lr_scheduler)", self.schedule, SCHEDULES)

    def rate_at(self, step: int, total: int) -> float:
        """The learning rate for a step, counted from 0."""
        warmup = int(self.warmup * total if self.warmup < 1 else self.warmup)
        if step < warmup:
            return self.learning_rate * (step + 1) / (warmup + 1)
        progress = (step - warmup) / max(total - warmup, 1)
        factors = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        return self.learning_rate * factors.get(self.schedule, 1)

    def build(self, parameters: Sequence[nn.Parameter]) -> torch.optim.Optimizer:
        fused = parameters[0].device.type in ("cuda", "cpu")
        return torch.optim.AdamW(parameters, self.learning_rate, self.betas, self.eps, self.weight_decay, fused=fused)
