"""The schedules that LoRA Easy Training Scripts names as classes, in terms of our own. No class is imported."""

from __future__ import annotations

from contextlib import suppress

from ...base.values import integer, number
from ...training.optim.schedules import REX_D
from ..literals import named_values, spelled
from .tools import Values

_CLASSES = {"cosineannealingwarmrestarts": "cosine_annealing", "rexannealingwarmrestarts": "rex"}
_AS_OURS = {"d": REX_D, "decay_type": "cosine", "cycle_multiplier": 1}


def with_own_schedule(given: Values) -> Values:
    """Whatever has no counterpart stays in `lr_scheduler_type` and `lr_scheduler_args`, and is refused there."""
    with suppress(ValueError):
        values = dict(given)
        arguments = named_values(given.get("lr_scheduler_args") or [])
        package, _, name = str(values.get("lr_scheduler_type") or "").lower().partition(".")
        if package == "loraeasycustomoptimizer" and (ours := _CLASSES.get(name.rpartition(".")[2])):
            values |= {"lr_scheduler": ours, "lr_scheduler_type": ""}
            arguments.pop("first_cycle_max_steps", None)  # the GUI works it out from the steps and the cycles
            if warmup := integer(arguments.pop("warmup_steps", 0)):
                values["lr_warmup_steps"] = warmup * integer(values.get("lr_scheduler_num_cycles") or 1)
            if "gamma" in arguments:
                values["lr_scheduler_cycle_decay"] = arguments.pop("gamma")
        elif package:
            return given
        elif str(values.get("lr_scheduler")).lower() == "cosineannealinglr":
            values["lr_scheduler"] = "cosine_with_min_lr"
        if "min_lr" in arguments and (rate := number(values.get("unet_lr") or values.get("learning_rate"))):
            values["lr_scheduler_min_lr_ratio"] = number(arguments.pop("min_lr")) / rate
        left = {name: value for name, value in arguments.items() if value != _AS_OURS.get(name)}
        return values | ({"lr_scheduler_args": spelled(left)} if "lr_scheduler_args" in given else {})
    return given
