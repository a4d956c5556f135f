"""ControlNet-LLLite files: their metadata, reading one to train on, and remapping one to another depth."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...base.errors import AnimaError, require, some_of
from ...base.settings import settings_of
from ...base.values import loose_flag, parsed
from ...families.contract import Family
from ...weights.lazy import Weights
from ...weights.metadata import DEPTH_KEY, recipe_in
from ...weights.tensor_file import open_weights
from .network import DILATIONS, ENCODER_NAME, MODULE_PREFIX
from .settings import LLLiteSettings

METADATA_PREFIX = "lllite."
_METADATA_KEYS = {
    "embedding_width": "cond_emb_dim",
    "mlp_width": "mlp_dim",
    "encoder_width": "cond_dim",
    "resblocks": "cond_resblocks",
    "aspp": "use_aspp",
    "target_layers": "target_layers",
    "channels": "cond_in_channels",
    "masked_input": "inpaint_masked_input",
}
"""By the names of the settings."""
_BLOCK = re.compile(rf"(?<=^{MODULE_PREFIX}blocks_)\d+")


def is_lllite(stored: Weights) -> bool:
    return f"{ENCODER_NAME}.conv1.weight" in stored.entries


def lllite_metadata(settings: LLLiteSettings) -> dict[str, str]:
    """What ComfyUI's loader reads, and what kohya's own node needs besides."""
    values = {key: getattr(settings, name) for name, key in _METADATA_KEYS.items()}
    values["version"] = 2
    values["aspp_dilations"] = ",".join(map(str, DILATIONS))
    values["target_atomics"] = ",".join(settings.atomics)
    return {METADATA_PREFIX + key: str(value).lower() for key, value in values.items()}


def lllite_settings(path: Path) -> LLLiteSettings:
    """Read the settings that a file was trained with, which start from its weights."""
    metadata = open_weights(path).metadata
    recipe = recipe_in(metadata)
    values: dict[str, Any] = {}
    for declared in settings_of(LLLiteSettings):
        text = metadata.get(METADATA_PREFIX + _METADATA_KEYS.get(declared.name, declared.name))
        if (text := text or recipe.get(f"setting lllite {declared.name}")) and declared.name != "start":
            parser = loose_flag if isinstance(declared.default, bool) else declared.parser
            values[declared.name] = parsed(f"{declared.key} of {path.name}", text.strip("'"), parser)
    return replace(LLLiteSettings(**values), start=path)


def lllite_depth(stored: Weights, family: Family[Any], depth: int = 0) -> int:
    """How many blocks it was made for. `depth` is that of the model at hand, or 0."""
    paths = [f"blocks.{match[0]}." for key in stored.entries if (match := _BLOCK.search(key))]
    return family.adapter_depth(paths, stored.metadata, depth)


def remapped_lllite(stored: Weights, family: Family[Any], made_for: int, depth: int, may_drop: bool = False) -> Weights:
    places = family.block_map(made_for, depth, stored.name, may_drop)

    def moved(key: str) -> str | None:
        if not (match := _BLOCK.search(key)):
            return key
        block = int(match[0])
        require(block < made_for, f"{stored.name} has a block {block}, so it is not for a model of {made_for} blocks.")
        return _BLOCK.sub(str(places[block]), key) if block in places else None

    return replace(stored.renamed(moved), metadata={**stored.metadata, DEPTH_KEY: str(depth)})


@torch.no_grad()
def load_lllite(
    path: Path, parameters: Mapping[str, nn.Parameter], family: Family[Any], depth: int, note: Callable[[str], None]
) -> None:
    """Fill a fresh LLLite from a file. Blocks that the file's model lacked stay fresh."""
    stored = open_weights(path)
    if not is_lllite(stored):
        stored.refuse("a ControlNet-LLLite")
    if (made_for := lllite_depth(stored, family, depth)) != depth:
        note(f"{stored.name} seems to be for {made_for} blocks, and was remapped to this model's {depth}.")
    stored = remapped_lllite(stored, family, made_for, depth)
    if odd := [key for key, e in stored.entries.items() if key not in parameters or parameters[key].shape != e.shape]:
        raise AnimaError(f"{stored.name} has other layers or sizes than this run's LLLite: {some_of(odd, 2)}.")
    for key in stored.entries:
        parameters[key].copy_(stored.read(key))
