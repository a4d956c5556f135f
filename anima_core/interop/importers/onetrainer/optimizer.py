"""OneTrainer's optimizer and learning-rate schedule. Its step counts are in batches, and ours in optimizer steps."""

from __future__ import annotations

import math
from typing import Any

from ....base.values import argument, choice, fraction, lower_text, non_negative, positive, positive_integer
from ..documents import lower_keys
from ..optimizers import set_optimizer
from ..table import Table
from ..translation import Translation
from .keys import OPTIMIZERS

_SCHEDULES = "constant linear cosine cosine_with_restarts cosine_with_hard_restarts rex adafactor custom"
_PARTS = {"betas": ("beta1", "beta2", "beta3"), "eps": ("eps", "eps2")}
_OWN_FEATURES = {
    "use_cautious": "came",
    "use_ademamix": "adamw_adv adopt_adv prodigy_adv",
    "simplified_ademamix": "adopt_adv prodigy_adv",
}


def scaler(t: Translation, config: Table, key: str) -> int:
    name = config.get(key, choice("none batch global_batch gradient_accumulation both global_both"), "none")
    if name.startswith("global"):
        t.differs.append(f"{key} = {name.upper()} is computed for one GPU.")
    batch = t.values["train_batch_size"] if name.endswith(("batch", "both")) else 1
    return int(batch * (t.values["gradient_accumulation_steps"] if name.endswith(("accumulation", "both")) else 1))


def _set_rate(t: Translation, config: Table, transformer: Table) -> None:
    rate = config.get("learning_rate", non_negative, 3e-6)
    scale = scaler(t, config, "learning_rate_scaler")
    rate = transformer.get("learning_rate", non_negative, rate)
    origin = transformer if transformer.has("learning_rate") else config
    t.set(origin, "learning_rate", learning_rate=rate * math.sqrt(scale))
    if scale != 1:
        t.differs.append(
            f"learning_rate_scaler multiplies {rate:g} by the square root of {scale}. The run has the product."
        )


def _set_schedule(t: Translation, config: Table) -> None:
    name = config.get("learning_rate_scheduler", choice(_SCHEDULES), "constant")
    floor = config.get("learning_rate_min_factor", fraction, 0)
    cycles = config.get("learning_rate_cycles", positive, 1)
    values: dict[str, Any] = {"lr_scheduler": name if name in ("linear", "cosine") else "constant"}
    if name == "cosine_with_restarts" or (name == "cosine" and floor):
        values = {"lr_scheduler": "cosine_with_min_lr", "lr_scheduler_min_lr_ratio": floor or None}
    elif floor and name in ("linear", "cosine_with_hard_restarts"):
        config.lacks("learning_rate_min_factor", "this schedule falls to 0")
    if name.endswith("restarts"):
        falls = cycles if "hard" in name else 2 * cycles  # a soft cycle falls and rises again
        values |= {"lr_scheduler_num_cycles": max(round(falls), 1)}
        values |= {"lr_scheduler": "cosine_with_restarts"} if "hard" in name else {}
        t.differs += ["learning_rate_cycles is rounded."] if falls != values["lr_scheduler_num_cycles"] else []
    elif name == "rex":
        values = {"lr_scheduler": "rex", "lr_scheduler_min_lr_ratio": floor or None}
    elif name == "custom":
        t.lacking.append("The CUSTOM schedule is Python code, which is never run. The rate is constant instead.")
    t.set(config, "learning_rate_scheduler learning_rate_cycles learning_rate_min_factor", **values)


def _warmup(t: Translation, config: Table) -> float:
    """OneTrainer reads a number up to 1 as a fraction of the run, and we one below 1."""
    written = config.get("learning_rate_warmup_steps", non_negative, 200)
    accumulation = t.values["gradient_accumulation_steps"]
    if written > 1 and accumulation > 1:
        t.differs.append(
            f"OneTrainer counts its warm-up and intervals in batches, so they are divided by {accumulation}."
        )
    return int(written / accumulation) if written > 1 else float(min(written, 0.9999))


def _arguments(optimizer: Table, defaults: dict[str, Any]) -> dict[str, Any]:
    def value(name: str, default: Any) -> Any:
        if isinstance(default, tuple):
            return tuple(
                optimizer.get(part, non_negative, one) for part, one in zip(_PARTS[name], default, strict=False)
            )
        return optimizer.get(name, argument, default)

    return {name: value(name, default) for name, default in defaults.items()}


def set_training(t: Translation, config: Table, transformer: Table) -> None:
    optimizer = config.table("optimizer")
    name = optimizer.get("optimizer", lower_text, "adamw")
    remembered = lower_keys(lower_keys(config.values.get("optimizer_defaults")).get(name))
    optimizer.values = remembered | optimizer.values  # a preset has its arguments only there
    config.ignore(["optimizer_defaults"], "it only fills in what the chosen optimizer's own table leaves out")
    ours, defaults = OPTIMIZERS.get(name, ("", {"weight_decay": None}))
    arguments = _arguments(optimizer, defaults)
    warmup = _warmup(t, config)
    if name.startswith("prodigy_plus") and optimizer.values.get("eps", 0) is None:
        arguments["eps"] = "None"  # which selects Adam-atan2
    _set_rate(t, config, transformer)
    if "schedule_free" in name:
        keys = [f"learning_rate_{key}" for key in ("scheduler", "cycles", "min_factor")]
        config.ignore(keys, "OneTrainer has no schedule for a schedule-free optimizer")
        own_warmup = int(config.get("learning_rate_warmup_steps", non_negative, 200))
        arguments |= {"warmup_steps": own_warmup} if name.startswith("schedule_free") else {}
    else:
        _set_schedule(t, config)
        t.set(config, "learning_rate_warmup_steps", lr_warmup_steps=warmup or None)
    set_optimizer(t, optimizer, "optimizer", ours, arguments)
    for key, readers in _OWN_FEATURES.items():
        if optimizer.values.get(key) and name in readers.split():
            optimizer.lacks(key, "only OneTrainer's own version of this optimizer has it")
    if optimizer.values.get("maximize") and name in ("adam", "adamw", "sgd"):
        optimizer.lacks("maximize", "the loss is always minimised")
    if name in ("adam_8bit", "adamw_8bit", "lion_8bit") and optimizer.get("percentile_clipping", positive, 100) < 100:
        optimizer.lacks("percentile_clipping", "gradients are clipped by max_grad_norm alone")
    optimizer.ignore(optimizer.rest(), f"it is no argument of {t.values['optimizer_type']} here")
    default_clip = 0 if "clip_grad_norm" in config.values else 1.0  # null turns it off
    t.set(config, "clip_grad_norm", max_grad_norm=config.get("clip_grad_norm", non_negative, default_clip))
    decay = config.get("ema_decay", fraction, 0.999)
    interval = config.get("ema_update_step_interval", positive_integer, 5)
    if config.get("ema", choice("off gpu cpu"), "off") != "off":
        t.set(config, "ema ema_decay ema_update_step_interval", ema_decay=decay ** (1 / interval))
        t.differs += (
            [f"The EMA is updated at every step, not every {interval}, with a decay to match."] if interval > 1 else []
        )
