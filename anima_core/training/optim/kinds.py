"""The optimizers that a run can name, by the names that sd-scripts and its front ends write."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from .cautious import with_caution
from .loading import load_class
from .packages import PACKAGES, package_of, refusal


@dataclass(frozen=True)
class Kind:
    """An optimizer class with its library's defaults. An empty tuple stands for a setting that it does not have.

    A default of None is left to the class, and so is checking the setting.
    """

    title: str
    """Its name in run files and messages."""
    module: str
    class_name: str
    package: str
    betas: tuple[float, ...] | None = None
    eps: float | tuple[float, ...] | None = None
    weight_decay: float | None = None
    arguments: Mapping[str, type] = field(default_factory=dict)
    """The types of its usual further arguments. It takes the others in its signature too."""
    elementwise: bool = True
    """Each weight's update depends on that weight alone, so shards can be updated separately."""
    all_at_once: bool = False
    """Its step looks at all parameters together."""
    state_bytes: int = 8
    """The size of its state for each weight."""
    one_rate: bool = False
    """It cannot give layers different learning rates."""
    ignores_rate: bool = False
    presets: Mapping[str, Any] = field(default_factory=dict)
    """Arguments that its name stands for, unless the run gives them."""
    stands_in_for: str = ""
    """The trainer whose own class of this name cannot be installed, so that this one runs in its place."""
    extend: Callable[[Any], Any] | None = None
    """Adds what that trainer's class has."""

    @property
    def is_listed(self) -> bool:
        return self.weight_decay is not None

    @property
    def estimates_rate(self) -> bool:
        """It finds a step size, and the learning rate only multiplies that."""
        return self.class_name.lower().startswith(("prodigy", "dadapt"))

    def load(self) -> Any:
        cls = load_class(self.title, self.module, self.class_name, self.package)
        return self.extend(cls) if self.extend else cls


_PRODIGY = {
    **dict.fromkeys(("decouple", "use_bias_correction", "safeguard_warmup"), bool),
    **dict.fromkeys(("beta3", "d0", "d_coef", "growth_rate"), float),
    "slice_p": int,
}
_ADAFACTOR = {
    **dict.fromkeys(("scale_parameter", "relative_step", "warmup_init"), bool),
    **dict.fromkeys(("clip_threshold", "decay_rate", "beta1"), float),
}
_SCHEDULE_FREE = {"warmup_steps": int, "r": float, "weight_lr_power": float}

LISTED = {
    "adamw": Kind("AdamW", "torch.optim", "AdamW", "torch", (0.9, 0.999), 1e-8, 0.01, {"amsgrad": bool}),
    "adafactor": Kind(
        "Adafactor",
        "transformers.optimization",
        "Adafactor",
        "transformers",
        (),
        (1e-30, 1e-3),
        0,
        _ADAFACTOR,
        False,
        state_bytes=0,
    ),
    "adamw8bit": Kind(
        "AdamW8bit",
        "bitsandbytes.optim",
        "AdamW8bit",
        "bitsandbytes",
        (0.9, 0.999),
        1e-8,
        0.01,
        {"min_8bit_size": int},
        False,
        state_bytes=2,
    ),
    "prodigy": Kind(
        "Prodigy", "prodigyopt", "Prodigy", "prodigyopt", (0.9, 0.999), 1e-8, 0, _PRODIGY, False, True, 16, True
    ),
    "adamwschedulefree": Kind(
        "AdamWScheduleFree", "schedulefree", "AdamWScheduleFree", "schedulefree", (0.9, 0.999), 1e-8, 0, _SCHEDULE_FREE
    ),
    "lion": Kind(
        "Lion",
        "lion_pytorch",
        "Lion",
        "lion-pytorch",
        (0.9, 0.99),
        (),
        0,
        {"decoupled_weight_decay": bool},
        state_bytes=4,
    ),
    "came": Kind(
        "CAME",
        "came_pytorch",
        "CAME",
        "came-pytorch",
        (0.9, 0.999, 0.9999),
        (1e-30, 1e-16),
        0,
        {"clip_threshold": float},
        False,
        state_bytes=4,
    ),
}
"""The node's choices, whose defaults and needs are known without their packages."""

NAMES = {name.lower(): key for key, kind in LISTED.items() for name in (kind.title, f"{kind.module}.{kind.class_name}")}
"""Maps their titles and class paths, in lower case, to their keys."""


