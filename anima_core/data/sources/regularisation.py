"""DreamBooth's regularisation images, which an epoch shows as often as the images that are being taught."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ..media.buckets import Size
from .dataset import Item, Problem


def balanced(items: Sequence[Item]) -> tuple[list[Item], list[Problem]]:
    """Each resolution is balanced on its own. The images' own repeats only set their shares."""
    taught: Counter[Size] = Counter()
    offered: Counter[Size] = Counter()
    for item in items:
        (offered if item.source.is_reg else taught)[item.source.buckets.resolution] += item.repeats
    if not taught.total() or not offered:
        return list(items), []
    kept, problems, passed = [], [], Counter[Size]()
    for item in items:
        if item.source.is_reg:
            size = item.source.buckets.resolution
            wanted, before = taught[size] or taught.total(), passed[size]
            passed[size] += item.repeats
            item = replace(item, repeats=passed[size] * wanted // offered[size] - before * wanted // offered[size])
        if item.repeats or not item.source.is_reg:
            kept.append(item)
        else:
            problems.append(Problem(item.path, "not needed: regularisation images outnumber the others' showings"))
    return kept, problems
