"""How each tool arranges its files, and the values that it works out before it starts sd-scripts.

A layout takes a file's tables, and returns flat values. Datasets in the file stay under `general` and `datasets`.
"""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...base.errors import AnimaError, Problems
from ...base.toml_file import parse_toml, read_toml
from ...base.values import integer, integers, number, parsed, path, text
from ..flags import parse_flags
from .tools import Values, is_on, tools_of
from .translation import add_arguments

_MAX_BASES = 8


@dataclass(frozen=True)
class Context:
    file: Path
    locate: Callable[[Path], Path]
    note: Callable[[str], None]
    problems: Problems

    def nearby(self, *names: str) -> Path | None:
        """Find the first of some files that a tool keeps in fixed places around its config."""
        for name in names:
            with suppress(AnimaError):
                if os.path.isfile(found := self.locate(Path(os.path.abspath(self.file.parent / name)))):
                    return found
        return None


def flat(document: Mapping[str, Any], context: Context) -> Values:
    """sd-scripts' own layout: keys in any sections."""
    values: Values = {}
    for key, value in document.items():
        is_section = isinstance(value, dict) and not (key == "general" and "datasets" in document)
        for name, inner in (flat(value, context) if is_section else {key: value}).items():
            if inner is not None:
                is_same = name not in values or values[name] == inner
                values[name] = inner
                context.problems.require(is_same, f"{name} is set twice, to different values. Keep one.")
    return values


def _lines(value: Any) -> list[str]:
    """Split a form's text box into its lines."""
    lines = map(str, value) if isinstance(value, list) else str(value).splitlines()
    return [line.strip() for line in lines if line.strip()]


def _is_blank(key: str, value: Any) -> bool:
    """Some of the form's numbers are text. Buckets are on here unless they are turned off."""
    return key != "enable_bucket" and (not value or value in ("0", "0.0"))


def kohya_ss_saved(document: Mapping[str, Any], context: Context) -> Values:
    """The GUI leaves out whatever is empty or 0, and has its own fields for Anima beside those of other models."""
    values = {key: value for key, value in flat(document, context).items() if not _is_blank(key, value)}
    if values.get("anima_attn_mode") == "torch":  # it then leaves the choice to its field `xformers`
        del values["anima_attn_mode"]
    if anima := {key: values.pop(key) for key in list(values) if key.startswith("anima_")}:
        is_anima = anima.pop("anima_checkbox", not any(key.endswith("_checkbox") for key in document))
        others = "vae discrete_flow_shift timestep_sampling weighting_scheme logit_mean logit_std mode_scale".split()
        for key in others if is_anima else ():
            values.pop(key, None)
        values |= {key.removeprefix("anima_"): value for key, value in anima.items() if is_anima}
    if epochs := values.pop("epoch", None):
        values.setdefault("lr_scheduler_num_cycles", epochs)
        if not values.keys() & {"max_train_steps", "max_train_epochs", "dataset_config"}:
            values["max_train_epochs"] = epochs
    if percent := parsed("lr_warmup", values.pop("lr_warmup", 0), number):
        values.setdefault("lr_warmup_steps", min(percent / 100, 0.999))
    if "LoRA_type" in values:
        values["network_train_unet_only"] = not values.get("text_encoder_lr")
    if prompts := values.pop("sample_prompts", ""):
        values["sample_prompts"] = [line for line in _lines(prompts) if not line.startswith("#")]
    typed = parsed("additional_parameters", values.pop("additional_parameters", ""), _shell_words)
    return values | parse_flags(typed)[1]


def _shell_words(value: Any) -> list[str]:
    try:
        return shlex.split(text(value).replace("\\", "\\\\"))
    except ValueError:
        raise ValueError("options such as --seed 1, with every quote closed") from None


