"""Choosing the images that are held out for the validation loss."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...base.hashing import seed_of
from .dataset import Item


def _chosen(digests: set[str], split: float, seed: int, group_of: Mapping[str, str]) -> set[str]:
    """Take groups in a random order until they make up the share, and leave at least one."""
    sizes = Counter(group_of.get(digest, digest) for digest in digests)
    groups = sorted(sizes, key=lambda group: seed_of("held out", seed, group))
    if split == 1:
        return set(groups)
    wanted = max(round(len(digests) * split), 1)
    held = set()
    for group in groups[:-1]:
        if sizes[group] <= wanted:
            held.add(group)
            wanted -= sizes[group]
    return held or set(sorted(groups, key=sizes.__getitem__)[: min(len(groups) - 1, 1)])


def with_held_out(items: Sequence[Item], group_of: Mapping[str, str] | None = None) -> list[Item]:
    """Choose the validation items, and give them 0 repeats.

    An image's bytes decide, so its copies and its other resolutions go with it, and adding images to a folder
    changes little of the choice. A split between 0 and 1 leaves at least one image on either side, if there are two.
    `group_of` maps the hashes of images that must stay together to one of them.
    """
    group_of = group_of or {}
    held = set[str]()
    offered: dict[tuple[int, float, int], set[str]] = defaultdict(set)
    for item in items:
        if item.source.validation_split and not item.source.is_reg:
            offered[id(item.source), item.source.validation_split, item.source.validation_seed].add(item.digest)
    for (_, split, seed), digests in offered.items():
        held |= _chosen(digests, split, seed, group_of)
    return [
        replace(item, repeats=0) if group_of.get(item.digest, item.digest) in held and not item.source.is_reg else item
        for item in items
    ]
