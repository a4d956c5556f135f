"""Optional nodes for the optimizer and the loss. The defaults are the model author's recipe."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from comfy_api.latest import io

from ...anima_core import NoiseSettings, OptimizerSettings, TrainSettings
from ...anima_core.base.values import parsed
from ...anima_core.interop.arguments import optimizer_arguments, optimizer_kind
from ...anima_core.training.optim.kinds import KINDS
from .. import sockets
from ..host.queueing import SettingsNode
from ..widgets import declared_input, declared_inputs, field_values, float_input, settings_schema, text_input

_RECIPE = OptimizerSettings(betas=(0.9, 0.99))
_USE_THE_LEARNING_RATE = {"adafactor": {"relative_step": False, "scale_parameter": False}}
_ANY_CLASS = (
    "Replaces the choice above with any optimizer that a run file can name, such as pytorch_optimizer.CAME or "
    "prodigyplus.ProdigyPlusScheduleFree. It has its own defaults: weight_decay and the betas count only if you change "
    "them."
)


@dataclass(frozen=True)
class OptimizerOptions:
    settings: OptimizerSettings = field(default=_RECIPE)
    accumulation: int = 1

    def as_kind(self, kind: str) -> OptimizerOptions:
        """The options that the node gives if only its optimizer is changed."""
        old, own = self.settings, KINDS[kind]
        if kind == old.kind:
            return self
        betas = () if own.betas == () else (*(old.betas or _RECIPE.betas)[:2], *(own.betas or ())[2:])
        typed = {name: v for name, v in old.arguments if name not in _USE_THE_LEARNING_RATE.get(old.kind, {})}
        eps = None if old.eps == KINDS[old.kind].eps else old.eps
        arguments = tuple((_USE_THE_LEARNING_RATE.get(kind, {}) | typed).items())
        new = replace(old, kind=kind, betas=betas if own.is_listed else None, eps=eps, arguments=arguments)
        return replace(self, settings=new)


class AnimaOptimizerSettings(SettingsNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        beta1, beta2 = _RECIPE.betas
        inputs = declared_inputs(
            OptimizerSettings,
            required=[
                "schedule warmup_steps",
                declared_input(TrainSettings, "accumulation"),
                "max_grad_norm weight_decay",
                float_input("beta1", beta1, 0, 0.9999, "The decay rate of the gradient's moving average.", 0.0001),
                float_input(
                    "beta2", beta2, 0, 0.9999, "The decay rate of the squared gradient's moving average.", 0.0001
                ),
            ],
            optional=[
                "optimizer",
                declared_input(OptimizerSettings, "arguments"),
                "ema_decay cycles min_rate power",
                text_input("optimizer_class", _ANY_CLASS),
                float_input("warmup_ratio", 0, 0, 0.99, "Above 0, this share of the run replaces warmup_steps."),
            ],
        )
        description = "The optimizer and its schedule."
        aliases = "adamw, prodigy, came, schedule-free, adafactor, lr scheduler, warmup, gradient accumulation, ema"
        return settings_schema("Optimizer", description, sockets.OptimizerOptions, inputs, aliases=aliases)

    @classmethod
    def execute(
        cls, accumulation: int, beta1: float, beta2: float, arguments: str = "", optimizer_class: str = "", **rest: Any
    ) -> io.NodeOutput:
        values, typed = field_values(OptimizerSettings, rest), parsed("arguments", arguments, optimizer_arguments)
        values["warmup"] = rest.get("warmup_ratio") or values["warmup"]
        is_named = bool(optimizer_class.strip())
        if is_named:
            values["kind"] = parsed("optimizer_class", optimizer_class, optimizer_kind)
        kind = values.get("kind", OptimizerSettings.kind)
        own_betas = KINDS[kind].betas
        values["betas"] = () if own_betas == () else (beta1, beta2, *(own_betas or ())[2:])
        if is_named:  # the widgets' defaults are a recipe for AdamW
            values["betas"] = None if (beta1, beta2) == _RECIPE.betas else values["betas"]
            values["weight_decay"] = None if values["weight_decay"] == _RECIPE.weight_decay else values["weight_decay"]
        further = ({} if is_named else _USE_THE_LEARNING_RATE.get(kind, {})) | dict(typed.pop("arguments", ()))
        settings = OptimizerSettings(**values | {"arguments": tuple(further.items())} | typed)
        return io.NodeOutput(OptimizerOptions(settings, accumulation))


class AnimaNoiseSettings(SettingsNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        names = "timestep_sampling sigmoid_scale discrete_flow_shift weighting_scheme logit_mean logit_std mode_scale"
        later = "min_timestep max_timestep ip_noise_gamma ip_noise_gamma_random_strength loss_type huber_schedule"
        inputs = declared_inputs(NoiseSettings, required=[names], optional=[later, "huber_c huber_scale"])
        description = "Which noise levels are trained, and how the loss is computed."
        aliases = "timestep sampling, flow shift, huber loss"
        return settings_schema("Noise", description, sockets.NoiseOptions, inputs, aliases=aliases)

    @classmethod
    def execute(cls, **inputs: Any) -> io.NodeOutput:
        return io.NodeOutput(NoiseSettings(**field_values(NoiseSettings, inputs)))
