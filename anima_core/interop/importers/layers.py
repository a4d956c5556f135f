"""Converts a choice of layers by diffusers' names into `network_args`."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import cache
from typing import Any

from ...base.errors import some_of
from ...families.contract import Family
from ...methods.lora.settings import PRESETS
from .table import Table
from .translation import Translation

_DEPTH = 52
"""No published model is deeper."""
_GROUP_RATES = {"self_attn": "self_attn_lr", "cross_attn": "cross_attn_lr", "mlp": "mlp_lr", "modulation": "mod_lr"}
Chooser = Callable[[Collection[str]], Collection[str]]


@cache
def _paths_by_diffusers_name(family: Family[Any]) -> dict[str, str]:
    paths = (path for path in family.layer_paths(_DEPTH) if family.group_of(path) != "llm_adapter")
    return {name: path for path in paths for name in family.other_names(path)}


def _patterns(paths: Collection[str]) -> list[str]:
    """Describe these paths in few patterns: layers that are chosen in the same blocks share one."""
    blocks = defaultdict(list)
    layers = defaultdict(list)
    outside = []
    for path in paths:
        if match := re.fullmatch(r"blocks\.(\d+)\.(.+)", path):
            blocks[match[2]].append(match[1])
        else:
            outside.append(re.escape(path))
    for layer, numbers in blocks.items():
        layers[r"\d+" if len(numbers) == _DEPTH else f"({'|'.join(numbers)})"].append(re.escape(layer))
    return [rf"blocks\.{numbers}\.({'|'.join(names)})" for numbers, names in layers.items()] + outside


def _chosen(t: Translation, labels: str, choose: Chooser) -> tuple[list[str], list[str]]:
    """Return our paths of all layers, and of those that `choose` picks from diffusers' names."""
    paths = _paths_by_diffusers_name(t.family)
    picked = set(choose(paths))
    t.problems.require(picked, f"{labels} leaves no layer to train. The layers have names such as {max(paths)}.")
    return list(paths.values()), [path for name, path in paths.items() if name in picked or not picked]


def freeze_layers(t: Translation, table: Table, keys: str, choose: Chooser) -> None:
    """For a full fine-tune, freeze each group of layers of which `choose` picks none."""
    paths, chosen = _chosen(t, table.labels(keys), choose)
    trained = set(map(t.family.group_of, chosen))
    frozen = {group: key for group, key in _GROUP_RATES.items() if group not in trained and not t.is_wan}
    t.set(table, keys, **dict.fromkeys(frozen.values(), 0))
    if extra := [path for path in paths if path not in chosen and t.family.group_of(path) not in frozen]:
        t.lacking.append(
            f"{table.labels(keys)}: a full fine-tune freezes only whole groups of layers, so it also trains "
            f"{some_of(extra, 2)}."
        )


def set_layers(t: Translation, table: Table, keys: str, choose: Chooser) -> None:
    """Give an adapter the linear layers that `choose` picks."""
    paths, chosen = _chosen(t, table.labels(keys), choose)
    in_blocks = {path: t.family.group_of(path) for path in paths if path.startswith("blocks.")}
    whole = set(in_blocks.values()) - {in_blocks[path] for path in in_blocks.keys() - chosen}
    preset = next(name for name, groups in PRESETS.items() if whole.issuperset(groups))
    covered = {*PRESETS[preset], *whole & {"modulation"}}
    rest = _patterns([path for path in chosen if in_blocks.get(path) not in covered])
    modulation = "modulation" in covered or None
    t.set_network_args(table, keys, preset=preset, train_modulation=modulation, include_patterns=rest or None)
