"""Euler's method on ComfyUI's `simple` schedule."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..base.callbacks import QUIET, SAMPLING, Observer, stop_if_asked
from ..base.errors import require
from .flow import shifted

Velocity = Callable[[Tensor, Tensor], Tensor]
"""Maps fp32 latents and their sigmas to fp32 velocities."""


@dataclass(frozen=True)
class SampleSettings:
    steps: int = 30
    cfg: float = 4.0
    shift: float = 3.0
    denoise: float = 1.0
    seed: int = 0
    cfg_share: float = 1.0
    """CFG is applied on this share of the steps, from the first. The others take half the time."""
    second_order: bool = False
    """Use UniPC, whatever the family's own solver is."""

    def __post_init__(self) -> None:
        require(self.steps >= 1, f"steps must be at least 1, not {self.steps}.")
        require(0 <= self.cfg < float("inf"), f"cfg must be 0 or more, not {self.cfg}.")
        require(0 < self.shift < float("inf"), f"shift must be above 0, not {self.shift}.")
        require(0 <= self.denoise <= 1, f"denoise must be between 0 and 1, not {self.denoise}.")
        require(0 <= self.seed < 2**64, f"seed must be between 0 and 2**64 - 1, not {self.seed}.")

    @property
    def guided_steps(self) -> int:
        return 0 if self.cfg == 1 else round(self.steps * self.cfg_share)

    def sigmas(self) -> Tensor:
        """Return the sigmas, down to 0. A denoise below 1 keeps the end of a longer schedule, and 0 keeps no step."""
        if self.denoise == 0:
            return torch.zeros(1)
        total = int(self.steps / self.denoise)
        ticks = [1000 - int(i * (1000 / total)) for i in range(total - self.steps, total)]
        return shifted(torch.tensor([*ticks, 0]) / 1000, self.shift)


def guided(positive: Velocity, negative: Velocity, cfg: float) -> Velocity:
    if cfg == 1:
        return positive
    return lambda x, sigma: torch.lerp(negative(x, sigma), positive(x, sigma), cfg)


def guided_together(both: Velocity, cfg: float) -> Velocity:
    """Apply CFG in one pass. `both` gets the batch twice, for the positive and then the negative texts."""

    def velocity(x: Tensor, sigma: Tensor) -> Tensor:
        positive, negative = both(torch.cat([x, x]), torch.cat([sigma, sigma])).chunk(2)
        return torch.lerp(negative, positive, cfg)

    return velocity


def in_turn(first: Velocity, steps: int, then: Velocity) -> Velocity:
    """Use `first` for so many steps. A solver runs the model once a step."""
    calls = itertools.count()
    return lambda x, sigma: (first if next(calls) < steps else then)(x, sigma)


def euler(velocity: Velocity, x: Tensor, sigmas: Tensor, observer: Observer = QUIET) -> Tensor:
    """Integrate `x` from the first sigma to the last."""
    sigmas, steps = sigmas.to(x.device), len(sigmas) - 1
    for step in range(steps):
        stop_if_asked(observer)
        x = x + (sigmas[step + 1] - sigmas[step]) * velocity(x, sigmas[step].expand(len(x)))
        observer.progress(SAMPLING, step + 1, steps)
    return x


@dataclass(frozen=True)
class Sampler:
    """A family's schedule and solver, with its defaults for whatever a prompt leaves out."""

    sigmas: Callable[[SampleSettings], Tensor] = SampleSettings.sigmas
    solve: Callable[[Velocity, Tensor, Tensor, Observer], Tensor] = euler
    usual: SampleSettings = SampleSettings()
    negative: str = ""
    size: tuple[int, int] = (1024, 1024)
    frames: int = 1
