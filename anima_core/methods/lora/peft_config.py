"""The scale of adapters from PEFT and diffusers, which store it in their settings and not in `.alpha` tensors."""

from __future__ import annotations

import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import AliasChoices, BaseModel, Field, FiniteFloat, PositiveInt, ValidationError

from ...base.errors import AnimaError, first_line, require, some_of
from ...base.paths import as_on_disk
from ...base.text_file import read_text
from ...weights.lazy import Weights
from ...weights.metadata import HASH_KEY, OWN_RUN_KEYS
from .patterns import matching, require_pattern

METADATA_KEY, CONFIG_NAME = "lora_adapter_metadata", "adapter_config.json"
WRAPPER = "base_model.model."
COMPONENTS = ("transformer.", "text_conditioner.", "text_encoder.")
"""The prefixes of a diffusers pipeline's models, in both its tensors' keys and its settings."""
_WEIGHTS_NAME = "adapter_model.safetensors"
_SCALING = {"r", "lora_alpha", "alpha"}
_DEFAULT = 8
"""PEFT's default for both r and alpha."""
_COMFYUI_PREFIXES = ("diffusion_model.", "lora_unet_", "text_encoders.", "lora_te_")
_CHANGES_THE_BASE = re.compile("pissa|corda|olora|loftq|lora_ga", re.IGNORECASE)
"""These initialisations subtract the adapter's starting values from the base model."""


class _Config(BaseModel):
    """The fields of PEFT's `LoraConfig`, `LoHaConfig` and `LoKrConfig` that decide the scale."""

    r: PositiveInt | None = None
    alpha: Annotated[FiniteFloat, Field(validation_alias=AliasChoices("lora_alpha", "alpha"))] = _DEFAULT
    use_rslora: bool | None = False
    rank_pattern: dict[str, PositiveInt] | None = None
    alpha_pattern: dict[str, FiniteFloat] | None = None
    init_lora_weights: Any = True


class Layer(NamedTuple):
    """A layer without an alpha of its own."""

    module: str
    """Its path in the model that PEFT wrapped."""
    in_pipeline: str
    """Its path in a diffusers pipeline, which starts with one of `COMPONENTS`."""
    rank: int | None
    """None if the tensors do not show it, as in a LoKr of full matrices."""


class Scales(NamedTuple):
    by_layer: Mapping[Layer, float]
    """Those that are not 1."""
    source: str = ""
    notes: tuple[str, ...] = ()


def _by_pattern(patterns: Mapping[str, float] | None, modules: Collection[str]) -> dict[str, float]:
    """Give each module the value of the first pattern that matches the end of its path, from a dot on."""
    values: dict[str, float] = {}
    for pattern, value in (patterns or {}).items():
        require_pattern(pattern)
        values |= dict.fromkeys(matching(rf"(.*\.)?({pattern})", [m for m in modules if m not in values]), value)
    return values


def _configs(text: str) -> dict[str, _Config]:
    """Parse the settings of each component, by its prefix. Those of a single model have an empty one."""
    try:
        values = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise AnimaError(f"it is not JSON ({first_line(error)})") from error
    require(isinstance(values, dict), "it is not a JSON object")
    groups: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in values.items():
        component, dot, name = key.strip().lower().rpartition(".")
        groups[component + dot][name] = value
    try:
        return {name: _Config.model_validate(group) for name, group in groups.items() if group.keys() & _SCALING}
    except ValidationError as error:
        faults = (f"{'.'.join(map(str, e['loc']))} is {e['input']!r:.40} ({e['msg']})" for e in error.errors())
        raise AnimaError("; ".join(faults)) from error


