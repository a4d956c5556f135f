"""Jobs on adapter files, for the command line and the nodes. Each returns what to tell the user."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ..base.callbacks import QUIET, Observer
from ..base.errors import amount_of, require, require_choice, some_of
from ..families.checkpoint import checkpoint_metadata, checkpoint_weights, finite
from ..families.contract import Family
from ..methods.lllite.files import is_lllite, lllite_depth, remapped_lllite
from ..methods.lora.applying import text_with_adapter, with_adapter
from ..methods.lora.editing import Budget, Reduced, extracted, reduced
from ..methods.lora.files import (
    adapter_weights,
    low_rank_part,
    open_any_adapter,
    remapped,
    save_adapter,
)
from ..methods.lora.keys import KEY_STYLES, AdapterFile
from ..methods.lora.report import PASSED_OVER, adapter_facts, adapter_report, warnings_about
from ..methods.lora.strengths import Strengths
from ..methods.lora.updates import Adapter, Difference, LoKrWeights
from ..runs.upgrade import upgraded_metadata
from ..runtime.devices import pick_device
from ..runtime.precision import DTYPES
from ..weights.all_in_one import QWEN3, on_its_own
from ..weights.lazy import Weights
from ..weights.metadata import DEPTH_KEY, OWN_RUN_KEYS, SOURCE_KEY, USAGE_KEYS
from ..weights.scaled import unpacked
from ..weights.tensor_file import SUFFIX, write_weights

_TITLE_KEYS = ("modelspec.title", "ss_output_name")


def inspect_file(path: Path, in_json: bool = False) -> str:
    opened = open_any_adapter(path)
    return json.dumps(adapter_facts(*opened), indent=1) if in_json else adapter_report(*opened)


def require_new(path: Path) -> None:
    require(path.suffix == SUFFIX, f"The new file's name must end in {SUFFIX}, and {path} does not.")
    require(not path.exists(), f"{path} exists already. Choose another name, or delete it.")


ChoosePath = Callable[[Weights, int], Path]
"""Picks the final path from a job's weights and highest rank. If that file exists, it has those weights already."""


@dataclass(frozen=True)
class Target:
    """Where and how a job saves its adapter."""

    path: Path
    key_style: str = "comfyui"
    precision: str | None = None
    """None is the source's for a resized or extracted LoRA, bf16 for a merged model, and otherwise fp32."""
    choose_path: ChoosePath | None = None

    def __post_init__(self) -> None:
        require_new(self.path)
        require_choice("The key style", self.key_style, KEY_STYLES)
        require_choice("The precision to save in", self.precision or "fp32", DTYPES)

    def like(self, source: Weights | None) -> Target:
        """Without a precision of its own, take that of the source's largest tensor."""
        if self.precision or not source:
            return self
        largest = max(source.entries.values(), key=lambda entry: math.prod(entry.shape))
        return replace(self, precision=next((name for name in DTYPES if DTYPES[name] == largest.dtype), "bf16"))


def _ranks(adapter: Adapter) -> list[int]:
    return sorted({part.rank for update in adapter.values() if (part := low_rank_part(update)) is not None})


def convert(file: AdapterFile, family: Family[Any], target: Target) -> str:
    path = target.path
    dtype = DTYPES[target.precision or "fp32"]
    if file.source:
        file = replace(file, metadata={SOURCE_KEY: file.source.digest(), **upgraded_metadata(file.metadata)})
    if target.choose_path:
        rank = max(_ranks({**file.layers, **file.text_layers}), default=0)
        path = target.choose_path(adapter_weights(file, family, target.key_style, dtype), rank)
        titles = {key: path.stem for key in _TITLE_KEYS if file.metadata.get(key) == target.path.stem}
        file = replace(file, metadata={**file.metadata, **titles})
    if not (target.choose_path and path.exists()):
        save_adapter(path, file, family, target.key_style, dtype)
    size = amount_of(path.stat().st_size)
    count = len(file.layers) + len(file.text_layers)
    saved = f"{path.name} has {count} layers in {target.key_style} keys, and takes {size}."
    return " ".join([saved, *warnings_about(file, family)])


def remap(file: AdapterFile, family: Family[Any], target: Target, depth: int, made_for: int = 0) -> str:
    made_for = made_for or family.adapter_depth(list(file.layers), file.metadata, 0) or depth
    require(made_for != depth, f"{file.name} needs no remapping for a model of {depth} blocks.")
    moved = remapped(file, family, made_for, depth, may_drop=True)
    return f"{_remapping(made_for, depth)} {convert(moved, family, target)}"


def _remapping(made_for: int, depth: int) -> str:
    lost = f" What it learned in the other {made_for - depth} is dropped." if made_for > depth else ""
    return f"Remapped from {made_for} blocks to {depth}.{lost}"


