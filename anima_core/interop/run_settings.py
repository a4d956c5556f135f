"""Between a run file's keys and `TrainSettings`, in both directions."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..adapters.metadata import network_module
from ..adapters.network_args import adapter_fields, network_args
from ..adapters.settings import LoraSettings
from ..base.errors import AnimaError, require
from ..base.keys import spell
from ..evaluation.prompts import sampler_defaults
from ..sampling.euler import Sampler
from ..sampling.flow import NoiseSettings
from ..training.memory.settings import MemorySettings
from ..training.optim.kinds import KINDS
from ..training.optim.settings import OptimizerSettings
from ..training.settings import (
    FineTuneSettings,
    OutputSettings,
    PreviewSettings,
    SaveSettings,
    TrackerSettings,
    TrainSettings,
    ValidationSettings,
)
from ..weights.metadata import About
from .arguments import spelled
from .prompt_file import read_prompts
from .run_keys import RUN_KEYS

Groups = dict[str, dict[str, Any]]
Note = Callable[[str], None]


def _adapter(groups: Groups, locate: Callable[[Path], Path], note: Note) -> LoraSettings | None:
    special, given = groups["special"], dict(groups["lora"])
    says_so = given.keys() & {"rank", "alpha"} or special.keys() & {"module", "unet_only", "unet_lr"}
    if not (says_so or any(given.values()) or special.get("network_args")):
        note("The run file has no network_module, so this is a full fine-tune and not a LoRA.")
        return None
    if not special.get("unet_only"):
        note("Qwen3 stays frozen, as if network_train_unet_only were set.")
    given_names = {name for name, value in groups["fine_tune"].items() if value is not False}
    if idle := [key for key, f in RUN_KEYS.fields.items() if f.group == "fine_tune" and f.name in given_names]:
        note(f"No effect from {', '.join(idle)}: it is for full fine-tunes. An adapter's rates are network_reg_lrs.")
    if "start" in given:
        given["start"] = locate(given["start"])
    try:
        arguments = adapter_fields(special.get("network_args", {}), note)
    except AnimaError as error:
        raise AnimaError(f"in network_args, {error}") from None
    return LoraSettings(**{"kind": special.get("module", "lora"), **given, **arguments})


def _optimizer(groups: Groups) -> OptimizerSettings:
    special = groups["special"]
    kinds = {kind for kind in ("adamw8bit", "lion") if special.get(kind)} | set(
        filter(None, [special.get("optimizer")])
    )
    require(len(kinds) <= 1, "optimizer_type, use_8bit_adam and use_lion_optimizer name different optimizers.")
    rate = {"learning_rate": special["unet_lr"]} if "unet_lr" in special else {}
    return OptimizerSettings(
        **groups["optimizer"] | special.get("optimizer_args", {}) | rate, kind=next(iter(kinds), "adamw")
    )


def _memory(groups: Groups, is_adapter: bool, note: Note) -> MemorySettings:
    """sd-scripts has several keys for some settings. Ours win."""
    aliases = {name: value for name, value in groups["memory_alias"].items() if value is not None}
    values: dict[str, Any] = {"attention": "xformers"} if groups["special"].get("xformers") else {}
    values |= aliases | groups["memory"]
    if aliases.get("offload_activations"):
        values["offload_activations"] = True
    if is_adapter and values.pop("fused_backward", False):
        note("No effect from fused_backward_pass: it is for full fine-tunes.")
    return MemorySettings(**values)


def read_settings(
    groups: Groups, locate: Callable[[Path], Path], note: Note, sampler: Sampler | None = None
) -> TrainSettings:
    """`sampler` has the settings for what the previews' prompts leave out."""
    lora, prompts, tracking = _adapter(groups, locate, note), groups["special"].get("prompts"), groups["tracking"]
    prompts = read_prompts(locate(prompts), note, locate, sampler_defaults(sampler or Sampler())) if prompts else ()
    return TrainSettings(
        **groups["train"],
        lora=lora,
        optimizer=_optimizer(groups),
        noise=NoiseSettings(**groups["noise"]),
        memory=_memory(groups, lora is not None, note),
        output=OutputSettings(**groups["output"], about=About(**groups["about"])),
        fine_tune=FineTuneSettings(**{} if lora else groups["fine_tune"]),
        saving=SaveSettings(**groups["saving"]),
        previews=PreviewSettings(**groups["previews"], prompts=prompts),
        validation=ValidationSettings(**groups["validation"]),
        tracking=TrackerSettings(**{"trackers": "tensorboard" if "folder" in tracking else "none", **tracking}),
    )


def settings_values(settings: TrainSettings, prompts_file: Path) -> dict[str, Any]:
    """Every setting that changes the result, and whichever others are in use."""
    optimizer, lora = settings.optimizer, settings.lora
    moments = {name: getattr(optimizer, name) for name in ("betas", "eps", "weight_decay")}
    groups = {name: getattr(settings, name) for name in ("lora", "optimizer", "noise", "memory", "output")}
    values: dict[str, Any] = {}
    if lora:
        values["network_module"] = network_module(lora) or "networks.lora_anima"
        values["network_train_unet_only"] = True
        values["network_args"] = spelled(network_args(lora)) or None
    values["optimizer_type"] = KINDS[optimizer.kind].title
    values["optimizer_args"] = spelled(moments | dict(optimizer.arguments))
    values |= spell(RUN_KEYS, {"train": settings, **groups, "fine_tune": None if lora else settings.fine_tune})
    optional = {name: getattr(settings, name) for name in ("saving", "previews", "validation", "tracking")}
    for name, group in (optional | {"about": settings.output.about}).items():
        if group != type(group)():
            values |= {key: value for key, value in spell(RUN_KEYS, {name: group}).items() if value != ""}
    return values | {"sample_prompts": prompts_file if settings.previews.prompts else None}
