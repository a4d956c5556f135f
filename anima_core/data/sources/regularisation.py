"""DreamBooth's regularisation images, which an epoch samples as often as the training images."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ..media.buckets import Size
from .dataset import Item, Problem


def balanced(items: Sequence[Item]) -> tuple[list[Item], list[Problem]]:
    """Set the regularisation images' repeats, for each resolution on its own. Their own repeats set their shares."""
    training: Counter[Size] = Counter()
    regularising: Counter[Size] = Counter()
    for item in items:
        (regularising if item.source.is_reg else training)[item.source.buckets.resolution] += item.repeats
    if not training.total() or not regularising:
        return list(items), []
    kept = []
    problems = []
    passed = Counter[Size]()
    for item in items:
        if item.source.is_reg:
            size = item.source.buckets.resolution
            wanted = training[size] or training.total()
            before = passed[size]
            passed[size] += item.repeats
            item = replace(
                item, repeats=passed[size] * wanted // regularising[size] - before * wanted // regularising[size]
            )
        if item.repeats or not item.source.is_reg:
            kept.append(item)
        else:
            problems.append(
                Problem(item.path, "not needed: regularisation images outnumber the others with their repeats")
            )
    return kept, problems