def lora_scripts(document: Mapping[str, Any], context: Context) -> Values:
    """A preset has `[metadata]` and `[data]`. The form's `lora_type` wins over the hidden fields that it sets."""
    about = document.get("metadata") if "data" in document else None
    values = flat(_table(document, "data") if isinstance(about, dict) else document, context)
    if isinstance(about, dict):
        values.setdefault("model_train_type", about.get("train_type", ""))
    if custom := values.pop("ui_custom_params", ""):
        values |= flat(parse_toml(parsed("ui_custom_params", custom, text), "ui_custom_params"), context)
    if "finetune" in str(values.get("model_train_type")):
        values = {key: v for key, v in values.items() if not key.startswith(("network_", "lora_type", "unet_lr"))}
    if values.get("lora_type"):
        values = {key: value for key, value in values.items() if key not in ("network_module", "lycoris_algo")}
    for into in ("network_args", "optimizer_args"):
        if custom := values.pop(f"{into}_custom", ""):
            values[into] = _lines(values.get(into, "")) + _lines(custom)
    if betas := [values.pop(key) for key in ("ademamix_beta1", "ademamix_beta2", "ademamix_beta3") if key in values]:
        values |= {"betas": tuple(betas)} if "ademamix" in str(values.get("optimizer_type")).lower() else {}
    for key in ("base_weights", "base_weights_multiplier"):
        if isinstance(values.get(key), str):
            values[key] = _lines(values[key]) if values.get("enable_base_weight", True) else []
    if "multires_per_image" in values:
        sizes = parsed("target_res", values.pop("target_res", []), integers)
        if values.pop("multires_per_image") and sizes:
            values |= {"resolution": max(sizes), "extra_resolutions": sorted(sizes)[:-1]}
    return _with_form_prompts(values)


def _with_form_prompts(values: Values) -> Values:
    prompts = _lines(values.pop("positive_prompts", ""))
    written = values.get("sample_prompts")
    if values.get("enable_preview") is False:
        return {key: value for key, value in values.items() if key not in ("sample_prompts", "prompt_file")}
    if isinstance(written, str) and " --" in written:
        values["sample_prompts"] = _lines(written)
    elif prompts and not (written or values.get("prompt_file")):
        values["sample_prompts"] = [{"prompt": prompt} for prompt in prompts]
    return values


def standalone(document: Mapping[str, Any], context: Context) -> Values:
    """A job's folder has its dataset and prompts, and the models are in the settings two folders up."""
    values = flat(document, context)
    if not values.keys() & {"dataset_config", "train_data_dir", "datasets"}:
        if dataset := context.nearby("dataset.toml"):
            values["dataset_config"] = str(dataset)
        wants_previews = any(values.get(key) for key in ("sample_every_n_steps", "sample_every_n_epochs"))
        if wants_previews and (prompts := context.nearby("sample_prompts.txt")):
            values.setdefault("sample_prompts", str(prompts))
    if not values.keys() & {"qwen3", "qwen3_path"}:
        settings = context.nearby("global_config.toml", "../../global_config.toml")
        models = flat(read_toml(settings, context.note), context) if settings else {}
        values = {key: models[key] for key in ("dit_path", "qwen3_path", "vae_path") if key in models} | values
    if values.get("timestep_sample_method") and values.get("weighting_scheme") in ("logit_normal", "mode"):
        del values["weighting_scheme"]  # that trainer draws by timestep_sample_method alone
    return values


def easy_training(document: Mapping[str, Any], context: Context) -> Values:
    """Each panel has `args` and `dataset_args`, and lists of arguments are tables."""
    values: Values = {}
    general: Values = {}
    for name, panel in document.items():
        if isinstance(panel, dict):
            general |= _table(panel, "dataset_args")
            values |= _table(panel, "args") | {k: v for k, v in panel.items() if k not in ("args", "dataset_args")}
        elif name != "subsets":
            values[name] = panel
    for into in ("network_args", "optimizer_args", "lr_scheduler_args"):
        if isinstance(values.get(into), dict):
            add_arguments(values, into, {name: v for name, v in values.pop(into).items() if v != ""})
    values = {key: {"true": True, "false": False}.get(str(value).lower(), value) for key, value in values.items()}
    if "batch_size" in general:
        values["train_batch_size"] = general.pop("batch_size")
    if "subsets" not in document:
        return values | general
    return values | {"general": general, "datasets": [{"subsets": document["subsets"]}]}


def _table(parent: Mapping[str, Any], key: str) -> Values:
    if not isinstance(table := parent.get(key, {}), dict):
        raise AnimaError(f"{key} must be a table.")
    return table


