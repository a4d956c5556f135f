"""Optional nodes for the optimizer and the loss. The defaults are the model author's recipe."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from comfy_api.latest import io

from ..anima_core.base.values import parsed
from ..anima_core.interop.arguments import optimizer_arguments
from ..anima_core.sampling.flow import (
    HUBER_SCHEDULES,
    LOSS_TYPES,
    TIMESTEP_SAMPLINGS,
    TIMESTEPS,
    WEIGHTING_SCHEMES,
    NoiseSettings,
)
from ..anima_core.training.optim.kinds import KINDS, NAMES
from ..anima_core.training.optim.settings import SCHEDULES, OptimizerSettings
from . import sockets
from .host.queueing import SettingsNode
from .widgets import added, choice, number, settings_schema, switch, whole, words

_RECIPE = OptimizerSettings(betas=(0.9, 0.99))
_AT_THE_NODES_RATE = {"adafactor": {"relative_step": False, "scale_parameter": False}}


@dataclass(frozen=True)
class OptimizerOptions:
    settings: OptimizerSettings = field(default=_RECIPE)
    accumulation: int = 1


class AnimaOptimizerSettings(SettingsNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [
            choice(
                "schedule",
                [schedule for schedule in SCHEDULES if schedule != "constant_with_warmup"],
                "All but constant fall towards 0, or to min_rate. Any of them can have a warm-up.",
            ),
            whole("warmup_steps", 0, 0, 100_000, "The rate rises over these steps."),
            whole("accumulation", 1, 1, 1024, "Batches per step: a larger batch in no more memory."),
            number("max_grad_norm", _RECIPE.max_grad_norm, 0, 1000, "Larger gradients are scaled down. 0 is off."),
            number("weight_decay", _RECIPE.weight_decay, 0, 10, "Pulls the trained weights towards 0.", 0.001),
            number("beta1", _RECIPE.betas[0], 0, 0.9999, "How long a gradient's direction is remembered.", 0.0001),
            number("beta2", _RECIPE.betas[1], 0, 0.9999, "How long a gradient's size is remembered.", 0.0001),
            *added(
                choice(
                    "optimizer",
                    [kind.title for kind in KINDS.values()],
                    "All but AdamW and Adafactor need their own package. Adafactor takes the least memory and has no "
                    "betas. Prodigy wants a learning rate of 1, and Lion a fifth of AdamW's.",
                ),
                words("arguments", "Further ones for that optimizer, such as d_coef=2 safeguard_warmup=True"),
                number("ema_decay", 0, 0, 0.9999, "Save a moving average of the weights. Try 0.99. 0 is off.", 0.0001),
                whole("cycles", 1, 1, 1000, "For cosine_with_restarts: how often the rate falls."),
                number("min_rate", 0, 0, 1, "For cosine_with_min_lr: the share of the rate that it falls to."),
                number("power", 1, 0.01, 100, "For polynomial. 1 is linear."),
            ),
        ]
        return settings_schema(
            "Optimizer",
            "The optimizer and its schedule.",
            sockets.OptimizerOptions,
            inputs,
            aliases="adamw, prodigy, adafactor, lr scheduler, warmup, gradient accumulation, ema",
        )

    @classmethod
    def execute(
        cls,
        warmup_steps: int,
        accumulation: int,
        beta1: float,
        beta2: float,
        optimizer: str = "AdamW",
        arguments: str = "",
        **rest: Any,
    ) -> io.NodeOutput:
        kind, written = NAMES[optimizer.lower()], parsed("arguments", arguments, optimizer_arguments)
        usual = KINDS[kind].betas
        further = _AT_THE_NODES_RATE.get(kind, {}) | dict(written.pop("arguments", ()))
        values = rest | {"betas": usual and (beta1, beta2, *usual[2:])} | written
        settings = OptimizerSettings(kind=kind, arguments=tuple(further.items()), warmup=warmup_steps, **values)
        return io.NodeOutput(OptimizerOptions(settings, accumulation))


class AnimaNoiseSettings(SettingsNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [
            choice(
                "timestep_sampling",
                TIMESTEP_SAMPLINGS,
                "sigmoid favours middling noise. shift leans that towards high noise, and flux_shift does so "
                "by image size. uniform favours none. sigma follows the weighting scheme's density.",
            ),
            number("sigmoid_scale", 1.0, 0.01, 10, "Above 1 spreads sigmoid, shift and flux_shift towards the ends."),
            number("discrete_flow_shift", 1.0, 0.01, 100, "For shift and sigma. Above 1 favours high noise."),
            choice(
                "weighting_scheme",
                [scheme for scheme in WEIGHTING_SCHEMES if scheme != "none"],
                "sigma_sqrt and cosmap weigh the loss. logit_normal and mode shape the sampling called sigma.",
            ),
            number("logit_mean", 0.0, -10, 10, "For logit_normal. Above 0 favours low noise."),
            number("logit_std", 1.0, 0.01, 10, "For logit_normal: its spread."),
            number("mode_scale", NoiseSettings.mode_scale, -1, 1.75, "For mode: how strongly it favours the middle."),
            *added(
                whole("min_timestep", 0, 0, TIMESTEPS - 1, "The least noise that is trained. Low noise is detail."),
                whole("max_timestep", TIMESTEPS, 1, TIMESTEPS, "The most noise. High noise is composition."),
                number("ip_noise_gamma", 0, 0, 10, "Input perturbation: further noise in the input alone. Try 0.1."),
                switch("ip_noise_gamma_random_strength", False, "Give each image a random share of that noise."),
                choice("loss_type", LOSS_TYPES, "l1, huber and smooth_l1 give large errors less weight than l2."),
                choice("huber_schedule", HUBER_SCHEDULES, "All but constant are nearer to l2 at low noise."),
                number("huber_c", NoiseSettings.huber_c, 0.001, 10, "The error above which it acts like l1.", 0.001),
                number("huber_scale", 1, 0.01, 100, "Multiplies that, except with the snr schedule."),
            ),
        ]
        description = "Which noise levels are trained, and how an error at each counts."
        return settings_schema(
            "Noise", description, sockets.NoiseOptions, inputs, aliases="timestep sampling, flow shift, huber loss"
        )

    @classmethod
    def execute(cls, **settings: Any) -> io.NodeOutput:
        return io.NodeOutput(NoiseSettings(**settings))
