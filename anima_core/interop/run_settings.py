"""Converting a run file's values to `TrainSettings`, and back."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ..base.errors import Problems, require
from ..base.notes import Kind, Note, no_effect
from ..base.settings import groups_of, settings_of, walk
from ..base.text_file import read_text
from ..base.values import AUTO, lines, listed_lines
from ..methods.lora.metadata import network_module
from ..methods.lora.network_args import NETWORK_KEYS, adapter_fields, network_args
from ..methods.lora.settings import LoraSettings
from ..pipeline.prompts import Prompt, located, sampler_defaults
from ..sampling.euler import Sampler
from ..training.optim.kinds import KINDS
from ..training.settings import METHODS, TrainSettings
from .arguments import spelled_literals
from .guis.translation import not_implemented, own_network_args
from .literals import spelled
from .prompt_file import listed_prompts, read_prompts
from .run_keys import RUN_KEYS

Groups = dict[str, dict[str, Any]]


def _lines_of(file: Path) -> tuple[str, ...]:
    found = listed_lines(read_text(file).text)
    require(bool(found), f"{file} has no prompt. Write one on each line.")
    return found


@dataclass(frozen=True)
class _Builder:
    """Creates settings objects from what `gather` found, and collects whatever is wrong with them."""

    groups: Groups
    locate: Callable[[Path], Path]
    problems: Problems

    def build(self, cls: type, name: str, **given: Any) -> Any:
        """Create a settings object and the groups in it, except those `given`. Input files go through `locate`."""
        values = {field: value for field, value in self.groups.get(name, {}).items() if field not in given}
        for declared in settings_of(cls):
            if declared.type is Path and (declared.affects_result or declared.is_input) and declared.name in values:
                with self.problems.collecting():
                    values[declared.name] = self.locate(values[declared.name])
            elif declared.parse is lines and isinstance(file := values.get(declared.name), Path):
                del values[declared.name]
                with self.problems.collecting(f"in {declared.key}, "):
                    values[declared.name] = _lines_of(self.locate(file))
        for inner in groups_of(cls):
            parts = (part for part, _, _ in walk(inner.name, inner.type))
            if (inner.default is not None or any(map(self.groups.get, parts))) and inner.name not in given:
                kind = {"kind": self.groups["optimizer"]["kind"]} if inner.name == "optimizer" else {}
                values[inner.name] = self.build(inner.type, inner.name, **kind)
        return self.problems.build(partial(cls, **given), values) or cls()


def _network_args(given: Mapping[str, Any], note: Callable[[str], None], problems: Problems) -> dict[str, Any]:
    """Convert `network_args` to fields of `LoraSettings`."""
    arguments = dict(given)
    found = Problems()
    if re.fullmatch(r"anima|.*lycoris_anima_preset\.toml", str(arguments.get("preset"))):  # the GUIs' own presets
        note("The LyCORIS preset for Anima is taken as attention_and_mlp. train_llm_adapter=True adds the LLM adapter.")
        del arguments["preset"]
    fields = adapter_fields(own_network_args(arguments, NETWORK_KEYS, note, found), note, found)
    with problems.collecting("in network_args, "):
        found.raise_any()
    return fields


def _without_lacking(given: Mapping[str, Any], trains_text: bool, note: Callable[[str], None]) -> dict[str, Any]:
    """Take out the `network_args` that are usually idle, where they would change what is learned."""
    lacking = {}
    if given.get("dora_wd"):
        lacking["wd_on_output"] = "DoRA's magnitudes along the output axis"
    if trains_text:
        lacking["loraplus_text_encoder_lr_ratio"] = "a LoRA+ ratio of the text encoder's own"
    left_out = [key for key in lacking if given.get(key)]
    for key in left_out:
        note(not_implemented(lacking[key], key))
    return {key: value for key, value in given.items() if key not in left_out}


def _settle_text_encoder(groups: Groups, note: Callable[[str], None], problems: Problems) -> None:
    text = groups["text_encoder"]
    if groups["special"].get("unet_only"):
        problems.require(
            not text.get("only"), "network_train_unet_only and network_train_text_encoder_only exclude each other."
        )
        if text.pop("beside", False):
            note(no_effect(["train_text_encoder"], "network_train_unet_only is set"))
    elif not (text.get("beside") or text.get("only")):
        note(
            "Qwen3 stays frozen, as if network_train_unet_only were set. To train it, write train_text_encoder = true."
        )


def _other_method(groups: Groups) -> str:
    """The method that its own keys have chosen. A LoRA and a full fine-tune are told by sd-scripts' keys."""
    return next((name for name in METHODS if name not in ("lora", "fine_tune") and groups[name]), "")


