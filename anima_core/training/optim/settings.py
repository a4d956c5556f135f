"""The optimizer's settings, and its learning-rate schedule."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from ...base.errors import AnimaError, MissingPackage, first_line, require
from ...base.settings import Settings, Widget, setting
from ...base.values import number_or_auto, parsed, text
from ...runtime.devices import backend_of
from .kinds import EASY_CAME, EASY_CAME_ARGUMENTS, KINDS, LISTED, NAMES, kind_key
from .loading import arguments_of, installed_only, mismatch, takes_any_keyword, takes_argument, with_dtypes
from .schedules import READ_BY, SCHEDULES, scheduled_rate

_ALIASES = {"adafactor": "constant", "wsd": "warmup_stable_decay"}
_SCHEDULE_WIDGET = Widget(choices=[name for name in SCHEDULES if name != "constant_with_warmup"])
_TITLES = [kind.title for kind in KINDS.values()]
_KIND_WIDGET = Widget("optimizer", default="AdamW", choices=_TITLES, parse=lambda title: NAMES[title.lower()])
_AUTO_WIDGET = Widget("auto_learning_rate", node="Train Anima LoRA", custom=True)
_MOMENTS = ("betas", "eps", "weight_decay")
_STORAGE_ARGUMENTS = ("sync_chunk_size", "state_storage_dtype", "state_storage_device", "kahan_sum", "compile_step")
"""Another trainer's class has these to save memory or time. Here the state and the weights are fp32."""
_SWITCHED_OFF = (None, False, "unmodified")
_optimizer_arg = partial(setting, key="optimizer_args", custom_key=True)


def _numbers(value: float | Sequence[float]) -> tuple[float, ...]:
    return tuple(value) if isinstance(value, Sequence) else (value,)


def _is_literal(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_literal, value))
    return value is None or isinstance(value, str | int | float)


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list | tuple) else value


