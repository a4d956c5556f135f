"""ai-toolkit's `train` table: the length, the optimizer, the timesteps and the loss."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ....base.values import argument, choice, fraction, loose_flag, lower_text, natural, non_negative, positive_integer
from ....sampling.flow import TIMESTEPS, shifted
from .. import timesteps
from ..optimizers import note_loss_scale, set_huber, set_optimizer
from ..table import Table
from ..translation import Translation
from .keys import OPTIMIZERS
from .wan import BOUNDARY, scheduler_shift

_SHIFTED = ("shift", "flux_shift", "lumina2_shift")
_FEW_STEPS = ("next_sample", "one_step", "two_step", "four_step", "eight_step")
_TIMESTEP_TYPES = choice(" ".join(("sigmoid", "linear", "weighted", "lognorm_blend", *_SHIFTED, *_FEW_STEPS)))
_TIMESTEP_KEYS = "timestep_type content_or_style"
_SCHEDULES = choice("constant constant_with_warmup cosine cosine_with_restarts linear step")


class _Range(NamedTuple):
    """A part of a timestep distribution, by its quantiles and by its sigmas."""

    bottom: float
    top: float
    low: float
    high: float


def set_length(t: Translation, train: Table) -> int:
    """Set the steps and the batch. Returns how many of ai-toolkit's steps make one of ours."""
    batch = t.carry(train, "batch_size", "train_batch_size", positive_integer, 1)
    within, across = (
        train.get(key, positive_integer, 1) for key in ("gradient_accumulation", "gradient_accumulation_steps")
    )
    t.problems.require(1 in (within, across), "train has both gradient_accumulation and gradient_accumulation_steps.")
    t.set(train, "gradient_accumulation gradient_accumulation_steps", gradient_accumulation_steps=within * across)
    t.set(train, "steps", max_train_steps=max(train.get("steps", positive_integer, 1000) // across, 1))
    note_loss_scale(t, "Summing over gradient_accumulation, where we average,", within)
    if train.get("single_item_batching", loose_flag):
        note_loss_scale(t, "Summing over a batch with single_item_batching, where we average,", batch)
    if across > 1:
        t.differs.append(
            f"With gradient_accumulation_steps, ai-toolkit's steps are batches, so steps and intervals are divided by "
            f"{across}. It updates from the last of those batches, and we from all."
        )
    return int(across)


def _set_schedule(t: Translation, train: Table, per_step: int) -> None:
    name = train.get("lr_scheduler", _SCHEDULES, "constant")
    given = train.table("lr_scheduler_params")
    rate = t.values["learning_rate"]
    factor = 1.0
    schedule = "constant"
    given.ignore(["total_iters", "t_max", "t_0"], "ai-toolkit replaces it with its steps")
    if name.startswith("cosine"):  # its first restart would come after the last step
        floor = given.get("eta_min", non_negative, 0) / rate if rate else 0
        schedule = "cosine_with_min_lr" if floor else "cosine"
        t.set(given, "eta_min", lr_scheduler_min_lr_ratio=floor or None)
    elif name == "constant_with_warmup":
        t.set(given, "num_warmup_steps", lr_warmup_steps=given.get("num_warmup_steps", natural, 1000) // per_step)
    elif name == "constant":
        factor = given.get("factor", fraction, 1.0)
    elif name == "linear":
        start, end = given.get("start_factor", fraction, 1 / 3), given.get("end_factor", fraction, 1.0)
        factor, schedule = (start, "linear") if end < start / 2 else ((start + end) / 2, "constant")
        if end:
            ours = "falls to 0" if schedule == "linear" else "stays at their mean"
            t.differs.append(f"ai-toolkit's linear schedule goes from {start:.3g} to {end:.3g} times lr. Ours {ours}.")
    else:
        train.lacks("lr_scheduler", "the rate is constant instead")
    t.set(train, "lr_scheduler", lr_scheduler=schedule, learning_rate=rate * factor if factor != 1 else None)
    given.ignore(given.rest(), f"the schedule {schedule} has no such option")


def set_training(t: Translation, train: Table, per_step: int) -> None:
    name = train.get("optimizer", lower_text, "adamw")
    given = train.table("optimizer_params")
    rate = train.get("lr", non_negative, 1e-6)
    if name.startswith(("prodigy", "dadapt")) and rate < 0.1:
        t.to_do.append(f"{name} needs a learning_rate near 1. ai-toolkit prints that, but gives its layers {rate:g}.")
    t.set(train, "lr", learning_rate=rate)
    defaults: dict[str, object] = {"eps": 1e-6} if name.startswith(("adam", "adem", "prodigy", "dadapt")) else {}
    defaults |= {"weight_decay": 0} if name in ("adam", "adam8", "adam8bit") else {}
    defaults |= {"relative_step": False, "scale_parameter": False} if name == "adafactor" else {}
    arguments = defaults | {key: given.get(key, argument) for key in given.rest()}
    set_optimizer(t, train, "optimizer", OPTIMIZERS.get(name, ""), arguments)
    _set_schedule(t, train, per_step)
    clip = train.get("max_grad_norm", non_negative, 1.0)
    t.set(train, "max_grad_norm", max_grad_norm=0 if name == "adafactor" else clip)  # it never clips for Adafactor
    ema = train.table("ema_config")
    if ema.get("use_ema", loose_flag):
        t.set(ema, "use_ema ema_decay", ema_decay=ema.get("ema_decay", fraction, 0.999))
        t.differs.append("Our EMA's decay is lower in the first steps, so that early checkpoints do not lag.")
    else:
        ema.ignore(ema.rest(), "the EMA is off")


def _sigmas(kind: str, quantiles: Tensor, shift: float) -> Tensor:
    if kind == "sigmoid":
        return torch.sigmoid(torch.special.ndtri(quantiles))
    if kind != "lognorm_blend":
        return shifted(quantiles, shift)
    even = timesteps.evenly()
    log_normal = torch.exp(0.333 * (torch.special.ndtri(even[2::4]) - 3.15))  # over the usual largest of 750 draws
    return torch.cat([(1 - log_normal).clamp(min=0).repeat(3), even[2::4]]).quantile(quantiles)


def _timestep_type(t: Translation, train: Table) -> str:
    kind = train.get("timestep_type", _TIMESTEP_TYPES, "sigmoid")
    if kind in _FEW_STEPS:
        t.refuse(train.label("timestep_type"), "training for a fixed few sampling steps")
    bells = [key for key in ("linear_timesteps", "linear_timesteps2") if train.get(key, loose_flag)]
    if kind == "weighted":
        t.differs.append(
            "timestep_type = weighted draws uniform timesteps, as the run does, but also weights their loss from about "
            '0.5 at low noise to 1.5 at high. timestep_sampling = "sigma" with discrete_flow_shift = 1.6 '
            "comes near that."
        )
    for key in bells:
        train.lacks(key, "its timesteps are uniform here too, but their loss has no bell-shaped weight")
    if train.get("noise_scheduler", lower_text, "ddpm") != "flowmatch":
        t.differs.append(
            "noise_scheduler is not flowmatch, so ai-toolkit ignores timestep_type and uses a shift of "
            f"{scheduler_shift(t):g}."
        )
        return "shift"
    return "linear" if bells else str(kind)


def _asked_range(t: Translation, train: Table, kind: str, shift: float) -> _Range:
    first = train.get("min_denoising_steps", natural, 0)
    last = train.get("max_denoising_steps", natural, TIMESTEPS - 1)
    if first >= min(last, TIMESTEPS - 1):
        t.problems.add("train.min_denoising_steps must be below train.max_denoising_steps, and below 999.")
        return _Range(0, 1, 0, 1)
    bottom = 1 - last / TIMESTEPS if last < TIMESTEPS - 1 else 0
    top = 1 - first / TIMESTEPS
    if (bottom, top) != (0, 1):
        t.differs.append(
            "min_denoising_steps and max_denoising_steps count from pure noise, and our timesteps from none."
        )
    low, high = _sigmas(kind, torch.tensor([bottom, top], dtype=torch.float64), shift).tolist()
    return _Range(bottom, top, low if bottom else 0, high if top < 1 else 1)


def _expert_ranges(t: Translation, train: Table, kind: str, shift: float, experts: Sequence[str]) -> list[_Range]:
    train.ignore(["min_denoising_steps", "max_denoising_steps"], "ai-toolkit replaces it with each expert's range")
    if len(experts) == 2:
        t.differs.append(
            "ai-toolkit gives each expert half of the batches, and the run's timesteps are fitted to that."
        )
    else:
        t.carried.append(f"train_{experts[0]}_noise alone -> that expert's side of timestep {BOUNDARY * TIMESTEPS:g}")
    below = min(float((_sigmas(kind, timesteps.evenly(), shift) < BOUNDARY).double().mean()), 1 - 1 / TIMESTEPS)
    ranges = {"low": _Range(0, below, 0, BOUNDARY), "high": _Range(below, 1, BOUNDARY, 1)}
    return [ranges[expert] for expert in experts]


def set_timesteps(t: Translation, train: Table, experts: Sequence[str]) -> None:
    """ai-toolkit draws an index into 1000 timesteps, which it has sorted from pure noise down."""
    kind = _timestep_type(t, train)
    shift = scheduler_shift(t) if kind in _SHIFTED else 1
    focus = train.get("content_or_style", choice("balanced content style"), "balanced")
    ranges = _expert_ranges(t, train, kind, shift, experts) if experts else [_asked_range(t, train, kind, shift)]
    limits = ranges[0].low, ranges[-1].high
    keys = _TIMESTEP_KEYS if experts else f"{_TIMESTEP_KEYS} min_denoising_steps max_denoising_steps"
    if focus == "balanced" and kind != "lognorm_blend" and len(ranges) == 1:
        values = timesteps.logit_normal() if kind == "sigmoid" else timesteps.uniform(shift)
        return t.set(train, keys, **values, **timesteps.between(*limits))
    even = timesteps.evenly()
    drawn = {"balanced": even, "content": 1 - even**3, "style": even**3}[focus]
    sigmas = torch.cat([_sigmas(kind, one.bottom + (one.top - one.bottom) * drawn, shift) for one in ranges])
    timesteps.set_nearest(t, train, keys, sigmas, limits=limits)


def set_loss(t: Translation, train: Table) -> None:
    name = train.get("loss_type", lower_text, "mse")
    if name in ("mse", "mae"):
        t.set(train, "loss_type", loss_type="l2" if name == "mse" else "l1")
    elif name == "pseudo_huber":
        set_huber(t, train, "loss_type", "smooth_l1", 0.01)
    elif name == "mean_flow":
        t.refuse(train.label("loss_type"), "MeanFlow distillation")
    else:
        train.lacks("loss_type", "the run has the l2 loss instead")
