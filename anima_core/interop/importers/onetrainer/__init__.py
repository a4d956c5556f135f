"""Translates OneTrainer's JSON. A preset leaves most keys out, and they get OneTrainer's defaults."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ....base.values import (
    choice,
    fraction,
    integer,
    loose_flag,
    loose_text,
    lower_text,
    non_negative,
    path,
    positive,
    positive_integer,
    precision,
)
from ....methods.lora.patterns import matching, require_pattern
from .. import models
from ..documents import has_run_file_keys
from ..layers import Chooser, freeze_layers, set_layers
from ..table import Table
from ..translation import Translation
from .concepts import add_concepts, add_samples
from .keys import LEFTOVERS
from .noise import set_loss, set_timesteps
from .optimizer import scaler, set_training

__all__ = ["LEFTOVERS", "NAME", "NEEDED_KEY", "recognises", "translate"]

NAME = "OneTrainer"
NEEDED_KEY = "model_type"
_OTHER_METHODS = {"embedding": "training an embedding", "fine_tune_vae": "fine-tuning the VAE"}
_UNITS = choice("epoch step second minute hour never always")
_MINUTES = {"second": 1 / 60, "minute": 1, "hour": 60}
_FILTER_KEYS = "layer_filter layer_filter_regex"
_LORA_KEYS = "lora_rank lora_decompose lora_decompose_output_axis".split()
_LOKR_KEYS = """lokr_dim lokr_decompose_both lokr_decompose_factor lokr_weight_decompose lokr_dora_on_output
lokr_full_matrix""".split()
_OWN_KEYS = """model_type training_method base_model_name concept_file_name concepts __version workspace_dir peft_type
output_model_destination output_model_format train_dtype layer_filter timestep_distribution""".split()


def recognises(document: Mapping[str, Any]) -> bool:
    return len(document.keys() & _OWN_KEYS) >= 2 and not has_run_file_keys(document)


def _set_files(t: Translation, config: Table, transformer: Table) -> None:
    if (kind := config.get("model_type", lower_text, "anima")) != "anima":
        models.refuse_model("model_type", kind.upper())
    text_encoder = config.table("text_encoder")
    vae = config.table("vae")
    base = config.get("base_model_name", path, Path("the base model"))
    t.set(config, "base_model_name", **{models.MODEL: base if models.is_single_file(base) else None})
    for part, ours in ((transformer, models.MODEL), (text_encoder, models.TEXT_ENCODER), (vae, "vae")):
        if models.is_single_file(file := part.get("model_name", path)):
            t.set(part, "model_name", **{ours: file})
        elif file:
            part.lacks("model_name", "it is not a safetensors file")
    models.use_published_anima(t, "base_model_name", base)
    models.start_anima(t, config)
    t.carry_if_on(text_encoder, "dropout_probability", "caption_dropout_rate", fraction)
    for part in (text_encoder, vae):
        part.ignore(part.rest(), "the encoders stay frozen, as they do in OneTrainer for Anima")


def _layer_filter(t: Translation, config: Table) -> Chooser:
    """Each of the filter's parts may match anywhere in a layer's name."""
    parts = [part.strip() for part in config.get("layer_filter", loose_text, "").split(",")]
    patterns = parts if config.get("layer_filter_regex", loose_flag) else list(map(re.escape, parts))

    def choose(names: Collection[str]) -> Collection[str]:
        with t.problems.collecting("layer_filter: "):
            for pattern in patterns:
                require_pattern(pattern)
                require_pattern(f".*(?:{pattern}).*")
            return {name for pattern in patterns for name in matching(f".*(?:{pattern}).*", names)}
        return names

    return choose


def _set_adapter(t: Translation, config: Table, transformer: Table) -> None:
    kind = config.get("peft_type", lower_text, "lora")
    if kind not in ("lora", "loha", "lokr"):
        t.refuse("peft_type", f"an adapter of the kind {kind.upper()}")
    is_lokr = kind == "lokr"
    rank_key, dora_key = ("lokr_dim", "lokr_weight_decompose") if is_lokr else ("lora_rank", "lora_decompose")
    rank = config.get(rank_key, positive_integer, 16)
    alpha = config.get("lora_alpha", positive, 1.0)
    t.start_adapter(config, f"{rank_key} lora_alpha", rank, alpha)
    t.set_network_args(config, "peft_type", algo=kind if kind in ("loha", "lokr") else None)
    config.ignore(_LORA_KEYS if is_lokr else _LOKR_KEYS, "it is for another kind of adapter")
    if is_lokr:
        factor = config.get("lokr_decompose_factor", integer)
        is_full = config.get("lokr_full_matrix", loose_flag) or None
        t.set_network_args(config, "lokr_decompose_factor lokr_full_matrix", factor=factor, full_matrix=is_full)
    on_output = config.get("lokr_dora_on_output" if is_lokr else "lora_decompose_output_axis", loose_flag, is_lokr)
    if config.get(dora_key, loose_flag) and kind != "loha":
        t.set_network_args(config, dora_key, dora_wd=True)
        t.differs += ["DoRA's magnitudes are along the input axis, the form that ComfyUI applies."] if on_output else []
    t.carry_if_on(config, "dropout_probability", "network_dropout", fraction)
    t.carry(config, "lora_model_name", "network_weights", path)
    set_layers(t, config, _FILTER_KEYS, _layer_filter(t, config))
    stored = transformer.get("weight_dtype", lower_text, "")
    if re.search("_8|w8|_4|gguf", stored):
        t.set(transformer, "weight_dtype", quantize="fp8" if stored.startswith("float") else "int8")
        t.differs += (
            [f"{stored.upper()} became 8-bit weights with 16-bit matmuls."] if not stored.endswith("_8") else []
        )


def _set_fine_tune(t: Translation, config: Table, transformer: Table) -> None:
    is_bf16 = transformer.get("weight_dtype", lower_text) == "bfloat_16"
    t.set(transformer, "weight_dtype", full_bf16=is_bf16 or None)
    t.set(config, "training_method", llm_adapter_lr=0)
    keys = ["peft_type", "lora_alpha", "lora_model_name", "dropout_probability", *_LORA_KEYS, *_LOKR_KEYS]
    config.ignore(keys, "it is for adapters")
    freeze_layers(t, config, _FILTER_KEYS, _layer_filter(t, config))


def _set_length(t: Translation, config: Table, transformer: Table) -> None:
    t.carry(config, "batch_size", "train_batch_size", positive_integer, 1)
    accumulation = t.carry(config, "gradient_accumulation_steps", "gradient_accumulation_steps", positive_integer, 1)
    epochs = t.carry(config, "epochs", "max_train_epochs", positive_integer, 100)
    t.problems.require(transformer.get("train", loose_flag, True), "transformer.train is off, so nothing is trained.")
    stop = transformer.get("stop_training_after", non_negative)
    unit = transformer.get("stop_training_after_unit", _UNITS)
    if unit not in (None, "never") and not (unit == "epoch" and (stop or 0) >= epochs):
        transformer.lacks("stop_training_after", f"the run trains for all its epochs, not for that many {unit}s")
    spans = " A step never spans two epochs here." if accumulation > 1 else ""
    t.differs.append(
        "OneTrainer drops the images of each bucket that do not fill a batch. We train them, and have more buckets, "
        f"so an epoch can have a few more steps.{spans}"
    )


def _set_interval(t: Translation, config: Table, key: str, ours: str, default: tuple[int, str]) -> None:
    every = config.get(key, non_negative, default[0])
    unit = config.get(f"{key}_unit", _UNITS, default[1])
    if unit == "never" or not (every or unit == "always"):
        return
    if unit in _MINUTES:
        every = t.values["max_train_epochs"] // 10
        unit = "epoch"
        t.differs.append(f"{key} is a time, and we count steps or epochs. It became a tenth of the run.")
    steps = 1 if unit == "always" else every / t.values["gradient_accumulation_steps"]
    name, number = ("epochs", every) if unit == "epoch" else ("steps", steps)
    t.set(config, f"{key} {key}_unit", **{f"{ours}_every_n_{name}": max(round(number), 1)})


def _set_output(t: Translation, config: Table) -> None:
    file = config.get("output_model_destination", path, Path("models/model.safetensors"))
    name = file.stem if file.suffix.lower() in (".safetensors", ".ckpt") else file.name
    t.set(config, "output_model_destination", output_dir=file.parent, output_name=name)
    t.carry(config, "output_dtype", "save_precision", precision, "fp32")
    is_kohya = config.get("output_model_format", lower_text, "").startswith(("kohya", "legacy", "safetensors"))
    key_style = "kohya" if is_kohya else "comfyui"
    t.set(config, "output_model_format", lora_key_style=key_style if t.is_adapter else None)
    _set_interval(t, config, "save_every", "save", (0, "never"))
    for key, ours, default, is_on in (
        ("sample_after", "sample", (10, "minute"), bool(t.prompts)),
        ("validate_after", "validate", (1, "epoch"), not all(subset.is_trained for subset in t.subsets)),
    ):
        if is_on:
            _set_interval(t, config, key, ours, default)
        else:
            config.ignore([key, f"{key}_unit"], f"there is nothing to {ours}")
    if (unit := config.get("backup_after_unit", _UNITS, "minute")) in _MINUTES and config.has("backup_after"):
        minutes = config.get("backup_after", non_negative, 0) * _MINUTES[unit]
        t.set(config, "backup_after backup_after_unit", save_state_every_n_minutes=minutes or None)
    else:
        config.ignore(["backup_after", "backup_after_unit"], "a run keeps its latest state and resumes by itself")


def _set_memory(t: Translation, config: Table, transformer: Table) -> None:
    t.carry(config, "train_dtype", "mixed_precision", precision, "fp16")
    t.carry_if_on(config, "compile", "torch_compile", loose_flag)
    older = config.get(
        "gradient_checkpointing", lambda mode: mode is True or (mode and lower_text(mode) != "off"), True
    )
    t.carry_if_on(transformer, "gradient_checkpointing", "gradient_checkpointing", loose_flag, bool(older))
    transformer.ignore(["dropout_probability"], "OneTrainer does not use it for Anima")


def translate(config: Table, t: Translation) -> None:
    transformer = config.table("transformer")
    _set_files(t, config, transformer)
    method = config.get("training_method", choice("lora fine_tune embedding fine_tune_vae"), "fine_tune")
    if method in _OTHER_METHODS:
        t.refuse("training_method", _OTHER_METHODS[method])
    (_set_fine_tune if method == "fine_tune" else _set_adapter)(t, config, transformer)
    _set_length(t, config, transformer)
    add_concepts(t, config)
    add_samples(t, config)
    set_training(t, config, transformer)
    set_timesteps(t, config)
    set_loss(t, config, scaler(t, config, "loss_scaler"))
    _set_memory(t, config, transformer)
    _set_output(t, config)
