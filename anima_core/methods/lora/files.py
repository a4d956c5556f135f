"""Whole adapter files: opening one, fitting it to a model, and saving it."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...base.errors import AnimaError, require
from ...base.files import unused
from ...base.hashing import key_of
from ...families import known_families
from ...families.checkpoint import finite
from ...families.contract import Family
from ...weights.lazy import Weights
from ...weights.metadata import DEPTH_KEY, HASH_KEY, OWN_RUN_KEYS
from ...weights.tensor_file import open_weights, payload_hash, write_weights
from .keys import KEY_STYLES, AdapterFile, lora_tensors, read_adapter, require_shapes, text_lora_tensors, unmatched_keys
from .peft_config import METADATA_KEY, config_file
from .updates import Dense, DoRAWeights, LowRank, Update, with_scale

_STALE = (*OWN_RUN_KEYS, "sshs_legacy_hash", "modelspec.hash_sha256", METADATA_KEY)


def open_any_adapter(path: Path) -> tuple[AdapterFile, Family[Any]]:
    """Open an adapter file, and find the family that matches most of its keys."""
    stored = open_weights(path)
    family = min(known_families(), key=lambda family: len(unmatched_keys(stored, family)))
    return read_adapter(stored, family, path=path), family


def open_adapter(path: Path, family: Family[Any], model: nn.Module | None = None) -> AdapterFile:
    return read_adapter(open_weights(path), family, model, path)


def adapter_paths(path: Path) -> list[Path]:
    """List the files that an adapter is read from: itself, and PEFT's settings if it has those beside it."""
    return [path, *filter(None, [config_file(path, open_weights(path))])]


def adapter_digest(path: Path) -> str:
    """Hash an adapter's tensors, and the scales that PEFT's settings give them unless all are 1."""
    stored = open_weights(path)
    has_settings = METADATA_KEY in stored.metadata or config_file(path, stored)
    with suppress(AnimaError):  # a family may need its model to read the file, and training then checks it
        if has_settings and (file := open_any_adapter(path)[0]).scaled_by:
            parts = {name: part for name, update in file.layers.items() if (part := low_rank_part(update)) is not None}
            return key_of(stored.digest(), sorted((name, part.scale) for name, part in parts.items()))
    return stored.digest()


def low_rank_part(update: Update) -> LowRank | None:
    if isinstance(update, Dense):
        return None
    return update.inner if isinstance(update, DoRAWeights) else update


def remapped(file: AdapterFile, family: Family[Any], made_for: int, depth: int, may_drop: bool = False) -> AdapterFile:
    """Remap an adapter between models that differ by inserted blocks. Those are not adapted, or else dropped."""
    places = family.block_map(made_for, depth, file.name, may_drop)
    last_block = max((block for path in file.layers if (block := family.block_of(path)) is not None), default=0)
    require(
        last_block < made_for, f"{file.name} has a block {last_block}, so it is not for a model of {made_for} blocks."
    )

    def moved(path: str) -> str:
        block = family.block_of(path)
        return path if block is None else re.sub(r"\d+", str(places[block]), path, count=1)

    layers = {moved(path): one for path, one in file.layers.items() if family.block_of(path) in (None, *places)}
    return replace(file, layers=layers, metadata={**file.metadata, DEPTH_KEY: str(depth)})


def _for_other_variant(file: AdapterFile, family: Family[Any], model: nn.Module) -> list[str]:
    """List the layers that only another variant of the model has, such as Wan 2.1's for an image's CLIP features.

    That variant's first layer may also take more channels.
    """
    shapes = {key.removesuffix(".weight"): tuple(p.shape) for key, p in model.named_parameters()}
    absent = [path for path in file.layers if path.removesuffix(".bias") not in shapes]
    if not absent:
        return []
    possible = set(family.layer_paths(len(family.blocks(model))))
    lacking = [path for path in absent if path.removesuffix(".bias") in possible]

    def takes_more(path: str) -> bool:
        theirs = file.layers[path].shape
        ours = shapes[path]
        return len(ours) > 2 and theirs[:1] == ours[:1] and math.prod(theirs) > math.prod(ours)

    wider = [path for path in file.layers if path in shapes and family.block_of(path) is None and takes_more(path)]
    return lacking + wider if lacking else []


