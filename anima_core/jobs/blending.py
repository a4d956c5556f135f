"""Blending LoRAs into one file."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from ..base.callbacks import QUIET, Observer, stop_if_asked
from ..base.errors import require, some_of
from ..families.contract import Family
from ..methods.lora.blending import Part, blended_layers
from ..methods.lora.editing import Budget, energy_of, reduced
from ..methods.lora.files import fitted, open_any_adapter, remapped
from ..methods.lora.keys import AdapterFile
from ..methods.lora.strengths import Strengths
from ..methods.lora.updates import Update, parameter_name
from ..runs.upgrade import upgraded_metadata
from ..runs.usage import Usage
from ..weights import metadata as keys
from ..weights.lazy import Weights
from .lora import Target, convert

_KEPT_IF_AGREED = (keys.MODEL_KEY, keys.RESOLUTION_KEY, keys.SLIDER_KEY, keys.BOUNDARY_KEY, "ss_resolution")
_LARGE_RANK = 512


class Ingredient(NamedTuple):
    path: Path
    strengths: Strengths


def _metadata(files: Sequence[AdapterFile], ingredients: Sequence[Ingredient], name: str) -> dict[str, str]:
    own = [upgraded_metadata(file.metadata) for file in files]
    metadata = {
        key: own[0][key] for key in _KEPT_IF_AGREED if key in own[0] and all(one.get(key) == own[0][key] for one in own)
    }
    if triggers := list(dict.fromkeys(trigger for one in own for trigger in Usage.of(one).triggers)):
        metadata[keys.TRIGGERS_KEY] = json.dumps(triggers)
        metadata[keys.TRIGGER_KEY] = ", ".join(keys.trigger_words(triggers))
    sources = [
        {"file": path.name, "digest": file.source and file.source.digest(), "strength": one.overall, "rules": one.rules}
        for file, (path, one) in zip(files, ingredients, strict=True)
    ]
    return metadata | {keys.BLEND_KEY: json.dumps(sources), "modelspec.title": name, "ss_output_name": name}


def _at_one_depth(
    files: Sequence[AdapterFile], family: Family[Any], base: Weights | None, observer: Observer
) -> tuple[list[AdapterFile], int]:
    if base:
        model = family.skeleton(base)
        return [fitted(file, family, model, observer.note) for file in files], len(family.blocks(model))
    depths = [family.adapter_depth(list(file.layers), file.metadata, 0) for file in files]
    depth = max(depths)
    blocks = [block for file in files for path in file.layers if (block := family.block_of(path)) is not None]
    if len(set(depths) - {0}) < 2:
        return list(files), max(depth, 1 + max(blocks, default=0))
    observer.note(f"They are for models of different depths, so the blend is for {depth} blocks.")
    return [remapped(file, family, own or depth, depth) for file, own in zip(files, depths, strict=True)], depth


def blend(
    ingredients: Sequence[Ingredient],
    target: Target,
    rank: int = 0,
    base: Weights | None = None,
    observer: Observer = QUIET,
) -> str:
    """Write the LoRA that equals applying these in order, or with a `rank` the nearest of that rank."""
    budget = Budget(rank) if rank else None
    files, families = zip(*(open_any_adapter(one.path) for one in ingredients), strict=True)
    family = families[0]
    names = some_of(dict.fromkeys(one.name for one in families))
    require(len({one.name for one in families}) == 1, f"They are for different models: {names}.")
    moved, depth = _at_one_depth(files, family, base, observer)
    pairs = list(zip(moved, (one.strengths for one in ingredients), strict=True))
    energies = list[tuple[float, float]]()

    def layers_of(parts: Sequence[Part], weight_of: Callable[[str], Tensor] | None) -> dict[str, Update]:
        """Each layer is cut at once, since an exact blend of LoKrs is as large as the model."""
        layers = {}
        total = len({path for adapter, _ in parts for path in adapter})
        for path, update in blended_layers(parts, weight_of):
            stop_if_asked(observer)
            layers[path] = reduced({path: update}, budget).adapter[path] if budget else update
            energies.append((energy_of(layers[path]), energy_of(update)) if budget else (1, 1))
            observer.progress("Blending", len(layers), total)
        return layers

    def weight_of(path: str) -> Tensor:
        assert base
        return base.read(parameter_name(path, base.entries))

    def for_text(strengths: Strengths) -> Callable[[str], float]:
        return lambda path: strengths.for_text

    layers = layers_of(
        [(file.layers, one.for_layers(family, depth)) for file, one in pairs], weight_of if base else None
    )
    text_layers = layers_of([(file.text_layers, for_text(one)) for file, one in pairs], None)
    require(bool(layers or text_layers), "Every strength is 0, so the blend would do nothing.")
    metadata = _metadata(files, ingredients, target.path.stem)
    if any(keys.DEPTH_KEY in file.metadata for file in moved):
        metadata[keys.DEPTH_KEY] = str(depth)
    saved = convert(AdapterFile(target.path.name, layers, text_layers, metadata), family, target)
    if budget:
        kept, whole = map(sum, zip(*energies, strict=True))
        return (
            f"{saved} At rank {rank} it has lost {max(1 - kept / whole, 0) if whole else 0:.1%} of the change's energy."
        )
    highest = max(getattr(update, "rank", 0) for update in (*layers.values(), *text_layers.values()))
    advice = " For a smaller file, give a rank." if highest > _LARGE_RANK else ""
    return f"{saved} It is exact, at a rank of up to {highest}.{advice}"