def remap_lllite(
    stored: Weights,
    family: Family[Any],
    path: Path,
    depth: int,
    made_for: int = 0,
    choose_path: ChoosePath | None = None,
) -> str:
    """Write a ControlNet-LLLite for a model of another depth."""
    require_new(path)
    if not is_lllite(stored):
        stored.refuse("a ControlNet-LLLite")
    made_for = made_for or lllite_depth(stored, family) or depth
    require(made_for != depth, f"{stored.name} needs no remapping for a model of {depth} blocks.")
    moved = remapped_lllite(stored, family, made_for, depth, may_drop=True)
    metadata = {key: value for key, value in moved.metadata.items() if key not in OWN_RUN_KEYS}
    path = choose_path(moved, 0) if choose_path else path
    if not (choose_path and path.exists()):
        write_weights(path, moved, metadata, overwrite=False)
    return f"{_remapping(made_for, depth)} It is saved as {path.name}."


def _kept(result: Reduced) -> str:
    ranks = _ranks(result.adapter)
    at = f" at rank {ranks[0]}" + (f" to {ranks[-1]}" if len(ranks) > 1 else "") if ranks else ""
    return f"It keeps {result.kept:.1%} of the change's energy{at}."


def resize(file: AdapterFile, family: Family[Any], target: Target, budget: Budget, observer: Observer = QUIET) -> str:
    if any(isinstance(low_rank_part(update), LoKrWeights) for update in file.layers.values()):
        observer.note("A LoKr's change has a high rank, so a LoRA may be larger and still hold little of it.")
    layers, text = (reduced(part, budget, observer) for part in (file.layers, file.text_layers))
    stale = ("ss_network_args", "ss_network_module")
    metadata = {key: value for key, value in file.metadata.items() if key not in stale}
    smaller = replace(file, layers=layers.adapter, text_layers=text.adapter, metadata=metadata)
    saved = convert(smaller, family, target.like(file.source))
    return f"{saved} {_kept(layers if file.layers else text)}"


def passed_over_by_comfyui(adapter: Adapter, weights: Weights) -> str:
    """Warn of changes to parameters outside any layer, such as Wan's modulation. ComfyUI loads but ignores them."""
    bare = [path for path in adapter if path in weights.entries and not path.endswith(".bias")]
    return PASSED_OVER.format(some_of(bare, 1)) if bare else ""


def extract(
    family: Family[Any],
    base: Weights,
    tuned: Weights,
    target: Target,
    budget: Budget,
    device: torch.device | str = "cpu",
    observer: Observer = QUIET,
) -> str:
    depth = len(family.blocks(family.skeleton(base)))
    family.skeleton(tuned)
    result = extracted(base, tuned, budget, pick_device(device) if isinstance(device, str) else device, observer)
    metadata = {key: value for key, value in upgraded_metadata(tuned.metadata).items() if key in USAGE_KEYS}
    metadata |= {**checkpoint_metadata(family, target.path.stem), **family.adapter_metadata}
    metadata |= {DEPTH_KEY: str(depth), "ss_sd_model_name": base.name, "ss_output_name": target.path.stem}
    if dense := sum(isinstance(update, Difference) for update in result.adapter.values()):
        observer.note(
            f"{dense} norm weights and biases are stored whole. ComfyUI applies them; some other programs do not."
        )
    if warning := passed_over_by_comfyui(result.adapter, base):
        observer.note(warning)
    return (
        f"{convert(AdapterFile(tuned.name, result.adapter, {}, metadata), family, target.like(tuned))} {_kept(result)}"
    )


def merge(
    family: Family[Any],
    base: Weights,
    file: AdapterFile,
    strengths: Strengths,
    target: Target,
    observer: Observer = QUIET,
    made_for: int = 0,
) -> str:
    require(bool(file.layers), f"{file.name} changes only the text encoder, which is no part of a checkpoint.")
    dtype = DTYPES[target.precision or "bf16"]
    weights = with_adapter(family, base, file, strengths, observer.note, dtype, made_for)
    weights = checkpoint_weights(family, weights, dtype)
    path = target.choose_path(weights, 0) if target.choose_path else target.path
    if not (target.choose_path and path.exists()):
        metadata = checkpoint_metadata(family, path.stem) | {"modelspec.merged_from": f"{base.name}, {file.name}"}
        write_weights(path, weights, metadata, observer, overwrite=False)
    left = f" Its {len(file.text_layers)} text encoder layers are no part of it." if file.text_layers else ""
    return f"{path.name} is {base.name} with {file.name} merged in.{left}"


def merge_text(
    encoder: Weights, file: AdapterFile, strengths: Strengths, path: Path, observer: Observer = QUIET
) -> str:
    require_new(path)
    require(bool(file.text_layers), f"{file.name} has no text encoder layers.")
    encoder = unpacked(on_its_own(encoder, QWEN3))
    weights = finite(text_with_adapter(encoder, file, strengths, None))
    write_weights(path, weights, dict(encoder.metadata), observer, overwrite=False)
    return f"{path.name} is {encoder.name} with the text encoder layers of {file.name} merged in."