def _adapter(builder: _Builder, note: Callable[[str], None]) -> LoraSettings | None:
    groups = builder.groups
    problems = builder.problems
    special = groups["special"]
    given = groups["lora"]
    has_network_key = given.keys() & {"rank", "alpha"} or special.keys() & {"module", "unet_only", "unet_lr"}
    if other := _other_method(groups):
        if "start" in given and hasattr(METHODS[other], "start"):
            groups[other] = {"start": given["start"]} | groups[other]
        if has_network_key:
            title = METHODS[other].title
            note(no_effect(["network_module", "network_dim"], f"{title} has the {other} keys in their place"))
        groups["text_encoder"] = {}
        return None
    if not (has_network_key or any(given.values()) or special.get("network_args")):
        note(
            Note("The run file has no network_module, so this is a full fine-tune and not a LoRA.", Kind.FULL_FINE_TUNE)
        )
        if groups["text_encoder"].pop("beside", False):
            note(no_effect(["train_text_encoder"], "only a LoRA can train the text encoder"))
        return None
    _settle_text_encoder(groups, note, problems)
    given_names = {name for name, value in groups.pop("fine_tune", {}).items() if value is not False}
    if idle := [key for key, f in RUN_KEYS.fields.items() if f.group == "fine_tune" and f.name in given_names]:
        note(no_effect(idle, "it is for full fine-tunes. An adapter's rates are network_reg_lrs"))
    trains_text = any(map(groups["text_encoder"].get, ("beside", "only")))
    arguments = _network_args(_without_lacking(special.get("network_args", {}), trains_text, note), note, problems)
    targets = replace(arguments.pop("targets"), **groups["targets"])
    groups["lora"] = given | {"kind": special.get("module", "lora")} | arguments
    lora: LoraSettings = builder.build(LoraSettings, "lora", targets=targets)
    if special.get("network_args", {}).get("rs_lora") is not True:
        return lora
    problems.require(
        not targets.ranks, "rs_lora=True is taken as a larger alpha, so it cannot go with network_reg_dims."
    )
    note(f"rs_lora scales by alpha / sqrt(rank), which is taken as network_alpha = {lora.alpha * lora.rank**0.5:g}.")
    return replace(lora, alpha=lora.alpha * lora.rank**0.5)


def _optimizer_values(groups: Groups, problems: Problems) -> dict[str, Any]:
    special = groups["special"]
    kinds = {kind for kind in ("adamw8bit", "lion") if special.get(kind)} | {special.get("optimizer")} - {None}
    problems.require(
        len(kinds) <= 1, "optimizer_type, use_8bit_adam and use_lion_optimizer name different optimizers. Keep one."
    )
    values = groups["optimizer"] | ({"learning_rate": special["unet_lr"]} if "unet_lr" in special else {})
    if values.get("learning_rate") == AUTO:
        values |= {"learning_rate": 1.0, "auto_rate": True}
    return values | special.get("optimizer_args", {}) | {"kind": min(map(str, kinds), default="adamw")}


