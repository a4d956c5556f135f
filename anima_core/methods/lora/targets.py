"""Choosing the layers that an adapter trains."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from ...base.errors import require, some_of
from ...families.contract import TEXT_ENCODER, Family
from .patterns import matching
from .settings import PRESETS, Targets, block_numbers, by_pattern


def _linear_paths(model: nn.Module) -> list[str]:
    return [path for path, layer in model.named_modules() if isinstance(layer, nn.Linear)]


def text_target_paths(model: nn.Module, targets: Targets) -> list[str]:
    """List the linear layers of a text encoder that is trained. Of the targets' settings, only patterns reach them."""
    paths = [path for path in _linear_paths(model) if path.startswith(TEXT_ENCODER)]
    excluded = {path for pattern in targets.exclude for path in matching(pattern, paths)}
    return [path for path in paths if path not in excluded and by_pattern(path, targets.ranks, 1)]


def target_paths(family: Family[Any], model: nn.Module, targets: Targets, note: Callable[[str], None]) -> list[str]:
    """List the paths of the linear layers to adapt, in the model's order."""
    depth = len(family.blocks(model))
    blocks = block_numbers(targets.blocks)
    defaults = set(family.default_targets(model))
    beyond = sorted(number for number in blocks if number >= depth)
    require(not beyond, f"The model's blocks are 0 to {depth - 1}, so there is no block {some_of(beyond, 1)}.")

    def is_chosen(path: str) -> bool:
        group = family.group_of(path)
        block = family.block_of(path)
        if group == "llm_adapter":
            return ".blocks." in path
        if blocks and block not in blocks:
            return False
        if path in defaults:
            return targets.preset == Targets.preset or group in PRESETS[targets.preset]
        return targets.modulation and group == "modulation" and block is not None

    linear = [path for path in _linear_paths(model) if not path.startswith(TEXT_ENCODER)]
    eligible = [path for path in linear if targets.llm_adapter or family.group_of(path) != "llm_adapter"]
    matches = {pattern: matching(pattern, eligible) for pattern in targets.patterns}
    included, excluded = ({p for one in some for p in matches[one]} for some in (targets.include, targets.exclude))
    paths = [path for path in eligible if path in included or (is_chosen(path) and path not in excluded)]
    on_text = [path for path in _linear_paths(model) if path.startswith(TEXT_ENCODER)]
    groups = set(map(family.group_of, paths))
    for group, is_asked in (("modulation", targets.modulation), ("llm_adapter", targets.llm_adapter)):
        if is_asked and group not in groups:
            note(f"No effect from training the {group} layers: this model has no such linear layers.")
    for patterns, among in (
        (targets.exclude + targets.include, eligible),
        (dict(targets.ranks + targets.rates), paths),
    ):
        if unmatched := [
            pattern for pattern in patterns if matches[pattern].isdisjoint(among) and not matching(pattern, on_text)
        ]:
            note(
                f"No layer that could be trained matches {some_of(unmatched)}. A pattern must match a whole path, "
                f"such as {min(defaults)}."
            )
    return [path for path in paths if by_pattern(path, targets.ranks, 1)]