def fitted(
    file: AdapterFile, family: Family[Any], model: nn.Module, note: Callable[[str], None], made_for: int = 0
) -> AdapterFile:
    """Check an adapter against a model. It is remapped, or loses another variant's layers, with a note if needed.

    `made_for` overrides its detected depth.
    """
    depth = len(family.blocks(model))
    made_for = made_for or family.adapter_depth(list(file.layers), file.metadata, depth)
    file = remapped(file, family, made_for, depth)
    left_out = _for_other_variant(file, family, model)
    if kept := {path: update for path, update in file.layers.items() if path not in left_out}:
        file = replace(file, layers=kept)
    require_shapes(file.layers, {key: tuple(p.shape) for key, p in model.named_parameters()}, file.name)
    if left_out:
        kinds = dict.fromkeys(re.sub(r"^blocks\.\d+\.|(\.\d+)?(\.bias)?$", "", path) for path in left_out)
        note(
            f"{file.name} is for another variant of this model. The rest of it is used, without its changes to "
            f"layers that this one lacks: {', '.join(kinds)}."
        )
    for message in file.notes:
        note(message)
    if made_for != depth:
        note(f"{file.name} seems to be for {made_for} blocks, and was remapped to this model's {depth}.")
    return file


def adapter_weights(file: AdapterFile, family: Family[Any], style: str, dtype: torch.dtype) -> Weights:
    tensors = lora_tensors(file.layers, style, dtype) | text_lora_tensors(file.text_layers, family, style, dtype)
    return finite(Weights.of(tensors))


def save_adapter(path: Path, file: AdapterFile, family: Family[Any], style: str, dtype: torch.dtype) -> None:
    """Write an adapter file with the source's metadata, except for hashes, run ids and PEFT's settings."""
    weights = adapter_weights(file, family, style, dtype)
    metadata = {**family.adapter_metadata, **{k: v for k, v in file.metadata.items() if k not in _STALE}}
    parts = [part for update in file.layers.values() if (part := low_rank_part(update)) is not None]
    if parts:
        largest = max(parts, key=lambda part: part.rank)
        alpha = largest.rank * (1 if style == "comfyui" else largest.scale)
        metadata |= {"ss_network_dim": str(largest.rank), "ss_network_alpha": f"{alpha:g}"}
    write_weights(path, weights, metadata | {HASH_KEY: payload_hash(weights)}, overwrite=False)


def is_scalable(path: Path) -> bool:
    """Whether a file is an adapter that a strength only multiplies. A DoRA's magnitudes are not linear in it."""
    try:
        file = open_any_adapter(path)[0]
    except AnimaError:
        return False
    return not any(isinstance(one, Dense | DoRAWeights) for one in (*file.layers.values(), *file.text_layers.values()))


def save_rescaled(source: Path, strength: float, wanted: Path) -> Path:
    """Save a scalable adapter so that it does at 1 what the source does at `strength`. It stays its run's file."""
    file, family = open_any_adapter(source)
    stored = open_weights(source)

    def scaled(layers: Mapping[str, Any]) -> dict[str, Update]:
        return {path: with_scale(update, update.scale * strength) for path, update in layers.items()}

    file = replace(file, layers=scaled(file.layers), text_layers=scaled(file.text_layers))
    style = next((style for style in file.styles if style in KEY_STYLES), KEY_STYLES[0])
    dtype = max(stored.entries.values(), key=lambda entry: len(entry.shape)).dtype
    weights = adapter_weights(file, family, style, dtype)
    metadata = {**stored.metadata, HASH_KEY: payload_hash(weights)}

    def is_same(there: Path) -> bool:
        with suppress(AnimaError):
            return open_weights(there).metadata.get(HASH_KEY) == metadata[HASH_KEY]
        return False

    path = unused(wanted.parent, wanted.stem, wanted.suffix, is_same)
    write_weights(path, weights, metadata, overwrite=is_same)
    return path
