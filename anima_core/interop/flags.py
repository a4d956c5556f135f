"""Run-file keys as flags on a command line, in sd-scripts' syntax."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..base.errors import require
from ..base.keys import Keys
from .literals import entries_of, literal
from .run_keys import RUN_KEYS

_FLAG = re.compile(r"--([A-Za-z][\w-]*(?:(?<=_args)\.\w+)?)(?:=(.*))?", re.S)
_SWITCH_WORDS = {"true": True, "false": False}
ARGUMENT_LISTS = ("network_args", "optimizer_args")
"""A flag such as `--optimizer_args.weight_decay` sets one entry of these, and keeps the others."""
_LISTS = frozenset("network_args optimizer_args lr_scheduler_args base_weights base_weights_multiplier".split())
_LISTS |= {"extra_resolutions", "target_frames"}
_SAME_SETTING = (
    "learning_rate unet_lr",
    "max_train_steps max_train_epochs",
    "optimizer_type use_8bit_adam use_lion_optimizer",
    "network_module lora_type LoRA_type",
    "attention attn_mode xformers flash_attn sage_attn",
    "cpu_offload_checkpointing gradient_checkpointing_cpu_offload unsloth_offload_checkpointing",
    "quantize fp8_scaled",
    "quantize_text_encoder fp8_t5",
    "torch_compile compile",
    "discrete_flow_shift flow_shift",
    "pretrained_model_name_or_path dit",
    "qwen3 t5 text_encoder",
)
"""Keys of which one wins over the others. A flag has to displace them all, or it could have no effect."""
_DISPLACED = {key: keys.split() for keys in _SAME_SETTING for key in keys.split()} | {
    "train_data_dir": ["dataset_config", "general", "datasets"],
    "dataset_config": ["general", "datasets"],
    "lr_scheduler": ["lr_scheduler_type", "lr_scheduler_args"],
}


def _is_switch(key: str, keys: Keys) -> bool:
    try:
        keys.fields[key].parser(True)
    except ValueError:
        return False
    return True


def _takes_text(key: str, keys: Keys) -> bool:
    return (
        key == "config_file" or "." in key or (key in keys.fields and key not in _LISTS and not _is_switch(key, keys))
    )


def _taken(key: str, words: list[str], keys: Keys) -> int:
    """Count how many of the words after a flag are its value."""
    if _takes_text(key, keys):
        require(bool(words), f"--{key} needs a value.")
        return 1
    if key in keys.fields and key not in _LISTS:
        return int(bool(words) and words[0].lower() in _SWITCH_WORDS)
    return len(words) - (bool(words) and "=" not in words[-1] and words[-1].lower().endswith((".toml", ".json")))


def flag_value(key: str, words: list[str], keys: Keys = RUN_KEYS) -> Any:
    """Convert a flag's words to the value that a run file would have."""
    if key in _LISTS:
        return words if key.endswith("_args") or key.startswith("base_") else " ".join(words)
    if not words:
        return True
    if _takes_text(key, keys):
        return words[0]
    return literal(words[0]) if len(words) == 1 else words


def _joined(key: str, earlier: Any, later: Any) -> Any:
    """The value of a repeated flag. Lists accumulate, and any other flag may only repeat its value."""
    if key not in _LISTS:
        require(earlier == later, f"--{key} is given twice, with different values, and takes only one.")
        return later
    if isinstance(later, str):
        return f"{earlier} {later}"
    return earlier + later


def _require_one_value_each(key: str, entries: list[str]) -> None:
    given: dict[str, str] = {}
    for entry in entries_of(entries, several_in_one=key == "optimizer_args"):
        name, _, value = map(str.strip, entry.partition("="))
        require(given.setdefault(name, value) == value, f"--{key} has {name} twice, with different values.")


def parse_flags(words: Sequence[str], keys: Keys = RUN_KEYS) -> tuple[list[str], dict[str, Any]]:
    """Split a command line into its plain words and its flags' values. A flag with no value is true."""
    groups: list[tuple[re.Match[str] | None, list[str]]] = [(None, [])]
    for word in words:
        if flag := _FLAG.fullmatch(word):
            groups.append((flag, []))
        else:
            groups[-1][1].append(word)
    plain: list[str] = []
    values: dict[str, Any] = {}
    for flag, after in groups:
        if flag:
            key = flag[1].replace("-", "_")
            count = _taken(key, after, keys) if flag[2] is None else 0
            value = flag_value(key, after[:count] if flag[2] is None else [flag[2]], keys)
            values[key] = _joined(key, values[key], value) if key in values else value
        plain += after[count:] if flag else after
    for key in ARGUMENT_LISTS:
        _require_one_value_each(key, values.get(key, []))
    return plain, values


def _with_entry(values: Mapping[str, Any], key: str, text: str) -> dict[str, Any]:
    """Replace one entry in a list of arguments. An empty text removes it."""
    into, _, name = key.partition(".")
    require(into in ARGUMENT_LISTS, f"--{key} is no key. Only {' and '.join(ARGUMENT_LISTS)} have entries.")
    try:
        entries = entries_of(values.get(into) or [], several_in_one=into == "optimizer_args")
    except ValueError:  # a malformed list is reported when it is parsed
        return {}
    kept = [entry for entry in entries if entry.partition("=")[0].strip() != name]
    return {into: kept + ([f"{name}={text}"] if text else [])}


def overridden(values: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    displaced = {other for key in flags for other in _DISPLACED.get(key, ())}
    result = {key: value for key, value in values.items() if key not in displaced}
    result |= {key: value for key, value in flags.items() if "." not in key}
    for key in (key for key in flags if "." in key):
        result |= _with_entry(result, key, str(flags[key]))
    return result
