"""Translates diffusion-pipe's TOML."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ....base.values import (
    argument,
    choice,
    each,
    fraction,
    loose_flag,
    loose_text,
    lower_text,
    natural,
    non_negative,
    path,
    positive,
    positive_integer,
    precision,
)
from ....training.optim.packages import PACKAGES
from ..documents import has_run_file_keys, lower_keys
from ..optimizers import set_huber, set_optimizer
from ..table import Table
from ..translation import Translation
from .datasets import add_dataset, batch_sizes
from .fork import caption_values
from .keys import LEFTOVERS
from .model import set_adapter, set_files, set_fine_tune, set_timesteps

__all__ = ["LEFTOVERS", "NAME", "NEEDED_KEY", "recognises", "translate"]

NAME = "diffusion-pipe"
NEEDED_KEY = "model.type"
_OPTIMIZERS = {
    "adamw": "AdamW",
    "adamw8bit": "AdamW8bit",
    "adamw8bitkahan": "AdamW8bit",
    "adamw_optimi": "optimi.AdamW",
    "stableadamw": "optimi.StableAdamW",
    "sgd": "torch.optim.SGD",
    "offload": "~AdamW",
    "automagic": "",
    "genericoptim": "",
}
"""Any other name is a class of pytorch_optimizer."""
_OPTIMI_DEFAULTS = {"betas": (0.9, 0.99), "eps": 1e-6, "weight_decay": 0.01}
_COSINE_FLOOR = 1e-6
_OWN_KEYS = {
    "": "micro_batch_size_per_gpu pipeline_stages gradient_clipping activation_checkpointing partition_method",
    "model": "transformer_path ckpt_path diffusers_path checkpoint_path llm_path",
    "adapter": "type rank",
    "optimizer": "type",
}
"""By their tables. A run file has none of them."""


def recognises(document: Mapping[str, Any]) -> bool:
    if "type" in lower_keys(document.get("model")) and document.keys() & {"dataset", "optimizer", "adapter"}:
        return True
    marks = int(isinstance(document.get("dataset"), str))
    for name, keys in _OWN_KEYS.items():
        table = lower_keys(document.get(name)) if name else document
        marks += len(table.keys() & keys.split())
    return marks >= 2 and not has_run_file_keys(document)


def _set_length(t: Translation, config: Table) -> None:
    steps = t.carry(config, "max_steps", "max_train_steps", positive_integer)
    epochs = config.get("epochs", positive_integer) if steps else config.need("epochs", positive_integer, 1)
    if not steps:
        t.set(config, "epochs", max_train_epochs=epochs)
    elif epochs and epochs < steps:
        t.differs.append(
            f"diffusion-pipe stops at epochs or max_steps, whichever comes first, and the run takes max_steps. If "
            f"`anima check` shows fewer than {steps / epochs:.4g} steps an epoch, set max_train_epochs = {epochs}."
        )
    t.differs.append(
        "diffusion-pipe drops the images of each bucket that do not fill a step. We train them, so an epoch can have "
        "a few more steps. Batch sizes are for each GPU in both."
    )


def _eval_file(value: Any) -> Path:
    return path(lower_keys(value).get("config") if isinstance(value, dict) else value)


def _set_data(t: Translation, config: Table, model: Table) -> None:
    for_clips = config.get("micro_batch_size_per_gpu", batch_sizes, {0: 1})
    batches = config.get("image_micro_batch_size_per_gpu", batch_sizes, for_clips), for_clips
    keys = "micro_batch_size_per_gpu image_micro_batch_size_per_gpu"
    t.set(config, keys, train_batch_size=next(iter(batches[t.is_wan].values())))
    t.carry(config, "gradient_accumulation_steps", "gradient_accumulation_steps", positive_integer, 1)
    mode = config.get("video_clip_mode", choice("single_beginning single_middle multiple_overlapping"), "")
    shared = {"caption_dropout_rate": config.get("uncond_fraction", fraction) or None} | caption_values(t, model)
    if named := config.need("dataset", path, None):
        add_dataset(t, named, "dataset", shared, batches, mode)
    for index, named in enumerate(config.get("eval_datasets", each(_eval_file), []), 1):
        add_dataset(t, named, f"eval_datasets[{index}]", {"validation_split": 1}, batches, mode)
        t.differs.append(
            "All eval_datasets give one validation loss, and a copy of one of their images is not trained."
        )


def _step_size(t: Translation) -> int:
    return int(t.values["train_batch_size"] * t.values["gradient_accumulation_steps"])


def _set_optimizer(t: Translation, config: Table, optimizer: Table) -> None:
    name = optimizer.need("type", lower_text, "adamw")
    if config.has("force_constant_lr"):
        t.carry(config, "force_constant_lr", "learning_rate", non_negative, 0)
        optimizer.ignore(["lr"], "force_constant_lr replaces it")
    else:
        t.carry(optimizer, "lr", "learning_rate", non_negative, 1.0 if "prodigy" in name or "dadapt" in name else 1e-3)
        if name == "automagic" and not optimizer.has("lr"):
            t.values["learning_rate"] = 0
    releases = optimizer.get("gradient_release", loose_flag)
    half_life = optimizer.get("beta2_half_life", positive)
    optimizer.ignore(["kahan_sum", "foreach", "fused"], "updates are always exact, and the kernel is chosen for you")
    arguments = {key: optimizer.get(key, argument) for key in optimizer.rest()}
    if half_life and isinstance(betas := arguments.get("betas"), tuple):
        arguments["betas"] = (*betas[:1], 0.5 ** (_step_size(t) / half_life))
    is_class = any(package.module == "pytorch_optimizer" and package.spelling(name) for package in PACKAGES)
    ours = _OPTIMIZERS.get(name, f"pytorch_optimizer.{name}" if is_class else name)
    if name == "adamw_optimi" and arguments.keys() <= _OPTIMI_DEFAULTS.keys():
        ours = "AdamW"
        arguments = _OPTIMI_DEFAULTS | arguments
    if name in ("adamw_optimi", "adamw8bitkahan"):
        t.differs.append(
            f"{name} sums bf16 updates by Kahan's method. {ours} needs none here, where no update is lost."
        )
    set_optimizer(t, optimizer, "type", ours, arguments)
    clip = config.get("gradient_clipping", non_negative, 1.0)
    t.set(config, "gradient_clipping", max_grad_norm=0 if releases else clip)
    if releases:
        t.differs.append("gradient_release updates after each micro-batch, without clipping. We update once a step.")


def _set_schedule(t: Translation, config: Table) -> None:
    if config.has("force_constant_lr"):
        return config.ignore(["lr_scheduler", "warmup_steps"], "force_constant_lr replaces it")
    schedule = config.get("lr_scheduler", choice("constant linear cosine"), "constant")
    rate = t.values["learning_rate"]
    if schedule == "cosine" and rate > _COSINE_FLOOR:
        t.set(config, "lr_scheduler", lr_scheduler="cosine_with_min_lr", lr_scheduler_min_lr_ratio=_COSINE_FLOOR / rate)
    else:
        t.set(config, "lr_scheduler", lr_scheduler="constant" if schedule == "cosine" else schedule)
    warmup = t.carry_if_on(config, "warmup_steps", "lr_warmup_steps", natural)
    if schedule != "constant" and (warmup or config.has("max_steps")):
        t.differs.append(
            "diffusion-pipe's decay is as long as all epochs, so a warm-up or max_steps cuts off its end. Ours ends "
            "with the run."
        )


def _set_loss(t: Translation, config: Table) -> None:
    for key, loss in (("pseudo_huber_c", "smooth_l1"), ("smooth_l1_beta", "smooth_l1"), ("huber_delta", "huber")):
        if threshold := config.get(key, positive):
            set_huber(t, config, key, loss, threshold)


def _set_output(t: Translation, config: Table) -> None:
    folder = config.get("output_dir", path)
    t.set(config, "output_dir", output_dir=folder, output_name=(folder and folder.name.strip(" .")) or None)
    t.carry(config, "save_dtype", "save_precision", precision, t.values.get("mixed_precision"))
    t.carry_if_on(config, "checkpoint_every_n_minutes", "save_state_every_n_minutes", non_negative)
    for theirs, ours in (("save", "save"), ("eval", "validate")):
        keys = [f"{theirs}_every_n_{unit}" for unit in ("epochs", "steps", "examples")]
        if theirs == "eval" and all(subset.is_trained for subset in t.subsets):
            config.ignore(keys, "there are no validation images")
            continue
        t.carry_if_on(config, keys[0], f"{ours}_every_n_epochs", natural)
        t.carry_if_on(config, keys[1], f"{ours}_every_n_steps", natural)
        if examples := config.get(keys[2], natural):
            t.set(config, keys[2], **{f"{ours}_every_n_steps": max(examples // _step_size(t), 1)})
    monitoring = config.table("monitoring")
    if monitoring.get("enable_wandb", loose_flag):
        t.set(monitoring, "enable_wandb", log_with="wandb")
        t.carry_if_on(monitoring, "wandb_tracker_name", "log_tracker_name", loose_text)
        t.carry_if_on(monitoring, "wandb_run_name", "wandb_run_name", loose_text)
    else:
        monitoring.ignore(["wandb_tracker_name", "wandb_run_name"], "Weights & Biases is off")


def _checkpointing(value: Any) -> str | bool:
    return "unsloth" if isinstance(value, str) and value.lower() == "unsloth" else loose_flag(value)


def _set_memory(t: Translation, config: Table) -> None:
    if mode := config.get("activation_checkpointing", _checkpointing):
        offload = mode == "unsloth" or None
        t.set(config, "activation_checkpointing", gradient_checkpointing=True, cpu_offload_checkpointing=offload)
    t.carry_if_on(config, "blocks_to_swap", "blocks_to_swap", natural)
    t.carry_if_on(config, "compile", "torch_compile", loose_flag)


def translate(config: Table, t: Translation) -> None:
    model = config.table("model")
    set_files(t, model)
    if (adapter := config.table("adapter")).values:
        set_adapter(t, model, adapter)
    else:
        set_fine_tune(t, model)
    _set_length(t, config)
    _set_data(t, config, model)
    _set_optimizer(t, config, config.table("optimizer"))
    _set_schedule(t, config)
    set_timesteps(t, model)
    _set_loss(t, config)
    _set_memory(t, config)
    _set_output(t, config)
