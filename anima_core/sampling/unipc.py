"""Second-order UniPC: each step is predicted, and then corrected with the model's output at its end."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..base.callbacks import QUIET, SAMPLING, Observer, stop_if_asked
from .euler import SampleSettings, Velocity
from .flow import TIMESTEPS, shifted

_MAX_SIGMA = 0.999


def unipc_sigmas(settings: SampleSettings) -> Tensor:
    """Return the sigmas, down to 0. A denoise below 1 keeps the end of a longer schedule, and 0 keeps no step."""
    if settings.denoise == 0:
        return torch.zeros(1)
    left = torch.arange(settings.steps, -1, -1, dtype=torch.float64)
    return shifted(left * _MAX_SIGMA / int(settings.steps / settings.denoise), settings.shift).float()


def _log_ratio(sigma: float) -> float:
    sigma = min(sigma, 1 - 1e-9)
    return math.log((1 - sigma) / sigma)


def unipc(velocity: Velocity, x: Tensor, sigmas: Tensor, observer: Observer = QUIET) -> Tensor:
    """Integrate `x` from the first sigma to 0. The model runs once a step, at integer timesteps."""
    levels: list[float] = sigmas.tolist()
    steps = len(levels) - 1
    if not steps:
        return x
    whole = ((sigmas.cpu().double() * TIMESTEPS).floor() / TIMESTEPS).float().to(x.device)

    def clean(x: Tensor, step: int) -> Tensor:
        stop_if_asked(observer)
        guess = x - levels[step] * velocity(x, whole[step].expand(len(x)))
        observer.progress(SAMPLING, step + 1, steps)
        return guess

    earlier = now = clean(x, 0)
    for step in range(steps - 1):
        s, t = levels[step : step + 2]
        h = _log_ratio(t) - _log_ratio(s)
        if h <= 0:  # an extreme shift has made two sigmas the same
            earlier = now
            now = clean(x, step + 1)
            continue
        b = math.expm1(-h)
        r = (_log_ratio(levels[step - 1]) - _log_ratio(s)) / h if step else 0
        first_order = (t / s) * x - (1 - t) * b * now
        reach = -(1 - t) * b
        slope = torch.zeros_like(x)
        of_slope = 0.0
        of_change = 0.5
        if r:
            g = -b / h - 1
            b1 = g / b
            b2 = (-2 * g / h - 1) / b
            slope = (earlier - now) / r
            of_slope = (b1 - b2) / (1 - r)
            of_change = b1 - of_slope
        later = clean(first_order + reach * slope / 2, step + 1)
        x = first_order + reach * (of_slope * slope + of_change * (later - now))
        earlier = now
        now = later
    return now  # a first-order step to sigma 0 ends at the model's last guess
