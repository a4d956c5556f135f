"""Choosing the images that are held out for the validation loss."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ...base.hashing import seed_of
from .dataset import Item


def with_held_out(items: Sequence[Item]) -> list[Item]:
    """Choose the validation items, and give them 0 repeats.

    An image's bytes decide, so its copies and its other resolutions go with it, and adding images to a folder
    changes little of the choice. A split between 0 and 1 leaves at least one image on either side, if there are two.
    """
    offered: dict[tuple[int, float, int], set[str]] = defaultdict(set)
    for item in items:
        if item.source.validation_split and not item.source.is_reg:
            offered[id(item.source), item.source.validation_split, item.source.validation_seed].add(item.digest)
    held: set[str] = set()
    for (_, split, seed), digests in offered.items():
        count = len(digests) if split == 1 else min(max(round(len(digests) * split), 1), len(digests) - 1)
        held.update(sorted(digests, key=lambda digest: seed_of("held out", seed, digest))[:count])
    return [replace(item, repeats=0) if item.digest in held and not item.source.is_reg else item for item in items]
