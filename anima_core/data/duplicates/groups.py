"""A dataset's near-duplicates: images that are resized, recompressed or slightly cropped copies of each other."""

from __future__ import annotations

import json
import math
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...base.callbacks import QUIET, Observer
from ...base.errors import AnimaError
from ...base.files import write_bytes
from ...base.hashing import key_of
from ...base.messages import say
from ..sources.dataset import Dataset, Item, Problem
from ..sources.index import FOLDER
from .matching import matching_pairs
from .signatures import signatures_in

NEAR_DUPLICATE = say("a near-duplicate, which is trained too")
_VERSION = 1


def _compared(items: Sequence[Item], cache: Path | None, observer: Observer) -> dict[str, str]:
    by_folder: dict[Path, list[Item]] = defaultdict(list)
    for item in items:
        by_folder[item.source.folder].append(item)
    signatures = {
        d: s for folder, own in by_folder.items() for d, s in signatures_in(folder, own, cache, observer).items()
    }
    areas = {item.digest: math.prod(item.size) for item in items}
    digests = sorted(signatures, key=lambda digest: (-areas[digest], digest))
    parents: dict[int, int] = {}

    def root(index: int) -> int:
        while (parent := parents.setdefault(index, index)) != index:
            parents[index], index = parents[parent], parents[parent]
        return index

    for pair in matching_pairs(np.array([signatures[digest] for digest in digests]), observer):
        larger, smaller = sorted(map(root, pair))
        parents[smaller] = larger
    return {digests[index]: digests[root(index)] for index in list(parents)}


def near_duplicates(items: Sequence[Item], cache: Path | None, observer: Observer = QUIET) -> dict[str, str]:
    """Map the hash of each image that has copies to that of the largest among them. Videos are not compared."""
    images = [item for item in items if not item.clip]
    if cache is None:
        return _compared(images, cache, observer)
    folders = sorted(map(os.path.abspath, {item.source.folder for item in images}))
    file = cache / FOLDER / f"{key_of(folders, 'near-duplicates')}.json"
    key = key_of(sorted({i.digest for i in images}))
    with suppress(OSError, ValueError, KeyError, TypeError):
        if (stored := json.loads(file.read_bytes()))["version"] == _VERSION and stored["images"] == key:
            return dict(stored["largest"])
    largest = _compared(images, cache, observer)
    with suppress(AnimaError):  # it is only a cache
        write_bytes(file, json.dumps({"version": _VERSION, "images": key, "largest": largest}).encode(), overwrite=True)
    return largest


def problems_of(items: Sequence[Item], largest: Mapping[str, str]) -> list[Problem]:
    """Name each copy beside the largest image of its group."""
    paths = {item.digest: item.path for item in reversed(items)}
    copies = {item.path: largest[item.digest] for item in items if largest.get(item.digest, item.digest) != item.digest}
    return [Problem(path, NEAR_DUPLICATE, like=paths[digest]) for path, digest in copies.items()]


def with_near_duplicates(dataset: Dataset, largest: Mapping[str, str]) -> Dataset:
    """Add the near-duplicates to a dataset's problems."""
    named = {problem.path for problem in dataset.problems if problem.like}
    found = (one for one in problems_of(dataset.items, largest) if one.path not in named)
    return replace(dataset, problems=tuple(dict.fromkeys([*dataset.problems, *found])))
