"""What to fix in a dataset, the most harmful first. Each entry has one action in the editor."""

from __future__ import annotations

import math
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ...base.errors import some_of
from ...base.messages import joined, say
from ...base.notes import Kind, as_note
from ...base.subjects import CHARACTER, STYLE
from ..editing.tags import tags_of
from ..sources.dataset import Dataset, Item
from ..sources.report import short_name
from ..sources.weights import without_weights
from .choosing import BLANK, BLURRED, TINY, copies_among, unusable
from .tag_groups import FEATURES, PEOPLE, SHEET, TEXT, WATERMARK, group_of, plain

OUTLIERS = "outliers"
DUPLICATES = "duplicates"
WEIGHTS = "weights"
SPELLINGS = "spellings"
VIDEOS = "videos"
_ENTRIES = {
    BLANK: (say("Blank"), say("Remove")),
    OUTLIERS: (say("May not show the subject"), say("Remove")),
    SHEET: (say("Sheets of several views"), say("Split")),
    PEOPLE: (say("Several people"), say("Crop")),
    WATERMARK: (say("Watermarks and signatures"), say("Mask or crop")),
    BLURRED: (say("Blurred"), say("Remove")),
    TINY: (say("Tiny"), say("Remove")),
    DUPLICATES: (say("Copies of another image"), say("Keep the best")),
    TEXT: (say("Text"), say("Mask or crop")),
    WEIGHTS: (say("Weights in the caption, which are trained as text"), say("Strip them")),
    SPELLINGS: (say("Tags that other captions spell differently"), say("Unify")),
    VIDEOS: (say("Videos and animations"), say("Take stills")),
}
"""Each kind's title and action, in the order of harm."""
_CONSTANT = 2 / 3
_MIN_IMAGES = 3
_MAX_NAMES = 8


class Tagged(NamedTuple):
    item: Item
    caption: str
    tags: Sequence[str]


class Fix(NamedTuple):
    kind: str
    title: str
    action: str
    paths: Sequence[Path]
    kept: Sequence[Path] = ()
    """The best of each group of copies."""


def tagged(items: Iterable[Item]) -> list[Tagged]:
    """List each file once, at its largest resolution."""
    largest = {item.path: item for item in sorted(items, key=lambda item: math.prod(item.source.buckets.resolution))}
    return [Tagged(item, item.caption, tags_of(item.caption, item.source.wording)) for item in largest.values()]


def videos_in(dataset: Dataset) -> list[Path]:
    """List the videos and animations that are not trained as clips, and have given no stills yet."""
    kinds = Kind.SKIPPED_VIDEO, Kind.ANIMATION
    return [problem.path for problem in dataset.problems if as_note(problem.message).kind in kinds]


def respellings(captions: Iterable[Sequence[str]]) -> dict[str, str]:
    """Map each rarer spelling of a tag to Anima's own, or else to the commonest."""
    forms = defaultdict[str, list[str]](list)
    for tag, _ in Counter(tag for tags in captions for tag in tags).most_common():
        forms[plain(tag)].append(tag)
    usual = {tag: own if own in tags else tags[0] for own, tags in forms.items() for tag in tags}
    return {tag: right for tag, right in usual.items() if tag != right}


def constant_features(captions: Sequence[Sequence[str]]) -> list[str]:
    """List the tags of hair, eyes and body that most captions have. A tagger misses them in the others."""
    captions = [tags for tags in captions if tags]
    counts = Counter(tag for tags in captions for tag in dict.fromkeys(map(plain, tags)))
    enough = max(_CONSTANT * len(captions), _MIN_IMAGES)
    return [tag for tag, count in counts.most_common() if count >= enough and group_of(tag) in FEATURES]


def flagged_tags(tags: Iterable[str]) -> list[str]:
    """List the tags that put an image on the list, and that a crop makes untrue."""
    return [tag for tag in tags if group_of(tag) in (SHEET, PEOPLE, WATERMARK, TEXT)]


def _quality(item: Item) -> tuple[int, int]:
    """Of two copies of one size, the smaller file has lost more."""
    with suppress(OSError):
        return math.prod(item.size), os.path.getsize(item.path)
    return 0, 0


def _by_tags(image: Tagged, kind: str) -> set[str]:
    groups = set(map(group_of, image.tags)) & {SHEET, PEOPLE, WATERMARK, TEXT}
    if {"1girl", "1boy"}.issubset(image.tags):
        groups.add(PEOPLE)
    if kind not in ("", CHARACTER) or SHEET in groups:
        groups.discard(PEOPLE)
    if kind == STYLE:
        groups.discard(SHEET)
    return set() if image.item.mask else groups


def fixes_for(
    images: Sequence[Tagged],
    largest: Mapping[str, str],
    videos: Sequence[Path] = (),
    outliers: Collection[Path] = (),
    kind: str = "",
) -> list[Fix]:
    """`largest` is from `near_duplicates`. An image that is to be removed is listed once, for its worst fault."""
    faults = unusable(image.item for image in images)
    copies = copies_among((image.item for image in images if image.item.path not in faults), largest)
    kept = [max(group, key=_quality).path for group in copies]
    for group, best in zip(copies, kept, strict=True):
        faults |= {item.path: DUPLICATES for item in group if item.path != best}
    faults |= {path: OUTLIERS for path in outliers if faults.get(path, DUPLICATES) == DUPLICATES}
    misspelt = respellings(image.tags for image in images).keys()
    found = defaultdict[str, list[Path]](list, {VIDEOS: list(videos)})
    for image in images:
        path = image.item.path
        kinds = {faults[path]} if path in faults else _by_tags(image, kind)
        if not image.item.source.wording.strip_weights and without_weights(image.caption) != image.caption:
            kinds.add(WEIGHTS)
        if not (image.item.source.wording.clean_underscores or misspelt.isdisjoint(image.tags)):
            kinds.add(SPELLINGS)
        for one in kinds:
            found[one].append(path)
    return [
        Fix(one, *words, found[one], kept if one == DUPLICATES else ()) for one, words in _ENTRIES.items() if found[one]
    ]


def fix_lines(dataset: Dataset, fixes: Iterable[Fix]) -> list[str]:
    def names(paths: Sequence[Path]) -> str:
        return some_of((short_name(dataset, path) for path in paths), _MAX_NAMES)

    lines = []
    for fix in fixes:
        action = joined(", ", [fix.action, names(fix.kept)]) if fix.kept else fix.action
        found = {"title": fix.title, "count": len(fix.paths), "names": names(fix.paths)}
        lines.append(say("{title}: {count} ({names}). {action}.", **found, action=action))
    return lines