@dataclass(frozen=True)
class OptimizerSettings(Settings):
    """The optimizer and its schedule. If not set, `betas`, `eps` and `weight_decay` have the optimizer's defaults."""

    learning_rate: float = setting(2e-6, ge=0, parse=number_or_auto, widget=Widget(node="the training node"))
    """For all layers that have no learning rate of their own."""
    betas: Any = _optimizer_arg(None, widget=Widget("beta1, beta2", custom=True))
    """The decay rates of the optimizer's moving averages, such as `betas=0.9,0.99`."""
    eps: Any = _optimizer_arg(None, widget=Widget("arguments", custom=True))
    """Keeps the optimizer from dividing by zero, such as `eps=1e-8`."""
    weight_decay: Any = _optimizer_arg(None, ge=0, widget=Widget(type=float, default=0.01, max=10, step=0.001))
    """Pulls the trained weights towards 0."""
    max_grad_norm: float = setting(1.0, ge=0, allow_inf=True, widget=Widget(max=1000))
    """Gradients are clipped to this norm. 0 is off."""
    schedule: str = setting(
        "constant", key="lr_scheduler", choices=SCHEDULES, aliases=_ALIASES, widget=_SCHEDULE_WIDGET
    )
    """All but `constant` lower the learning rate towards 0, or to a minimum. Each can have a warm-up."""
    warmup: float = setting(0, key="lr_warmup_steps", ge=0, widget=Widget("warmup_steps", type=int, max=100_000))
    """The learning rate rises over this many steps. In a run file, a number below 1 is a fraction of the run."""
    kind: str = setting("adamw", key="optimizer_type", custom_key=True, choices=KINDS, widget=_KIND_WIDGET)
    """All but AdamW and Adafactor need their own package. Adafactor takes the least memory and has no betas. Prodigy
    needs a learning rate of 1, and Lion about a fifth of AdamW's. A run file can also name a class of a known
    package, such as `pytorch_optimizer.CAME`, and so can the node's `optimizer_class`."""
    arguments: tuple[tuple[str, Any], ...] = _optimizer_arg((), widget=Widget(custom=True))
    """Further arguments for the chosen optimizer, such as `d_coef=2 safeguard_warmup=True`."""
    cycles: int = setting(1, key="lr_scheduler_num_cycles", ge=1, widget=Widget(max=1000))
    """For `cosine_with_restarts`, and the schedules that fall to a minimum: the number of cycles."""
    min_rate: float = setting(0.0, key="lr_scheduler_min_lr_ratio", ge=0, le=1)
    """For `cosine_with_min_lr`, `warmup_stable_decay`, `cosine_annealing` and `rex`: the fraction of the learning rate
    that it falls to."""
    power: float = setting(1.0, key="lr_scheduler_power", gt=0, widget=Widget(max=100))
    """For `polynomial`: the exponent. 1 is linear."""
    ema_decay: float = setting(0.0, ge=0, lt=1, widget=Widget(step=0.0001))
    """Saved files, previews and validation use an exponential moving average of the weights. Try 0.99. 0 is off."""
    decay_steps: float = setting(0.0, key="lr_decay_steps", ge=0, widget=Widget(max=100_000))
    """For `warmup_stable_decay`: the learning rate falls over this many last steps, or below 1 this share of them."""
    cycle_decay: float = setting(1.0, key="lr_scheduler_cycle_decay", gt=0, le=1)
    """For `cosine_annealing` and `rex`, whose cycles each have a warm-up: each peak over the one before."""
    timescale: int | None = setting(None, key="lr_scheduler_timescale", gt=0, widget=Widget(max=1_000_000))
    """For `inverse_sqrt`: the steps in which the learning rate falls to 71%. 0 is the warm-up's, or 10,000."""
    auto_rate: bool = setting(False, key="learning_rate", custom_key=True, widget=_AUTO_WIDGET)
    """Measure a learning rate for this model, adapter, batch size and number of steps, in place of the given one. A
    run file says `learning_rate = "auto"`."""
    max_auto_rate: float | None = setting(None, key="auto_learning_rate_max", gt=0, widget=Widget(max=1, step=0.00001))
    """The highest automatic learning rate, at an alpha of 32. 0 is the model's own, which is 1e-4 for Anima."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "kind", parsed("optimizer_type", self.kind, lambda name: kind_key(text(name))))
        self._check(unbounded={"cycles", "power"}.intersection(self.idle_settings()))
        is_flat = self.schedule == "warmup_stable_decay" and not (self.decay_steps or self.is_schedule_free)
        require(not is_flat, "warmup_stable_decay needs decay_steps (lr_decay_steps), such as 0.2 of the run.")
        given = {name: _as_tuples(value) for name, value in self.arguments}
        if self.kind == "came" and any(given.get(name) is not None for name in EASY_CAME_ARGUMENTS):
            object.__setattr__(self, "kind", EASY_CAME.title)
        if self.kind in LISTED:
            given = self._settle_listed({name: value for name, value in given.items() if value is not None})
        object.__setattr__(self, "arguments", tuple(sorted(given.items())))
        for name, value in self.arguments:
            require(_is_literal(value), f"{name} must be a number, True, False, None, text or a tuple, not {value!r}.")
        self._check_arguments()
        if self.auto_rate:
            require(
                not (self.estimates_rate or self.sets_own_rate),
                f'{KINDS[self.kind].title} finds its own learning rate, so it cannot take "auto". Use AdamW for that.',
            )
            object.__setattr__(self, "learning_rate", 1.0)  # the unit of the layers' rates, until one is measured

    def _settle_listed(self, given: dict[str, Any]) -> dict[str, Any]:
        """Fill in a listed kind's defaults, and check its values against the table. Returns the further arguments."""
        kind = KINDS[self.kind]
        for name in _MOMENTS:
            default = getattr(kind, name)
            require(name not in given, f"{kind.title}'s {name} must be in numbers, not {given.get(name)!r}.")
            if getattr(self, name) is None:
                object.__setattr__(self, name, default)
            count = len(_numbers(default))
            wanted = {0: f"no {name}", 1: f"one {name}"}.get(count, f"{name} of {count} numbers")
            require(len(_numbers(getattr(self, name))) == count, f"{kind.title} takes {wanted}.")
        typed = {name: value for name, value in given.items() if name in kind.arguments}
        for name, value in typed.items():
            is_flag = kind.arguments[name] is bool
            fits = isinstance(value, bool) == is_flag and isinstance(value, int | float)
            require(fits, f"{kind.title}'s {name} must be {'True or False' if is_flag else 'a number'}, not {value!r}.")
        require(all(0 <= beta < 1 for beta in self.betas), f"Betas must be from 0 to below 1, not {self.betas}.")
        require(all(0 < eps < math.inf for eps in _numbers(self.eps)), f"eps must be above 0, not {self.eps}.")
        require(not self.is_schedule_free or self.betas[0] > 0, f"{kind.title} needs a first beta above 0.")
        return given | {name: kind.arguments[name](value) for name, value in typed.items()}

    def _installed_class(self) -> Any:
        try:
            return KINDS[self.kind].load()
        except MissingPackage:
            return None

    def _check_arguments(self) -> None:
        """Compare them with the class's signature. Without its package, that is left to the machine that trains."""
        kind = KINDS[self.kind]
        tabled = (*_MOMENTS, *kind.arguments) if kind.is_listed else ()
        given = {name: value for name, value in self.given_arguments.items() if name not in tabled}
        require("lr" not in given, "The learning rate does not go among the optimizer's arguments. Set learning_rate.")
        if (kind.is_listed and not given) or not (cls := self._installed_class()):
            return
        known = arguments_of(cls)
        idle = self._idle_arguments(cls)
        problems = [
            f"{kind.title}'s {name} must be {wanted}, not {value!r}."
            for name, value in given.items()
            if (wanted := mismatch(cls, name, value))
        ]
        if unknown := " or ".join(repr(name) for name in given if not takes_argument(cls, name) and name not in idle):
            problems.append(f"{kind.title} has no argument {unknown} here. It takes {', '.join(known)}.")
        required = [name for name, one in known.items() if one.default is one.empty and name not in tabled]
        problems += [f"{kind.title} needs the argument {name}." for name in required if name not in given]
        require(not problems, " ".join(problems))

    def _idle_arguments(self, cls: type) -> list[str]:
        """List the arguments that the class does not read, and that changed nothing where the file came from."""
        unread = {name: value for name, value in self.given_arguments.items() if not takes_argument(cls, name)}
        if KINDS[self.kind].stands_in_for:
            return [name for name, value in unread.items() if name in _STORAGE_ARGUMENTS or value in _SWITCHED_OFF]
        return list(unread) if takes_any_keyword(cls) else []

    def notes(self) -> list[str]:
        """Say which class runs in place of another, which arguments it ignores, or that its package is missing."""
        kind = KINDS[self.kind]
        notes = []
        if kind.stands_in_for:
            notes.append(
                f"{kind.title} is part of {kind.stands_in_for}. Another implementation, from {kind.package}, runs in "
                "its place, so the results may differ slightly."
            )
        try:
            idle = self._idle_arguments(kind.load())
        except MissingPackage as error:
            return [*notes, str(error)]
        if idle:
            notes.append(f"{kind.title} does not read these arguments, so they have no effect: {', '.join(idle)}.")
        return notes

    @property
    def given_arguments(self) -> dict[str, Any]:
        """All of `optimizer_args`. What is not here has the class's own default."""
        moments = {name: getattr(self, name) for name in _MOMENTS if getattr(self, name) not in (None, ())}
        return moments | dict(self.arguments)

    @property
    def is_schedule_free(self) -> bool:
        """Whether it takes no schedule. As in sd-scripts, the name's ending says so."""
        return self.kind.lower().endswith("schedulefree") and bool(dict(self.arguments).get("use_schedulefree", True))

    @property
    def estimates_rate(self) -> bool:
        """Whether it finds a step size, as Prodigy and D-Adaptation do, so that the learning rate should be 1."""
        return KINDS[self.kind].estimates_rate

    @property
    def sets_own_rate(self) -> bool:
        """Whether the optimizer ignores the learning rate. Adafactor does by default, as in sd-scripts."""
        given = dict(self.arguments)
        return self.kind == "adafactor" and bool(given.get("relative_step", True) or given.get("warmup_init"))

    def idle_settings(self) -> list[str]:
        """List the settings that differ from their defaults, but have no effect with the other settings."""
        unscheduled = self.is_schedule_free or self.sets_own_rate
        unread = [name for name, readers in READ_BY.items() if unscheduled or self.schedule not in readers]
        unread += ["schedule"] if unscheduled and self.schedule != "constant_with_warmup" else []
        unread += ["learning_rate", "warmup"] if self.sets_own_rate else []
        unread += [] if self.auto_rate else ["max_auto_rate"]
        return [name for name in unread if getattr(self, name) != getattr(OptimizerSettings, name)]

    def rate_at(self, step: int, total: int) -> float:
        """Compute the learning rate for a step, counted from 0."""
        return scheduled_rate(self, step, total)

    def build(self, parameters: Sequence[nn.Parameter] | Sequence[dict[str, Any]]) -> torch.optim.Optimizer:
        """Create the optimizer for parameters or parameter groups."""
        kind = KINDS[self.kind]
        first = parameters[0]
        cls = kind.load()
        idle = self._idle_arguments(cls)
        given = {name: value for name, value in self.given_arguments.items() if name not in idle}
        options: dict[str, Any] = {"lr": self.learning_rate, **kind.presets, **with_dtypes(cls, given)}
        if self.kind == "adamw" and not options.keys() & {"fused", "foreach"}:
            parameter = first["params"][0] if isinstance(first, dict) else first
            options["fused"] = backend_of(parameter.device).has_fused_adamw or None
        if self.sets_own_rate:
            options |= {"lr": None, "relative_step": True}
        try:
            with installed_only():  # some constructors look for sd-scripts' `library`
                optimizer = cls(parameters, **options)
        except (ValueError, TypeError, AssertionError, NotImplementedError) as error:
            raise AnimaError(f"{kind.title} refuses its settings: {first_line(error)}.") from error
        if hasattr(optimizer, "train"):
            optimizer.train()
        return optimizer
