"""Resuming a run of revision 1 as it was started.

Such a run split its validation set without regard to near-duplicates, and guessed a missing trigger word from the
captions. It cropped in the centre. It preserved one list for all models, without a safety tag, and five of its prompts
have been replaced since.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch

from ..data.cache.building import CachedDataset
from ..data.cache.entries import is_whole
from ..data.cache.usage import RECORDS, read_record
from ..data.sources.dataset import Dataset, Item, Source
from ..data.sources.held_out import with_held_out
from ..data.sources.regularisation import balanced
from ..data.sources.triggers import Trigger, is_generic, plain_caption, trained_items, triggers_of
from ..families.supplied_prompts import PRESERVED
from ..runs.record import records_named
from ..training.identity import identify
from ..training.objectives.preserved_prompts import preserved_prompts, without_triggers
from ..training.run import Run
from ..training.settings import TrainSettings

_LISTED = [
    *PRESERVED,
    "a red circle on a black background",
    "a green triangle on a white background",
    "a yellow star on a grey background",
    "a blue square on a white background",
    "a purple cross on a grey background",
    "an orange star on a black background",
    "a blue circle on a white background",
    "a red cross on a white background",
]
_REPLACED = {_LISTED[line] for line in (0, 10, 14, 32, 34)}
_UNKNOWN_YET = ("base", "precision", "batch size", "setting experts boundary")
"""The parts of a recipe that depend on the loaded model and the number of processes."""


def _known_part(recipe: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in recipe.items() if name not in _UNKNOWN_YET}


def _place(item: Item) -> tuple[object, ...]:
    return id(item.source), item.path, item.clip


def sources_of(run: Run) -> Sequence[Source]:
    """Under the name of a run of revision 1, crops stay in the centre."""
    output = run.settings.output
    if all(record.revision > 1 for record in records_named(output.folder, output.name)):
        return run.sources
    return [replace(source, pictures=replace(source.pictures, crop_to_subject=False)) for source in run.sources]


def _ungrouped(data: CachedDataset) -> CachedDataset:
    """Split the dataset again. Held-out images are cached like all others, so only the repeats change."""
    sources = {id(source): replace(source, group_duplicates=False) for source in data.dataset.sources}
    by_place = {_place(cached.item): cached for cached in data.items}
    items = []
    for split in balanced(with_held_out(data.dataset.unsplit))[0]:
        if cached := by_place.get(_place(split)):
            item = replace(cached.item, repeats=split.repeats, source=sources[id(split.source)])
            items.append(replace(cached, item=item))
    dataset = Dataset(tuple(sources.values()), tuple(cached.item for cached in items), data.dataset.problems)
    return replace(data, dataset=dataset, items=tuple(items))


def data_of_earlier_run(
    data: CachedDataset, settings: TrainSettings, note: Callable[[str], None]
) -> CachedDataset | None:
    """If these settings continue a run of revision 1, return the data with that run's split."""
    runs = records_named(settings.output.folder, settings.output.name)
    recipes = [_known_part(run.recipe) for run in runs if run.revision == 1 and run.state.exists()]

    def is_continued(candidate: CachedDataset) -> bool:
        return bool(recipes) and _known_part(identify("", candidate, settings, torch.float32).recipe) in recipes

    if is_continued(data):
        return data
    if recipes and data.dataset.unsplit and is_continued(ungrouped := _ungrouped(data)):
        note("This run keeps the validation split that it was started with, which may part near-duplicates.")
        return ungrouped
    return None


def _shared_word(items: Sequence[Item]) -> str:
    """Find the first short tag, or else the first word, that nine in ten captions have and that is not generic."""
    tags = [[tag for tag in i.source.wording.tags(plain_caption(i)) if len(tag.split()) <= 4] for i in items]
    words = [re.findall(r"@?\w[\w'-]*", plain_caption(item)) for item in items]
    for captions in (tags, words):
        for part, count in Counter(part for parts in captions for part in dict.fromkeys(parts)).items():
            if count >= 0.9 * len(items) and not is_generic(part):
                return part
    return ""


def earlier_preserved_prompts(dataset: Dataset, given: Sequence[str]) -> list[str]:
    by_folder = defaultdict[object, list[Item]](list)
    for item in trained_items(dataset):
        if not item.source.wording.trigger:
            by_folder[item.path.parent].append(item)
    guessed = [Trigger(word, tuple(items)) for items in by_folder.values() if (word := _shared_word(items))]
    triggers = [*triggers_of(dataset), *guessed]
    captions = without_triggers(triggers, [trigger.word for trigger in triggers], len(_LISTED))
    return preserved_prompts(triggers, given, [*_LISTED, *captions], lambda message: None)


def with_retired_prompts(data: CachedDataset, note: Callable[[str], None]) -> CachedDataset:
    """Swap the replaced prompts' entries for those that the run cached, which its record of use lists in order."""
    replaced = list(dict.fromkeys(path for text, path in data.extra_texts if text in _REPLACED))
    if not (replaced and data.preserved):
        return data
    kept = {path.name for path in data.preserved if path not in replaced}
    for record in sorted((data.folder / RECORDS).glob("*-preservation.json")):
        names = read_record(record) or {}
        retired = [replaced[0].with_name(name) for name in names if name not in kept]
        if kept <= names.keys() and len(retired) == len(replaced) and all(map(is_whole, retired)):
            swaps = dict(zip(replaced, retired, strict=True))
            return replace(data, preserved=tuple(swaps.get(path, path) for path in data.preserved))
    note(f"{len(replaced)} of the prompts that this run preserved are no longer in the cache. Others take their place.")
    return data
