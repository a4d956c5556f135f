"""Applying run-file keys to a run that no run file describes, such as a workflow's."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...base.errors import Problems, require
from ...base.keys import gather
from ...base.notes import no_effect
from ...base.values import parsed
from ...data.sources.dataset import Source
from ...interop.flags import overridden
from ...interop.guis.schedules import with_own_schedule
from ...interop.guis.translation import translated
from ...interop.run_keys import RUN_KEYS
from ...interop.run_settings import read_settings, settings_values
from ...training.run import Run
from ...training.settings import TrainSettings

Locate = Callable[[str, Path], Path]
"""Resolves the path that is given for a key. It may refuse the path with an `AnimaError`."""

_SOURCE_GROUPS = ("source", "buckets", "captions", "pictures", "clips", "sizes")
_FIXED_GROUPS = ("files", "run", "renamed", "switches", "tracking", "previews")
_FIXED_KEYS = """output_dir output_name base_weights base_weights_multiplier dataset_config reg_data_dir in_json
sample_prompts evaluation_encoder""".split()


def _group(key: str) -> str:
    return RUN_KEYS.fields[key].group if key in RUN_KEYS.fields else ""


def is_overridable(key: str) -> bool:
    """The models, where files are written, the trackers and the previews stay as they are."""
    return key not in _FIXED_KEYS and _group(key) not in _FIXED_GROUPS


def _field_value(key: str, value: Any, usual: object, locate: Locate) -> Any:
    _, name, parser = RUN_KEYS.fields[key]
    read = getattr(usual, name) if value == "" else parsed(key, value, parser)
    return locate(key, read) if isinstance(read, Path) else read


def _sources(sources: Iterable[Source], flags: Mapping[str, Any], locate: Locate) -> tuple[Source, ...]:
    """A key replaces the value of every source."""
    changed = list(sources)
    usual = Source(Path())
    has_one_folder = len({source.folder for source in changed}) <= 1
    require(has_one_folder or "train_data_dir" not in flags, "train_data_dir can only replace a single dataset.")
    require(flags.get("train_data_dir") != "", "train_data_dir is empty.")
    for group in _SOURCE_GROUPS[:-1]:
        part = usual if group == "source" else getattr(usual, group)
        keys = [key for key in flags if _group(key) == group]
        values = {RUN_KEYS.fields[key].name: _field_value(key, flags[key], part, locate) for key in keys}
        if group == "source":
            changed = [replace(source, **values) for source in changed]
        elif values:
            changed = [replace(source, **{group: replace(getattr(source, group), **values)}) for source in changed]
    key = "extra_resolutions"
    sizes = parsed(key, flags.get(key) or [], RUN_KEYS.fields[key].parser)
    changed = [
        replace(source, buckets=replace(source.buckets, resolution=size))
        for source in changed
        for size in (source.buckets.resolution, *sizes)
    ]
    return tuple(dict.fromkeys(changed) if sizes or "resolution" in flags else changed)


def _settings(
    base: TrainSettings, flags: Mapping[str, Any], locate: Locate, note: Callable[[str], None]
) -> TrainSettings:
    """Spell the settings as a run file would, and read them back with the flags."""
    own = {
        key: value for key, value in settings_values(base, Path()).items() if value is not None and is_overridable(key)
    }
    values = overridden(json.loads(json.dumps(own, default=str)), flags)
    problems = Problems()
    groups = gather(translated(with_own_schedule(values), RUN_KEYS, note, problems), RUN_KEYS, note, problems)
    given = {
        found: key
        for key in flags
        if key in RUN_KEYS.fields
        if isinstance(found := groups[_group(key)].get(RUN_KEYS.fields[key].name), Path)
    }
    read = read_settings(
        groups, lambda path: locate(given[path], path) if path in given else path, note, None, problems
    )
    problems.raise_any()
    require(
        type(read.method) is type(base.method),
        f"The settings of {read.method.title} cannot be tried in {base.method.title}.",
    )
    output = replace(read.output, folder=base.output.folder, name=base.output.name)
    evaluation = replace(read.evaluation, encoder=base.evaluation.encoder)
    return replace(read, output=output, previews=base.previews, tracking=base.tracking, evaluation=evaluation)


def with_keys(run: Run, flags: Mapping[str, Any], locate: Locate, note: Callable[[str], None]) -> Run:
    """Return the run with these keys' values. Every path among them goes through `locate`."""
    for key in flags:
        require(is_overridable(key), f"{key} cannot be changed here.")
    of_cache = {key: value for key, value in flags.items() if _group(key) == "cache"}
    of_sources = {key: value for key, value in flags.items() if _group(key) in _SOURCE_GROUPS}
    others = {key: value for key, value in flags.items() if key not in of_cache | of_sources}
    if "train_batch_size" in flags and run.sources and all(source.batch_size for source in run.sources):
        note(no_effect(["train_batch_size"], "the dataset's own batch_size wins"))
    usual = type(run.caching)()
    caching = {RUN_KEYS.fields[key].name: _field_value(key, value, usual, locate) for key, value in of_cache.items()}
    return replace(
        run,
        sources=_sources(run.sources, of_sources, locate) if of_sources else run.sources,
        caching=replace(run.caching, **caching),
        settings=_settings(run.settings, others, locate, note),
    )
