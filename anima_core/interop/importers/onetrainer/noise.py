"""OneTrainer's timestep distributions and losses."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ....base.values import choice, fraction, loose_flag, non_negative, positive, small_number
from ....sampling.flow import shifted
from .. import timesteps
from ..optimizers import note_loss_scale, set_huber
from ..table import Table
from ..translation import Translation

_DISTRIBUTIONS = "uniform logit_normal heavy_tail beta cos_map sigmoid inverted_parabola"
_KEYS = (
    "timestep_distribution noising_weight noising_bias timestep_shift dynamic_timestep_shifting "
    "min_noising_strength max_noising_strength"
)
_LOSSES = {"mse_strength": 1.0, "mae_strength": 0.0, "log_cosh_strength": 0.0, "huber_strength": 0.0}


def _unshifted(name: str, weight: float, bias: float, shift: float) -> tuple[Tensor, Tensor | None]:
    """Return the distribution from 0 to 1 as points, with their weights if those differ."""
    u = timesteps.evenly()
    if name == "logit_normal":
        return torch.sigmoid(bias + (weight + 1) * torch.special.ndtri(u)), None
    if name == "heavy_tail":
        return u + weight * (torch.cos(math.pi * u / 2) ** 2 - 1 + u), None
    if name == "beta":
        return u, torch.softmax((max(weight, 1e-4) - 1) * u.log() + (max(bias, 1e-4) - 1) * (1 - u).log(), 0)
    if name == "cos_map":
        return u, 1 / (u**2 + (1 - u) ** 2)
    if name == "sigmoid":  # OneTrainer takes the shift out of this one's argument a second time
        return u, torch.sigmoid(weight * (shifted(u, 1 / shift) - bias - 0.5)) + 1e-30
    return u, (2 - weight * (u - bias - 0.5) ** 2).clamp(min=1e-30)


def set_timesteps(t: Translation, config: Table) -> None:
    name = config.get("timestep_distribution", choice(_DISTRIBUTIONS), "uniform")
    weight, bias = (config.get(key, small_number, 0.0) for key in ("noising_weight", "noising_bias"))
    low, high = config.get("min_noising_strength", fraction, 0), config.get("max_noising_strength", fraction, 1)
    if low >= high:
        return t.problems.add("min_noising_strength must be below max_noising_strength.")
    shift = config.get("timestep_shift", positive, 1.0)
    is_whole = (low, high) == (0, 1)
    if config.get("dynamic_timestep_shifting", loose_flag):
        if name == "logit_normal" and is_whole and not bias:
            return t.set(config, _KEYS, **timesteps.logit_normal(weight + 1) | {"timestep_sampling": "flux_shift"})
        shift = timesteps.shift_for_size(t, "dynamic_timestep_shifting")
    limits = timesteps.shift_at(low, shift), timesteps.shift_at(high, shift)
    if name == "uniform" or (name in ("heavy_tail", "sigmoid", "inverted_parabola") and is_whole and not weight):
        return t.set(config, _KEYS, **timesteps.uniform(shift), **timesteps.between(*limits))
    if name == "logit_normal" and is_whole:
        return t.set(config, _KEYS, **timesteps.logit_normal(weight + 1, shift * math.exp(bias)))
    if name == "heavy_tail" and is_whole:
        mode = {"weighting_scheme": "mode", "mode_scale": weight, "discrete_flow_shift": shift}
        return t.set(config, _KEYS, timestep_sampling="sigma", **mode)
    points, weights = _unshifted(name, weight, bias, shift)
    if name in ("logit_normal", "heavy_tail", "beta"):
        sigmas = shifted(low + (high - low) * points, shift)
    else:
        sigmas = low + (high - low) * shifted(points, shift)
        limits = (low, high)
    timesteps.set_nearest(t, config, _KEYS, sigmas, weights, limits)


def set_loss(t: Translation, config: Table, scale: float) -> None:
    """`scale` is the factor of `loss_scaler`."""
    strengths = {key: config.get(key, non_negative, default) for key, default in _LOSSES.items()}
    strongest = max(strengths, key=strengths.__getitem__)
    delta = config.get("huber_delta", positive, 1.0)
    t.problems.require(strengths[strongest], f"one of {', '.join(_LOSSES)} must be above 0.")
    if strongest in ("mse_strength", "mae_strength"):
        t.set(config, strongest, loss_type="l2" if strongest == "mse_strength" else "l1")
    else:
        set_huber(t, config, strongest, "huber", delta if strongest == "huber_strength" else 1.0)
    for key in (key for key, strength in strengths.items() if strength and key != strongest):
        t.lacking.append(f"{key} = {strengths[key]:g} is left out: a run has one loss, and takes the strongest.")
    note_loss_scale(t, f"{strongest} with loss_scaler", strengths[strongest] * scale)
    if t.carry_if_on(config, "masked_training", "masked_loss", loose_flag):
        outside, share = (config.get(key, non_negative, 0.1) for key in ("unmasked_weight", "unmasked_probability"))
        if outside or share:
            t.differs.append(
                f"Masks always apply, and their black areas are not trained. OneTrainer gives those the "
                f"unmasked_weight {outside:g}, and ignores the mask with the unmasked_probability {share:g}."
            )
        for key in ("normalize_masked_area_loss", "masked_prior_preservation_weight"):
            if config.values.get(key):
                config.lacks(key, "a mask only weights the loss")
