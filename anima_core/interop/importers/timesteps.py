"""Converts other tools' timestep distributions into `NoiseSettings`' keys. Sigma is 1 for pure noise."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ...sampling.flow import TIMESTEPS, shifted
from .table import Table
from .translation import Translation

_POINTS = 200
_LEAST_MASS = 0.01
"""A narrower range would make most draws miss it."""


def uniform(shift: float = 1.0) -> dict[str, Any]:
    if shift == 1:
        return {"timestep_sampling": "uniform"}
    return {"timestep_sampling": "sigma", "discrete_flow_shift": shift}


def logit_normal(scale: float = 1.0, shift: float = 1.0) -> dict[str, Any]:
    """A mean of m is a shift of exp(m)."""
    values = {"timestep_sampling": "sigmoid"} if shift == 1 else {"timestep_sampling": "shift"}
    return (
        values
        | ({} if scale == 1 else {"sigmoid_scale": scale})
        | ({} if shift == 1 else {"discrete_flow_shift": shift})
    )


def between(low: float, high: float) -> dict[str, Any]:
    limits = {"min_timestep": round(low * TIMESTEPS, 2), "max_timestep": round(high * TIMESTEPS, 2)}
    return {key: limit for key, limit in limits.items() if limit not in (0, TIMESTEPS)}


def shift_at(sigma: float, shift: float) -> float:
    return float(shifted(torch.tensor(sigma, dtype=torch.float64), shift))


def shift_for_size(t: Translation, label: str) -> float:
    """Fix the shift that follows the image size at the first resolution: only `flux_shift` varies it here."""
    width, height = t.subsets[0].sizes[0] if t.subsets else (1024, 1024)
    shift = round(math.exp(0.5 + 0.65 * (min(width * height / 16**2, 65536) - 256) / (4096 - 256)), 4)
    t.differs.append(f"{label}: with this distribution, all images get the shift of {width}x{height}, {shift:g}.")
    return shift


def evenly() -> Tensor:
    """Evenly spaced numbers from 0 to 1, in place of uniform draws."""
    return (torch.arange(4000, dtype=torch.float64) + 0.5) / 4000


def set_nearest(
    t: Translation,
    table: Table,
    keys: str,
    sigmas: Tensor,
    weights: Tensor | None = None,
    limits: tuple[float, float] = (0, 1),
) -> None:
    """Set the distribution of ours whose CDF is nearest to that of these weighted sigmas, and report the gap."""
    edges = torch.linspace(*limits, _POINTS + 1, dtype=torch.float64)
    weights = torch.ones_like(sigmas) if weights is None else weights
    wanted = ((sigmas <= edges[:, None]) * weights).sum(1) / weights.sum()
    shifts = (torch.arange(-100, 101) * 0.04).exp()
    scales = torch.arange(4, 61) * 0.05
    centred = edges.logit() - shifts.log()[:, None]
    cdfs = torch.cat([centred.sigmoid()[None], torch.special.ndtr(centred / scales[:, None, None])])
    mass = cdfs[..., -1:] - cdfs[..., :1]
    gaps = ((cdfs - cdfs[..., :1]) / mass.clamp(min=_LEAST_MASS) - wanted).abs().amax(-1)
    row, column = divmod(int(gaps.argmin()), len(shifts))
    shift = round(float(shifts[column]), 3)
    values = logit_normal(round(float(scales[row - 1]), 2), shift) if row else uniform(shift)
    t.set(table, keys, **values, **between(*limits))
    t.differs.append(
        f"{table.labels(keys) or 'The timesteps'}: we lack that timestep distribution, so the run has the nearest "
        f"one. The share of timesteps below any level differs by up to about {float(gaps.min()):.1%}."
    )
