"""Applying adapter files to a model's weights."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ...families.contract import Family
from ...weights.lazy import Weights
from ..contract import Adapters, Applied, Patches
from .blending import summed
from .editing import merged
from .files import fitted, open_adapter
from .keys import AdapterFile, require_shapes
from .layers import Lora
from .strengths import Strengths
from .updates import LoRAWeights, times


def load(applied: Applied, patches: Patches) -> None:
    family = patches.family
    skeleton = patches.skeleton
    file = fitted(open_adapter(applied.path, family, skeleton), family, skeleton, patches.note, applied.made_for)
    applied.strengths.for_layers(family, len(family.blocks(skeleton)))  # it refuses unknown blocks before any loading
    patches.adapters.append((file, applied.strengths))


def with_adapter(
    family: Family[Any],
    base: Weights,
    file: AdapterFile,
    strengths: Strengths,
    note: Callable[[str], None],
    dtype: torch.dtype | None = None,
    made_for: int = 0,
) -> Weights:
    """A diffusion model's weights with an adapter merged in."""
    model = family.skeleton(base)
    layers = fitted(file, family, model, note, made_for).layers
    return merged(base, layers, strengths.for_layers(family, len(family.blocks(model))), dtype)


def text_with_adapter(weights: Weights, file: AdapterFile, strengths: Strengths, dtype: torch.dtype | None) -> Weights:
    """A text encoder's weights, under any key prefix, with an adapter merged in."""
    prefix = weights.prefix_of(f"{next(iter(file.text_layers))}.weight") or ""
    layers = {prefix + path: update for path, update in file.text_layers.items()}
    require_shapes(layers, {key: entry.shape for key, entry in weights.entries.items()}, file.name)
    return merged(weights, layers, lambda path: strengths.for_text, dtype)


def with_adapters(
    family: Family[Any], weights: Weights, skeleton: nn.Module, adapters: Adapters, dtype: torch.dtype
) -> tuple[Weights, Lora]:
    """Merge the adapters in order, but for the linear layers that have only plain LoRAs.

    Those are returned, to run unmerged, since merging into half precision rounds part of them away.
    """
    plain = {path for path, layer in skeleton.named_modules() if isinstance(layer, nn.Linear)}
    for file, _ in adapters:
        plain -= {path for path, update in file.layers.items() if not isinstance(update, LoRAWeights)}
    unmerged: dict[str, list[Any]] = defaultdict(list)
    for file, strengths in adapters:
        strength = strengths.for_layers(family, len(family.blocks(skeleton)))
        rest = {}
        for path, update in file.layers.items():
            if path in plain and isinstance(update, LoRAWeights):
                unmerged[path].append(times(update, strength(path)))
            else:
                rest[path] = update
        weights = merged(weights, rest, strength, dtype)
    return weights, {path: summed(updates) for path, updates in unmerged.items()}
