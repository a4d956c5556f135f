"""Converts a choice of layers by diffusers' names into `network_args`."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

from ...adapters.settings import PRESETS
from ...families.contract import Family
from .table import Table
from .translation import Translation

_DEPTH = 52
"""No published model is deeper."""
Chooser = Callable[[Collection[str]], Collection[str]]


def _paths_by_diffusers_name(family: Family[Any]) -> dict[str, str]:
    paths = (path for path in family.layer_paths(_DEPTH) if family.group_of(path) != "llm_adapter")
    return {name: path for path in paths for name in family.other_names(path)}


def _patterns(paths: Collection[str]) -> list[str]:
    """Describe these paths in few patterns: layers that are chosen in the same blocks share one."""
    blocks, layers, outside = defaultdict(list), defaultdict(list), []
    for path in paths:
        if match := re.fullmatch(r"blocks\.(\d+)\.(.+)", path):
            blocks[match[2]].append(match[1])
        else:
            outside.append(re.escape(path))
    for layer, numbers in blocks.items():
        layers[r"\d+" if len(numbers) == _DEPTH else f"({'|'.join(numbers)})"].append(re.escape(layer))
    return [rf"blocks\.{numbers}\.({'|'.join(names)})" for numbers, names in layers.items()] + outside


def set_layers(t: Translation, table: Table, keys: str, choose: Chooser) -> None:
    """Train the linear layers that `choose` picks from diffusers' names."""
    paths = _paths_by_diffusers_name(t.family)
    picked = set(choose(paths))
    chosen = [path for name, path in paths.items() if name in picked]
    given = ", ".join(table.label(key) for key in keys.split() if table.has(key))
    t.problems.require(chosen, f"{given} leaves no layer to train. The layers have names such as {min(paths)}.")
    in_blocks = {path: t.family.group_of(path) for path in paths.values() if path.startswith("blocks.")}
    whole = set(in_blocks.values()) - {in_blocks[path] for path in in_blocks.keys() - chosen}
    preset = next(name for name, groups in PRESETS.items() if whole.issuperset(groups))
    covered = {*PRESETS[preset], *whole & {"modulation"}}
    rest = _patterns([path for path in chosen if in_blocks.get(path) not in covered])
    modulation = "modulation" in covered or None
    t.set_network_args(table, keys, preset=preset, train_modulation=modulation, include_patterns=rest or None)
