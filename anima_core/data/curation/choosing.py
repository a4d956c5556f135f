"""Which images are plainly useless, and how often near-duplicates are trained."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ...base.messages import say
from ..sources.dataset import Item, Problem, skipped

BLANK = "blank"
BLURRED = "blurred"
TINY = "tiny"
_WHY = {BLANK: say("it is blank"), BLURRED: say("it is blurred"), TINY: say("it is tiny")}
_TINY_SIDE = 256
_TINY_SHARE = 0.6
_SOFT = 0.75
_SOFT_SHARE = 0.4
_SAME_AREA = 0.8


def _good(values: Iterable[float]) -> float:
    """The value of a good image of this dataset: the upper quartile."""
    ranked = sorted(values)
    return ranked[len(ranked) * 3 // 4] if ranked else 0


def _side(size: Sequence[int]) -> float:
    return math.sqrt(math.prod(size))


def unusable(items: Iterable[Item]) -> dict[Path, str]:
    """Name each blank, blurred or tiny image's fault. A dataset that is soft or small throughout is meant to be so."""
    images = {item.path: (item, item.look) for item in items if item.look}
    usual_side = _good(_side(item.size) for item, _ in images.values())
    least_side = min(_TINY_SIDE, _TINY_SHARE * usual_side)
    least_sharpness = min(_SOFT, _SOFT_SHARE * _good(look.sharpness for _, look in images.values()))
    faults = {}
    for path, (item, look) in images.items():
        if look.is_blank:
            faults[path] = BLANK
        elif _side(item.size) < min(least_side, _side(item.source.buckets.resolution)):
            faults[path] = TINY
        elif look.sharpness < least_sharpness:
            faults[path] = BLURRED
    return faults


def without_unusable(items: list[Item]) -> tuple[list[Item], list[Problem]]:
    """Leave out those of the sources that ask for it, unless nothing else is there."""
    faults = unusable(item for item in items if item.source.pictures.skip_unusable)
    if not (kept := [item for item in items if item.path not in faults]):
        return items, []
    return kept, [Problem(path, skipped(_WHY[fault])) for path, fault in faults.items()]


def copies_among(items: Iterable[Item], largest: Mapping[str, str]) -> list[list[Item]]:
    """List each group of exact copies and near-duplicates, with one item for each file, and the largest first."""
    groups = defaultdict[str, dict[Path, Item]](dict)
    for item in (item for item in items if not item.clip):
        groups[largest.get(item.digest, item.digest)][item.path] = item
    several = (group.values() for group in groups.values() if len(group) > 1)
    return [sorted(group, key=lambda item: (-math.prod(item.size), item.digest)) for group in several]


def with_duplicates_as_one(items: Sequence[Item], largest: Mapping[str, str]) -> tuple[list[Item], list[Problem]]:
    """Train each group as often as a single image. Its largest images share that, since they may be variants."""
    problems = []
    groups = []
    for copies in copies_among((item for item in items if item.source.pictures.duplicates_as_one), largest):
        best = copies[0]
        large = (item for item in copies if math.prod(item.size) >= _SAME_AREA * math.prod(best.size))
        variants = {item.digest: item.path for item in reversed(list(large))}
        groups.append(list(reversed(variants.values())))
        for item in copies[1:]:
            is_variant = variants.get(item.digest) == item.path
            message = say("a near-duplicate, whose group counts as one image") if is_variant else skipped(say("a copy"))
            problems.append(Problem(item.path, message, like=best.path))
    whole = max(map(len, groups), default=1)
    shares = dict.fromkeys((problem.path for problem in problems), 0)
    for paths in groups:
        shares |= {path: len(range(number, whole, len(paths))) for number, path in enumerate(paths)}
    repeats = ((item, item.repeats * shares.get(item.path, whole)) for item in items)
    return [replace(item, repeats=count) for item, count in repeats if count], problems