def _by_rule(configs: Mapping[str, _Config], layers: Collection[Layer]) -> tuple[dict[Layer, float], list[str]]:
    """Compute `alpha / r`, or `alpha / sqrt(r)` for rsLoRA. Also describes the layers whose tensors have another r."""
    scales = dict[Layer, float]()
    misfits = list[str]()
    for component, config in sorted(configs.items()):  # a component's own settings come last, and so win
        modules = {
            layer: layer.in_pipeline.removeprefix(component) if component else layer.module
            for layer in layers
            if layer.in_pipeline.startswith(component)
        }
        ranks, alphas = (_by_pattern(p, modules.values()) for p in (config.rank_pattern, config.alpha_pattern))
        for layer, module in modules.items():
            rank = ranks.get(module) or config.r or layer.rank or _DEFAULT
            scales[layer] = alphas.get(module, config.alpha) / (math.sqrt(rank) if config.use_rslora else rank)
            if layer.rank not in (None, rank):
                misfits.append(f"{module} has rank {layer.rank}, not {rank}")
    return scales, misfits


def _scales(name: str, source: str, text: str, layers: Collection[Layer], is_certain: bool = True) -> Scales:
    """Apply the settings in `text`. Unless they certainly are this adapter's, they count only if its ranks fit."""
    try:
        configs = _configs(text)
        scales, misfits = _by_rule(configs, layers)
    except AnimaError as error:
        raise AnimaError(
            f"The scale of {name} is in {source}, which cannot be used: {str(error).rstrip('.')}."
        ) from error
    if misfits and not is_certain:
        return Scales({}, notes=(f"{name} is not scaled by {source}, which is another's: {some_of(misfits, 1)}.",))
    scales = {layer: scale for layer, scale in scales.items() if scale != 1}
    notes = []
    if misfits or (scales and not is_certain):
        evidence = some_of(misfits, 1) or f"PEFT names its own file {_WEIGHTS_NAME}"
        notes.append(f"{name} is scaled by {source}, which may be another's: {evidence}.")
    for start in sorted(filter(_CHANGES_THE_BASE.match, {str(c.init_lora_weights) for c in configs.values()})):
        notes.append(
            f"{name} was initialised by {start}, so it fits only the residual model that this made. "
            "For the plain model, save it with PEFT's path_initial_model_for_weight_conversion."
        )
    return Scales(scales, source if scales else "", tuple(notes))


def _has_comfyui_keys(stored: Weights) -> bool:
    return all(key.startswith(_COMFYUI_PREFIXES) for key in stored.entries)


def _is_ours(stored: Weights) -> bool:
    """Whether we wrote it, with its scale in its tensors. It may still have its source's settings or folder."""
    return bool(stored.metadata.keys() & {HASH_KEY, *OWN_RUN_KEYS}) and _has_comfyui_keys(stored)


def config_places(path: Path) -> list[Path]:
    """List where a file's `adapter_config.json` may be: beside it, and beside the file that it links to."""
    return [as_on_disk(place.with_name(CONFIG_NAME)) for place in dict.fromkeys((path, Path(os.path.realpath(path))))]


def _has_pefts_name(path: Path) -> bool:
    return _WEIGHTS_NAME in (path.name.lower(), Path(os.path.realpath(path)).name.lower())


def config_file(path: Path, stored: Weights) -> Path | None:
    """Find the file with an adapter's settings. Folders are shared, so the adapter must have PEFT's name or keys."""
    is_pefts = _has_pefts_name(path) or any(WRAPPER in key for key in stored.entries)
    if not is_pefts or METADATA_KEY in stored.metadata or _is_ours(stored):
        return None
    return next(filter(os.path.isfile, config_places(path)), None)


def peft_scales(stored: Weights, path: Path | None, layers: Collection[Layer]) -> Scales:
    """Find these layers' scales in the adapter's metadata, or else in the settings beside `path`."""
    if not layers or _is_ours(stored):
        return Scales({})
    if METADATA_KEY in stored.metadata:
        return _scales(stored.name, f"its metadata entry {METADATA_KEY}", stored.metadata[METADATA_KEY], layers)
    if path and (file := config_file(path, stored)):
        return _scales(stored.name, f"the {file.name} beside it", read_text(file).text, layers, _has_pefts_name(path))
    if path and not _has_comfyui_keys(stored) and any(map(os.path.isfile, config_places(path))):
        advice = f"If that is its own, name it {_WEIGHTS_NAME}."
        return Scales({}, notes=(f"{stored.name} is not scaled by the {CONFIG_NAME} beside it. {advice}",))
    return Scales({})
