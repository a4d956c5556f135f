"""Finding a dataset's subject with DINOv2: the images that do not show it, and a crop around it."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache as cached
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..base.callbacks import Observer
from ..base.errors import require_choice
from ..base.hashing import key_of
from ..base.messages import say
from ..base.subjects import CONCEPT, SUBJECT_KINDS
from ..data.curation.choosing import unusable
from ..data.media.rendering import render_small
from ..data.sources.dataset import Item
from ..data.sources.vectors import vectors_of
from ..evaluation.scoring.embedding import Embedder
from ..evaluation.settings import EvaluationSettings
from ..evaluation.subject import EXAMPLES, MIN_IMAGES, Subject, are_apart, outlying
from .evaluating import embedder_for

_SIDE = 448
_COMPARED = 5


def _by_subject(items: Sequence[Item]) -> Iterable[list[Item]]:
    """Group the usable images by their trigger, in an order that adding or removing a few changes little."""
    faults = unusable(items)
    groups = defaultdict[str, dict[Path, Item]](dict)
    for item in sorted(items, key=lambda item: item.digest):
        if not (item.clip or item.source.is_reg or item.path in faults):
            groups[item.source.wording.trigger][item.path] = item
    return (list(group.values()) for group in groups.values())


def _subject_of(examples: Sequence[Item], embedder: Embedder) -> Subject:
    return Subject(embedder, [render_small(item, _SIDE) for item in examples])


def _outlying(
    items: Sequence[Item], kind: str, embedder: Embedder, cache: Path | None, observer: Observer
) -> list[int]:
    examples = items[:EXAMPLES]
    subject = cached(lambda: _subject_of(examples, embedder))
    name = key_of("subject", kind, embedder.identity, [item.digest for item in examples])
    vectors = vectors_of(
        items,
        lambda item: subject().describe(render_small(item, _SIDE), kind).numpy(),
        (cache, name) if cache else None,
        observer,
        say("Looking for the subject"),
        ahead=1,
    )
    return outlying(torch.from_numpy(np.stack([vectors[item.digest] for item in items])))


def find_outliers(
    items: Sequence[Item],
    largest: Mapping[str, str],
    kind: str,
    cache: Path | None,
    observer: Observer,
    encoder: Path | None = None,
) -> list[Path]:
    """List the images that do not show what the others of their trigger do. Near-duplicates count as one."""
    require_choice("The kind", kind, SUBJECT_KINDS)
    embedder = embedder_for(EvaluationSettings(encoder=encoder), observer)
    found = []
    for own in _by_subject(items):
        groups = defaultdict[str, list[Item]](list)
        for item in own:
            groups[largest.get(item.digest, item.digest)].append(item)
        copies = list(groups.values())
        if len(copies) >= MIN_IMAGES:
            rows = _outlying([group[0] for group in copies], kind, embedder, cache, observer)
            found += [item.path for row in rows for item in copies[row]]
    return found


def differing_folders(items: Sequence[Item], encoder: Path | None, observer: Observer) -> list[str]:
    """Name two subfolders that plainly show different subjects, if all images are in subfolders."""
    paths = {item.path: item for item in sorted(items, key=lambda item: item.digest) if not item.clip}
    root = Path(os.path.commonpath([path.parent for path in paths] or [Path()]))
    folders = defaultdict[str, list[Item]](list)
    for path, item in paths.items():
        folders[path.relative_to(root).parts[0] if path.parent != root else ""].append(item)
    samples = {name: own[:_COMPARED] for name, own in sorted(folders.items()) if len(own) > 2}
    if "" in folders or len(samples) < 2:
        return []
    embedder = embedder_for(EvaluationSettings(encoder=encoder), observer)
    described: dict[str, Tensor] = {}
    for name, own in islice(samples.items(), _COMPARED):
        subject = _subject_of(own, embedder)
        vectors = torch.stack([subject.describe(render_small(item, _SIDE), CONCEPT) for item in own])
        for other in (other for other, theirs in described.items() if are_apart(vectors, theirs)):
            return [other, name]
        described[name] = vectors
    return []


def suggest_crop(item: Item, items: Sequence[Item]) -> tuple[float, float, float, float]:
    embedder = embedder_for(EvaluationSettings())
    trigger = item.source.wording.trigger
    own = next((group for group in _by_subject(items) if group[0].source.wording.trigger == trigger), [item])
    return _subject_of(own[:EXAMPLES], embedder).box_in(render_small(item, _SIDE))
