"""Translates ai-toolkit's YAML or JSON."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ....base.errors import AnimaError, require
from ....base.values import (
    each,
    fraction,
    integer,
    loose_flag,
    loose_text,
    lower_text,
    natural,
    non_negative,
    path,
    positive_integer,
    precision,
)
from .. import models
from ..documents import has_run_file_keys, lower_keys
from ..layers import Chooser, freeze_layers, set_layers
from ..table import Table
from ..translation import Translation
from . import wan
from .datasets import add_datasets, add_samples
from .keys import LEFTOVERS
from .training import set_length, set_loss, set_timesteps, set_training

__all__ = ["LEFTOVERS", "NAME", "NEEDED_KEY", "recognises", "translate"]

NAME = "ai-toolkit"
NEEDED_KEY = "config.process"
_TRAINERS = ("sd_trainer", "ui_trainer", "diffusion_trainer")
_FILTER_KEYS = "only_if_contains ignore_if_contains"
_OLDER_FLAGS = {"is_flux": "FLUX", "is_xl": "SDXL", "is_v3": "SD 3", "is_v2": "SD 2", "is_lumina2": "Lumina 2"}


def recognises(document: Mapping[str, Any]) -> bool:
    if "process" in lower_keys(document.get("config")):
        return True
    return len(document.keys() & {"job", "config", "process", "meta"}) >= 2 and not has_run_file_keys(document)


def _process(t: Translation, config: Table) -> Table:
    processes = config.tables("process")
    require(bool(processes), "config.process must be a list with one training process.")
    require(len(processes) == 1, f"config.process has {len(processes)} processes. Give each a file of its own.")
    process = processes[0]
    process.name = ""
    if (kind := process.need("type", lower_text, _TRAINERS[0])) not in _TRAINERS:
        what = "training a slider" if "slider" in kind else "another kind of job"
        instead = " For a slider, start from the template train_slider." if "slider" in kind else ""
        raise AnimaError(
            f"its process is {kind}, which is {what}. Anima Nodes imports {', '.join(_TRAINERS)}.{instead}"
        )
    return process


def _set_files(t: Translation, model: Table, options: Table) -> list[str]:
    """Return the experts of Wan 2.2 that are trained."""
    arch = model.get("arch", lower_text, "").partition(":")[0]
    label = model.label("name_or_path")
    named = model.need("name_or_path", path, Path())
    model.table("model_paths")
    if arch in wan.TASKS:
        return wan.set_files(t, model, options, arch, named)
    if arch != "anima":
        flagged = next((name for key, name in _OLDER_FLAGS.items() if model.values.get(key)), "")
        require(bool(arch or flagged), f"it needs model.arch, such as anima, {', '.join(wan.TASKS)}.")
        models.refuse_model("model.arch" if arch else "model", arch or flagged)
    t.set(model, "name_or_path", **{models.MODEL: named if models.is_single_file(named) else None})
    for key, ours in (("te_name_or_path", models.TEXT_ENCODER), ("vae_path", "vae")):
        t.set(model, key, **{ours: file if models.is_single_file(file := model.get(key, path)) else None})
    models.use_published_anima(t, label, named)
    models.start_anima(t, options, options.get("max_sequence_length", positive_integer, 512))
    return []


def _layer_filter(t: Translation, table: Table, only_blocks: bool) -> Chooser:
    only, ignored = (table.get(key, each(loose_text)) for key in _FILTER_KEYS.split())
    prefixes = ["transformer." if t.is_wan else "transformer.transformer."]
    if "dit_high_noise" in t.values:
        prefixes = ["transformer.transformer_1.", "transformer.transformer_2."]

    def is_chosen(name: str) -> bool:
        is_wanted = only is None or any(word in name for word in only)
        return is_wanted and ("blocks" in name or not only_blocks) and not any(word in name for word in ignored or ())

    return lambda names: [name for name in names if any(is_chosen(prefix + name) for prefix in prefixes)]


def _set_layers(t: Translation, network: Table, options: Table) -> None:
    given = network.table("network_kwargs")
    only_blocks = network.get("transformer_only", loose_flag, True)
    set_layers(t, given, _FILTER_KEYS, _layer_filter(t, given, only_blocks))
    if t.is_wan and not only_blocks:
        network.lacks("transformer_only", "only the layers in Wan's blocks are trained")
    if options.get("train_text_conditioner", loose_flag) and not t.is_wan:
        t.set_network_args(options, "train_text_conditioner", train_llm_adapter=True)
        t.differs.append("All layers in the LLM adapter's blocks are trained, and no others of it.")
    for key in ("rank_dropout", "module_dropout"):
        t.set_network_args(given, key, **{key: given.get(key, fraction) or None})


def _set_adapter(t: Translation, network: Table, options: Table) -> None:
    kind = network.get("type", lower_text, "lora")
    rank = network.get("rank", positive_integer, network.get("linear", positive_integer, 4))
    if kind not in ("lora", "lokr", "dora", "locon", "lycoris"):
        t.refuse(network.label("type"), f"an adapter of the kind {kind}")
    alpha = network.get("linear_alpha", non_negative, network.get("alpha", non_negative, 1.0))
    is_full = network.get("lokr_full_rank", loose_flag, True) if kind == "lokr" else False
    is_old_lokr = kind == "lokr" and t.is_wan and network.get("old_lokr_format", loose_flag) and not is_full
    if kind in ("locon", "lycoris") or is_old_lokr:
        t.start_adapter(network, "type rank linear linear_alpha alpha", rank, alpha or rank)
    else:
        t.start_adapter(network, "type rank linear", rank, rank)
        unread = f" It ignores linear_alpha = {alpha:g}." if alpha != rank and network.has("linear_alpha") else ""
        t.differs.append(f"ai-toolkit sets alpha to the rank for this model, so the scale is 1.{unread}")
    if kind == "lokr":
        factor = network.get("lokr_factor", integer)
        t.set_network_args(
            network, "type lokr_factor lokr_full_rank", algo="lokr", factor=factor, full_matrix=is_full or None
        )
    else:
        network.ignore(["lokr_factor", "lokr_full_rank"], "it is for another kind of adapter")
    if kind == "dora":
        t.set_network_args(network, "type", dora_wd=True)
        t.differs.append("DoRA's magnitudes are along the input axis, the form that ComfyUI applies.")
    t.carry_if_on(network, "dropout", "network_dropout", fraction)
    t.carry(network, "pretrained_lora_path", "network_weights", path)
    _set_layers(t, network, options)


def _set_fine_tune(t: Translation, model: Table, options: Table) -> None:
    t.set(model, "", full_bf16=t.values["mixed_precision"] == "bf16" or None)
    if not (options.get("train_text_conditioner", loose_flag) or t.is_wan):
        t.set(options, "train_text_conditioner", llm_adapter_lr=0)
    freeze_layers(t, model, _FILTER_KEYS, _layer_filter(t, model, only_blocks=False))


def _set_memory(t: Translation, model: Table, train: Table) -> None:
    t.carry_if_on(train, "gradient_checkpointing", "gradient_checkpointing", loose_flag, True)
    t.carry_if_on(model, "compile", "torch_compile", loose_flag)
    is_quantized = model.get("quantize", loose_flag, False)
    for flag, key, ours, applies in (
        ("quantize", "qtype", "quantize", t.is_adapter),
        ("quantize_te", "qtype_te", "quantize_text_encoder", t.is_wan),
    ):
        stored = model.get(key, lower_text, "qfloat8").partition("|")[0]
        if model.get(flag, loose_flag, is_quantized) and applies:
            t.set(model, f"{flag} {key}", **{ours: "fp8" if "float8" in stored else "int8"})
            t.differs += [f"{model.label(key)} = {stored} became 8 bits, the fewest here."] if "8" not in stored else []
        else:
            model.ignore([flag, key], "only Wan's text encoder and a frozen model are quantized, when that is on")


def _set_output(t: Translation, process: Table, name: str, per_step: int) -> None:
    folder = process.get("training_folder", path, Path("output"))
    t.set(process, "name training_folder", output_dir=folder / name, output_name=name)
    save = process.table("save")
    logging = process.table("logging")
    t.carry(save, "dtype", "save_precision", precision, "fp16")
    every = save.get("save_every", natural, 1000)
    t.set(save, "save_every", save_every_n_steps=max(every // per_step, 1) if every else None)
    kept = save.get("max_step_saves_to_keep", integer, 5)
    t.set(save, "max_step_saves_to_keep", save_last_n_checkpoints=kept if kept > 0 else None)
    if logging.get("use_wandb", loose_flag):
        t.set(logging, "use_wandb", log_with="wandb")
        t.carry_if_on(logging, "project_name", "log_tracker_name", loose_text, "ai-toolkit")
        t.carry_if_on(logging, "run_name", "wandb_run_name", loose_text)
    else:
        logging.ignore(["project_name", "run_name"], "Weights & Biases is off")


def _set_previews(t: Translation, sample: Table, train: Table, trigger: str, per_step: int) -> None:
    skips_first = train.get("skip_first_sample", loose_flag)
    if train.get("disable_sampling", loose_flag):
        return sample.leave_out("disable_sampling is on")
    every = sample.get("sample_every", natural, 100)
    add_samples(t, sample, trigger)
    if t.prompts:
        t.set(sample, "sample_every", sample_every_n_steps=max(every // per_step, 1) if every else None)
        t.set(train, "skip_first_sample", sample_at_first=False if skips_first else None)


def translate(top: Table, t: Translation) -> None:
    top.get("job", lower_text)
    config = top.table("config")
    process = _process(t, config)
    name = config.need("name", loose_text, "last")
    t.replacements["[name]"] = name
    process.parent = config
    model, train, network = (process.table(key) for key in ("model", "train", "network"))
    options = model.table("model_kwargs")
    experts = _set_files(t, model, options)
    if len(experts) == 2:
        wan.set_both_experts(t, options, train, network)
    t.carry(train, "dtype", "mixed_precision", precision, "fp32")
    t.problems.require(
        train.get("train_unet", loose_flag, True), "train.train_unet is off, and nothing else is trained here."
    )
    if process.has("network"):
        _set_adapter(t, network, options)
    else:
        _set_fine_tune(t, model, options)
    per_step = set_length(t, train)
    trigger = process.get("trigger_word", loose_text, "")
    t.carry(process, "training_seed", "seed", integer)
    add_datasets(t, process, train, trigger)
    set_training(t, train, per_step)
    set_timesteps(t, train, experts)
    set_loss(t, train)
    _set_memory(t, model, train)
    _set_output(t, process, process.get("name", loose_text, "") or "last", per_step)
    _set_previews(t, process.table("sample"), train, trigger, per_step)