def _unlisted(path: str, title: str = "", **more: Any) -> Kind:
    """Until `trial.tried_kind` has measured it, only what its name says is known."""
    package: Any = package_of(path)
    kind = Kind(title or path, package.module, path.rpartition(".")[2], package.requirement, elementwise=False, **more)
    return replace(kind, all_at_once=kind.estimates_rate)


def _easy(path: str, **more: Any) -> Kind:
    """LoRA Easy Training Scripts has its own copies of these, with the same defaults."""
    ours = f"pytorch_optimizer.{path.partition('.')[2]}"
    title = f"LoraEasyCustomOptimizer.{path}"
    return _unlisted(ours, title, stands_in_for="LoRA Easy Training Scripts", **more)


_NESTEROV = {"nesterov": True, "momentum": 0.9}
_EASY = """adabelief.AdaBelief adai.Adai adan.Adan ademamix.AdEMAMix adopt.ADOPT fira.Fira galore.GaLore
    grokfast.GrokFastAdamW lamb.Lamb laprop.LaProp ranger21.Ranger21 sgd.SGDSaI shampoo.ScalableShampoo soap.SOAP
    vsgd.VSGD"""
EASY_CAME = _easy("came.CAME", extend=with_caution)
EASY_CAME_ARGUMENTS = frozenset(
    """ams_bound cautious cautious_weight_decay eps1 eps2 fixed_decay state_storage_device state_storage_dtype
    update_strategy weight_decouple""".split()
)
"""That trainer writes a bare `CAME` too. came-pytorch has none of these arguments, so they tell which is meant."""
_VARIANTS = {
    kind.title.lower(): kind
    for kind in (
        _unlisted("torch.optim.SGD", "SGDNesterov", presets=_NESTEROV),
        _unlisted("bitsandbytes.optim.SGD8bit", "SGDNesterov8bit", presets=_NESTEROV),
        EASY_CAME,
        *map(_easy, _EASY.split()),
    )
}
_ALIASES = {
    "dadaptation": "DAdaptAdamPreprint",
    "transformers.adafactor": "Adafactor",
    **{f"loraeasycustomoptimizer.{k.class_name.lower()}": k.title for k in _VARIANTS.values() if k.stands_in_for},
}


def _class_path(name: str) -> str | None:
    """Spell a class as `module.Class`. One that only a later version of its package has is in lower case."""
    last = name.rpartition(".")[2]
    if package := package_of(name):
        return f"{package.module}.{package.spelling(last) or last.lower()}"
    return next((f"{one.module}.{known}" for one in PACKAGES if (known := one.spelling(name))), None)


def _expected(name: str) -> str:
    titles = [kind.title for kind in LISTED.values()]
    known = {one.lower(): one for one in (*titles, *(c for package in PACKAGES for c in package.classes.split()))}
    close = [] if "." in name else difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.85)
    modules = dict.fromkeys(package.module.partition(".")[0] for package in PACKAGES)
    return (
        f"{f'{known[close[0]]}, if you mean that, or ' if close else ''}one of {', '.join(titles)}, or a class such as "
        f"pytorch_optimizer.CAME from one of these packages: {', '.join(modules)}. No other class is imported"
    )


def kind_key(name: str) -> str:
    """The one key for all spellings of an optimizer. It imports nothing, and a ValueError says what is expected."""
    name = _ALIASES.get(name.strip().lower(), name.strip())
    if name.lower() in NAMES:
        return NAMES[name.lower()]
    if name.lower() in _VARIANTS:
        return _VARIANTS[name.lower()].title
    if reason := refusal(name):
        raise ValueError(f"an optimizer that can train here. This one {reason}")
    path = _class_path(name) if re.fullmatch(r"\w+(\.\w+)*", name, re.ASCII) else None
    if path is None:
        raise ValueError(_expected(name))
    return NAMES.get(path.lower(), path)


class _Kinds(Mapping[str, Kind]):
    def __getitem__(self, name: str) -> Kind:
        try:
            key = kind_key(name)
        except ValueError:
            raise KeyError(name) from None
        return LISTED.get(key) or _VARIANTS.get(key.lower()) or _unlisted(key)

    def __iter__(self) -> Iterator[str]:
        return iter(LISTED)

    def __len__(self) -> int:
        return len(LISTED)


KINDS: Mapping[str, Kind] = _Kinds()
"""Looks up any optimizer that a run can name, and iterates over the listed ones. A kind is written as its title."""