def _memory_values(groups: Groups, is_adapter: bool, note: Callable[[str], None]) -> dict[str, Any]:
    """Merge the several keys that sd-scripts has for some settings. The declared key wins."""
    aliases = {name: value for name, value in groups["memory_alias"].items() if value is not None}
    values: dict[str, Any] = {"attention": "xformers"} if groups["special"].get("xformers") else {}
    values |= aliases | groups["memory"]
    if aliases.get("offload_activations"):
        values["offload_activations"] = True
    if is_adapter and values.pop("fused_backward", False):
        note(no_effect(["fused_backward_pass"], "it is for full fine-tunes"))
    return values


def _prompts(
    named: Path | list[Any] | None, locate: Callable[[Path], Path], note: Callable[[str], None], sampler: Sampler
) -> tuple[Prompt, ...]:
    if not isinstance(named, Path):
        return located(listed_prompts(named or [], sampler_defaults(sampler), note, "a list of prompts"), locate)
    if not (prompts := read_prompts(locate(named), note, locate, sampler_defaults(sampler))):
        note(f"{named.name} has no prompt, so there are no previews.")
    return prompts


def _saving_values(groups: Groups, problems: Problems) -> dict[str, Any]:
    count = groups["special"].get("checkpoint_count")
    epochs = groups["train"].get("epochs")
    problems.require(epochs or not count, "save_n_epoch_ratio needs max_train_epochs. Write save_every_n_steps.")
    return groups["saving"] | ({"every_epochs": max(epochs // count, 1)} if count and epochs else {})


def read_settings(
    groups: Groups,
    locate: Callable[[Path], Path],
    note: Callable[[str], None],
    sampler: Sampler | None = None,
    problems: Problems | None = None,
) -> TrainSettings:
    """Build the settings from what `gather` found. `sampler` supplies the defaults for the previews' prompts.

    With `problems`, what is wrong is added there, and gets its default.
    """
    groups = copy(groups)
    found = problems or Problems()
    builder = _Builder(groups, locate, found)
    lora = _adapter(builder, note)
    with found.collecting():
        prompts = _prompts(groups["special"].get("prompts"), locate, note, sampler or Sampler())
        groups["previews"] = groups["previews"] | {"prompts": prompts}
    groups["optimizer"], groups["saving"] = _optimizer_values(groups, found), _saving_values(groups, found)
    groups["memory"] = _memory_values(groups, bool(lora or _other_method(groups)), note)
    if "folder" in groups["tracking"]:
        groups["tracking"] = {"trackers": "tensorboard"} | groups["tracking"]
    settings: TrainSettings = builder.build(TrainSettings, "train", lora=lora)
    if problems is None:
        found.raise_any()
    return settings


def _declared_values(settings: TrainSettings) -> dict[str, Any]:
    """What changes the result is spelled out even at its default, unless its whole group is off."""
    values = {}
    for name, group, _ in walk("train", settings):
        if name == "fine_tune" and settings.method.freezes_model:
            continue
        is_on = getattr(group, "is_in_use", True)
        for declared in settings_of(type(group)):
            value = getattr(group, declared.name)
            is_wanted = value != declared.default or (is_on and declared.affects_result) or name in ("train", "output")
            if is_wanted and not (declared.in_network_args or declared.custom_key or value in ("", ())):
                values[declared.key] = value
    return values


def settings_values(settings: TrainSettings, prompts_file: Path) -> dict[str, Any]:
    """List the settings by their run-file keys, in the order in which they are written."""
    optimizer = settings.optimizer
    lora = settings.lora
    values: dict[str, Any] = {}
    if lora:
        values["network_module"] = network_module(lora) or "networks.lora_anima"
        values["network_train_unet_only"] = not settings.text_encoder.is_in_use
        values["network_args"] = spelled(network_args(lora)) or None
    values["optimizer_type"] = KINDS[optimizer.kind].title
    values["optimizer_args"] = spelled_literals(optimizer.given_arguments)
    values |= _declared_values(settings) | ({"learning_rate": AUTO} if optimizer.auto_rate else {})
    return values | {"sample_prompts": prompts_file if settings.previews.prompts else None}