def _with_bases(document: Mapping[str, Any], context: Context, depth: int = 0) -> Values:
    """Lay a file over its `base_config`, or a method file over the `base.toml` of its checkout."""
    values = flat({key: value for key, value in document.items() if key not in ("variant", "gui")}, context)
    file = context.file
    named = values.pop("base_config", "")
    if named:
        context.problems.require(depth < _MAX_BASES, "base_config leads in a circle.")
        wanted = parsed("base_config", named, path)
        base = context.nearby(str(wanted), os.path.abspath(wanted)) if depth < _MAX_BASES else None
        context.problems.require(base or depth == _MAX_BASES, f"base_config names {wanted}, which was not found.")
    elif file.name == "base.toml":
        base = context.nearby("preprocess.toml")
    else:
        base = context.nearby("../base.toml") if depth == 0 and "network_module" not in values else None
    if base is None:
        return values
    below = Context(base, context.locate, context.note, context.problems)
    return _with_bases(read_toml(base, context.note), below, depth + 1) | values


def _filled_in(value: Any, paths: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _filled_in(inner, paths) for key, inner in value.items()}
    if isinstance(value, list):
        return [_filled_in(inner, paths) for inner in value]
    for name, folder in paths.items() if isinstance(value, str) else ():
        value = value.replace(f"{{{name}}}", folder)
    return value


def anima_lora(document: Mapping[str, Any], context: Context) -> Values:
    """Its dataset is a resized copy of `source_image_dir`. The originals are trained here, at their own sizes."""
    values = _with_bases(document, context)
    images = values.pop("source_image_dir", "") or values.get("resized_image_dir", "")
    if values.get("dataset_config") or values.get("train_data_dir"):
        values = {key: value for key, value in values.items() if key not in ("general", "datasets")}
    elif "datasets" in values:
        values["datasets"] = _filled_in(values["datasets"], {"resized_image_dir": str(images)})
    elif images:
        values["train_data_dir"] = images
    if sizes := parsed("target_res", values.pop("target_res", []), integers):
        values = {"resolution": max(sizes), "bucket_no_upscale": len(sizes) > 1} | values
    for theirs, ours in (("t_min", "min_timestep"), ("t_max", "max_timestep")):
        if theirs in values:
            values[ours] = 1000 * parsed(theirs, values.pop(theirs), number)
    if "ema" in values and not values.pop("ema"):
        values.pop("ema_decay", None)
    _take_caption_variants(values)
    _take_layers(values, context)
    return values


def _take_caption_variants(values: Values) -> None:
    """Tag dropout is part of the shuffled variants there, and is off without them."""
    switches = ("use_shuffled_caption_variants", "use_shuffled_caption_variants_only")
    given = [values.pop(key) for key in switches if key in values]
    count = values.pop("caption_shuffle_variants", None)
    if any(given):
        values |= {"shuffle_caption": True} | ({"caption_variants": count} if count else {})
    elif given or count:
        values.pop("caption_tag_dropout_rate", None)


def _take_layers(values: Values, context: Context) -> None:
    start, end, rank, alpha = (values.pop(k, None) for k in ("layer_start", "layer_end", "adaln_rank", "adaln_alpha"))
    if start is not None or end is not None:
        context.problems.require(end is not None, "layer_start needs layer_end, the first block that is not trained.")
        blocks = parsed("layer_start", start or 0, integer), parsed("layer_end", end or 1, integer) - 1
        add_arguments(values, "network_args", {"blocks": "{}-{}".format(*blocks)})
    if is_on(values.pop("train_adaln", False)):
        pattern = r"blocks.*adaln_modulation.*\.2"
        ranks = {"network_reg_dims": f"{pattern}={rank}", "alpha_follows_rank": True} if rank else {}
        add_arguments(values, "network_args", {"include_patterns": [pattern], **ranks})
        if rank or alpha:
            context.note("The modulation layers of train_adaln get the other layers' alpha / rank, and not their own.")


LAYOUTS = {layout.__name__: layout for layout in (kohya_ss_saved, lora_scripts, standalone, easy_training, anima_lora)}
"""By the name of the tool's file. Each that recognises a file arranges it, in this order."""


def flat_values(document: Mapping[str, Any], context: Context) -> Values:
    """Arrange a file's tables as flat values, which still have its tools' keys."""
    tools = {tool.id for tool in tools_of(document)}
    values = dict(document)
    for layout in [LAYOUTS[name] for name in LAYOUTS if name in tools] or [flat]:
        values = layout(values, context)
    return values
