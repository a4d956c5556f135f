"""Converting a run file's values to `TrainSettings`, and back."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..adapters.metadata import network_module
from ..adapters.network_args import adapter_fields, network_args
from ..adapters.settings import LoraSettings
from ..base.errors import AnimaError, require
from ..base.settings import groups_of, settings_of, walk
from ..evaluation.prompts import located, sampler_defaults
from ..sampling.euler import Sampler
from ..training.optim.kinds import KINDS
from ..training.settings import TrainSettings
from .arguments import spelled, spelled_literals
from .prompt_file import listed_prompts, read_prompts
from .run_keys import RUN_KEYS

Groups = dict[str, dict[str, Any]]
Note = Callable[[str], None]

# These keys are written even at their defaults, in this order. Any other is written only when it is in use, so that a
# run file that uses no new feature stays the same, and older versions can still read it.
_ALWAYS_WRITTEN = """network_dim network_alpha network_dropout scale_weight_norms network_weights dim_from_weights
self_attn_lr cross_attn_lr mlp_lr llm_adapter_lr mod_lr full_bf16 stochastic_rounding max_train_steps max_train_epochs
train_batch_size gradient_accumulation_steps seed learning_rate max_grad_norm lr_scheduler lr_warmup_steps
lr_scheduler_num_cycles lr_scheduler_power lr_scheduler_min_lr_ratio ema_decay timestep_sampling weighting_scheme
loss_type huber_schedule sigmoid_scale discrete_flow_shift logit_mean logit_std mode_scale min_timestep max_timestep
ip_noise_gamma huber_c huber_scale ip_noise_gamma_random_strength mixed_precision gradient_checkpointing
blocks_to_checkpoint lean_activations cpu_offload_checkpointing blocks_to_swap memory_limit_gb retry_out_of_memory
fused_backward_pass torch_compile attention split_attn quantize output_dir output_name save_precision
lora_key_style""".split()
_WRITTEN_WITH_THEIR_GROUP = """keep_state sample_at_first log_with log_tracker_name wandb_offline metadata_caption_words
no_metadata""".split()


def _build(cls: type, name: str, groups: Groups, locate: Callable[[Path], Path], **given: Any) -> Any:
    """Create a settings object and the groups in it, except those `given`. Input files go through `locate`."""
    values = dict(groups.get(name, {}))
    for declared in settings_of(cls):
        if declared.type is Path and declared.changes_result and declared.name in values:
            values[declared.name] = locate(values[declared.name])
    for inner in groups_of(cls):
        is_on = inner.default is not None or any(groups.get(part) for part, _, _ in walk(inner.name, inner.type))
        if is_on and inner.name not in given:
            values[inner.name] = _build(inner.type, inner.name, groups, locate)
    return cls(**values | given)


def _adapter(groups: Groups, locate: Callable[[Path], Path], note: Note) -> LoraSettings | None:
    special, given = groups["special"], groups["lora"]
    has_network_key = given.keys() & {"rank", "alpha"} or special.keys() & {"module", "unet_only", "unet_lr"}
    if not (has_network_key or any(given.values()) or special.get("network_args")):
        note("The run file has no network_module, so this is a full fine-tune and not a LoRA.")
        return None
    if not special.get("unet_only"):
        note("Qwen3 stays frozen, as if network_train_unet_only were set.")
    given_names = {name for name, value in groups.pop("fine_tune", {}).items() if value is not False}
    if idle := [key for key, f in RUN_KEYS.fields.items() if f.group == "fine_tune" and f.name in given_names]:
        note(f"No effect from {', '.join(idle)}: it is for full fine-tunes. An adapter's rates are network_reg_lrs.")
    try:
        arguments = adapter_fields(special.get("network_args", {}), note)
    except AnimaError as error:
        raise AnimaError(f"in network_args, {error}") from None
    arguments["targets"] = replace(arguments["targets"], **groups["targets"])
    return _build(LoraSettings, "lora", groups, locate, **{"kind": special.get("module", "lora"), **arguments})


def _optimizer_values(groups: Groups) -> dict[str, Any]:
    special = groups["special"]
    kinds = {kind for kind in ("adamw8bit", "lion") if special.get(kind)} | {special.get("optimizer")} - {None}
    require(len(kinds) <= 1, "optimizer_type, use_8bit_adam and use_lion_optimizer name different optimizers.")
    rate = {"learning_rate": special["unet_lr"]} if "unet_lr" in special else {}
    return groups["optimizer"] | special.get("optimizer_args", {}) | rate | {"kind": next(iter(kinds), "adamw")}


def _memory_values(groups: Groups, is_adapter: bool, note: Note) -> dict[str, Any]:
    """Merge the several keys that sd-scripts has for some settings. The declared key wins."""
    aliases = {name: value for name, value in groups["memory_alias"].items() if value is not None}
    values: dict[str, Any] = {"attention": "xformers"} if groups["special"].get("xformers") else {}
    values |= aliases | groups["memory"]
    if aliases.get("offload_activations"):
        values["offload_activations"] = True
    if is_adapter and values.pop("fused_backward", False):
        note("No effect from fused_backward_pass: it is for full fine-tunes.")
    return values


def read_settings(
    groups: Groups, locate: Callable[[Path], Path], note: Note, sampler: Sampler | None = None
) -> TrainSettings:
    """Build the settings from what `gather` found. `sampler` supplies the defaults for the previews' prompts."""
    groups = copy(groups)
    lora, prompts = _adapter(groups, locate, note), groups["special"].get("prompts")
    defaults = sampler_defaults(sampler or Sampler())
    if isinstance(prompts, Path):
        prompts = read_prompts(locate(prompts), note, locate, defaults)
    else:
        prompts = located(listed_prompts(prompts, defaults, note, "a list of prompts"), locate) if prompts else ()
    groups["previews"] = groups["previews"] | {"prompts": prompts}
    groups["optimizer"], groups["memory"] = _optimizer_values(groups), _memory_values(groups, lora is not None, note)
    if "folder" in groups["tracking"]:
        groups["tracking"] = {"trackers": "tensorboard"} | groups["tracking"]
    return _build(TrainSettings, "train", groups, locate, lora=lora)


def _declared_values(settings: TrainSettings) -> dict[str, Any]:
    always, others = {}, {}
    for name, group, is_off_by_default in walk("train", settings):
        if name == "fine_tune" and settings.lora:
            continue
        for declared in (one for one in settings_of(type(group)) if not (one.in_network_args or one.custom_key)):
            key, value = declared.key, getattr(group, declared.name)
            with_its_group = is_off_by_default or (key in _WRITTEN_WITH_THEIR_GROUP and group != type(group)())
            if key in _ALWAYS_WRITTEN:
                always[key] = value
            elif value != "" and (value != declared.default or with_its_group):
                others[key] = value
    return {key: always[key] for key in _ALWAYS_WRITTEN if key in always} | others


def settings_values(settings: TrainSettings, prompts_file: Path) -> dict[str, Any]:
    """List the settings by their run-file keys, in the order in which they are written."""
    optimizer, lora = settings.optimizer, settings.lora
    values: dict[str, Any] = {}
    if lora:
        values["network_module"] = network_module(lora) or "networks.lora_anima"
        values["network_train_unet_only"] = True
        values["network_args"] = spelled(network_args(lora)) or None
    values["optimizer_type"] = KINDS[optimizer.kind].title
    values["optimizer_args"] = spelled_literals(optimizer.given_arguments)
    return values | _declared_values(settings) | {"sample_prompts": prompts_file if settings.previews.prompts else None}
