"""The optimizer's node. Its defaults are the model author's recipe."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ...anima_core import OptimizerSettings, TrainSettings
from ...anima_core.base.values import parsed
from ...anima_core.interop.arguments import optimizer_arguments, optimizer_kind
from ...anima_core.training.optim.kinds import KINDS, LISTED
from ..widgets import (
    declared_input,
    declared_inputs,
    field_values,
    float_input,
    text_input,
    widget_values,
)
from .base import GroupNode

RECIPE = OptimizerSettings(betas=(0.9, 0.99))
_USE_THE_LEARNING_RATE = {"adafactor": {"relative_step": False, "scale_parameter": False}}
_ANY_CLASS = (
    "Replaces the choice above with any optimizer that a run file can name, such as pytorch_optimizer.CAME or "
    "prodigyplus.ProdigyPlusScheduleFree. It has its own defaults: weight_decay and the betas count only if you change "
    "them."
)


def as_kind(old: OptimizerSettings, kind: str) -> OptimizerSettings:
    """The settings that the node gives if only its optimizer is changed."""
    if kind == old.kind:
        return old
    own = KINDS[kind]
    betas = () if own.betas == () else (*(old.betas or RECIPE.betas)[:2], *(own.betas or ())[2:])
    typed = {name: value for name, value in old.arguments if name not in _USE_THE_LEARNING_RATE.get(old.kind, {})}
    eps = None if old.eps == KINDS[old.kind].eps else old.eps
    arguments = tuple((_USE_THE_LEARNING_RATE.get(kind, {}) | typed).items())
    return replace(old, kind=kind, betas=betas if own.is_listed else None, eps=eps, arguments=arguments)


class AnimaOptimizerSettings(GroupNode):
    FIELD = "optimizer"
    TITLE = "Optimizer"
    TOOLTIP = "The optimizer, its schedule, accumulation and EMA."
    DESCRIPTION = "The optimizer and its schedule."
    ALIASES = "adamw, prodigy, came, schedule-free, adafactor, lr scheduler, warmup, gradient accumulation, ema"

    @classmethod
    def widget_inputs(cls) -> list[Any]:
        beta1, beta2 = RECIPE.betas
        return declared_inputs(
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

    @classmethod
    def fields(cls, **widgets: Any) -> dict[str, Any]:
        values = field_values(OptimizerSettings, widgets)
        typed = parsed("arguments", widgets.get("arguments", ""), optimizer_arguments)
        beta1 = widgets["beta1"]
        beta2 = widgets["beta2"]
        values["warmup"] = widgets.get("warmup_ratio") or values["warmup"]
        optimizer_class = widgets.get("optimizer_class", "")
        is_named = bool(optimizer_class.strip())
        if is_named:
            values["kind"] = parsed("optimizer_class", optimizer_class, optimizer_kind)
        kind = values.get("kind", OptimizerSettings.kind)
        own_betas = KINDS[kind].betas
        values["betas"] = () if own_betas == () else (beta1, beta2, *(own_betas or ())[2:])
        if is_named:  # the widgets' defaults are a recipe for AdamW
            values["betas"] = None if (beta1, beta2) == RECIPE.betas else values["betas"]
            values["weight_decay"] = None if values["weight_decay"] == RECIPE.weight_decay else values["weight_decay"]
        further = ({} if is_named else _USE_THE_LEARNING_RATE.get(kind, {})) | dict(typed.pop("arguments", ()))
        settings = OptimizerSettings(**values | {"arguments": tuple(further.items())} | typed)
        return {cls.FIELD: settings, "accumulation": widgets["accumulation"]}

    @classmethod
    def widgets_for(cls, settings: TrainSettings) -> dict[str, Any]:
        """It leaves `arguments` empty, for whatever the other widgets turn out not to give."""
        wanted = settings.optimizer
        values = widget_values(settings, wanted) | {"arguments": ""}
        if wanted.warmup < 1:
            values |= {"warmup_steps": 0, "warmup_ratio": wanted.warmup}
        if wanted.kind in LISTED:
            return values | dict(zip(("beta1", "beta2"), wanted.betas, strict=False))
        del values["weight_decay"]
        return values | {"optimizer_class": KINDS[wanted.kind].title}

    @classmethod
    def is_needed(cls, settings: TrainSettings) -> bool:
        """A run file's defaults are not those of a training node without it."""
        return True
