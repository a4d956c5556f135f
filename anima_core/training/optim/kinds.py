"""The optimizers that a run can name. Workflows get shared, so nothing outside this table is ever imported."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ...base.errors import AnimaError


@dataclass(frozen=True)
class Kind:
    """An optimizer class with its library's defaults. An empty tuple stands for a setting that it does not have."""

    title: str
    module: str
    class_name: str
    package: str
    betas: tuple[float, ...]
    eps: float | tuple[float, ...]
    weight_decay: float
    arguments: Mapping[str, type] = field(default_factory=dict)
    """The types of the further arguments that it accepts."""
    elementwise: bool = True
    """Each weight's update depends on that weight alone, so shards can be updated separately."""
    all_at_once: bool = False
    """Its step looks at all parameters together."""
    state_bytes: int = 8
    """The size of its state for each weight."""

    def load(self) -> Any:
        try:
            return getattr(importlib.import_module(self.module), self.class_name)
        except ImportError as error:
            raise AnimaError(
                f"The optimizer {self.title} needs the package {self.package}, in the Python that runs the training: "
                f"pip install {self.package} ({error})."
            ) from error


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

KINDS = {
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
    "prodigy": Kind("Prodigy", "prodigyopt", "Prodigy", "prodigyopt", (0.9, 0.999), 1e-8, 0, _PRODIGY, False, True, 16),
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

NAMES = {name.lower(): key for key, kind in KINDS.items() for name in (kind.title, f"{kind.module}.{kind.class_name}")}
"""Maps the values of `optimizer_type`, in lower case, to the keys of `KINDS`."""
