"""sd-scripts' dataset TOML. A subset inherits from its dataset, which inherits from `[general]`.

musubi-tuner's has no subsets, so each of its datasets is read as one subset.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from ..base import toml_file as toml
from ..base.errors import AnimaError, Problems, require
from ..base.keys import gather
from ..base.notes import no_effect
from ..base.paths import as_on_disk
from ..base.values import unknown_key
from ..data.media.buckets import Buckets
from ..data.media.clips import ClipSettings
from ..data.media.image_files import image_suffixes
from ..data.media.video_files import is_video
from ..data.media.views import PictureSettings
from ..data.sources import caption_list
from ..data.sources.captions import CaptionSettings
from ..data.sources.dataset import Source
from ..data.sources.dataset_keys import DATASET_KEYS
from ..data.sources.repeats import REPEATS
from .guis.tools import names_in
from .guis.translation import translated
from .musubi import as_subset, is_musubi_dataset

Locate = Callable[[Path, Path], Path]
"""Resolves a path, given the file that names it. It may refuse the path with an `AnimaError`."""
Groups = Mapping[str, dict[str, Any]]
UNMARKED_MASKS = (
    "The images in conditioning_data_dir are used as loss masks, although masked_loss is not set. Write masked_loss = "
    "true if they are masks, and masked_loss = false if they are control images, such as edge maps."
)
_RUN_ONLY = frozenset(
    """train_data_dir dataset_config in_json pretrained_model_name_or_path qwen3 network_module network_dim
    learning_rate max_train_steps max_train_epochs base_config output_dir training_method""".split()
)


def beside_or_here(path: Path, file: Path) -> Path:
    """Resolve a relative path from the working directory, as sd-scripts does, or else from the file that names it."""
    places = (path, file.parent / path)
    return next(filter(os.path.exists, (*places, *map(as_on_disk, places))), path)


def _built(groups: Groups, problems: Problems) -> Source:
    left_out = frozenset(field.name for field in fields(Buckets)) - groups["buckets"].keys()
    makers: dict[str, Callable[..., Any]] = {
        "buckets": partial(Buckets, left_out=left_out),
        "captions": CaptionSettings,
        "pictures": PictureSettings,
        "clips": ClipSettings,
    }
    parts = {name: problems.build(make, groups.get(name, {})) or make() for name, make in makers.items()}
    values = dict(groups["source"])
    make = partial(Source, values.pop("folder"), **parts)
    return problems.build(make, values) or make()


def make_source(groups: Groups) -> Source:
    source = _built(groups, problems := Problems())
    problems.raise_any()
    return source


def at_each_resolution(groups: Groups) -> list[Source]:
    source = make_source(groups)
    sizes = dict.fromkeys((source.buckets.resolution, *groups.get("sizes", {}).get("extra", ())))
    return [replace(source, buckets=replace(source.buckets, resolution=size)) for size in sizes]


def without_unused_masks(values: Mapping[str, Any], note: Callable[[str], None]) -> dict[str, Any]:
    """Leave out a `conditioning_data_dir` that is said not to hold masks."""
    if values.get("masked_loss") is False and values.get("conditioning_data_dir"):
        note(no_effect(["conditioning_data_dir"], "masked_loss is false, so its images are not loss masks"))
        return {key: value for key, value in values.items() if key != "conditioning_data_dir"}
    return dict(values)


def has_unmarked_masks(sources: Iterable[Source]) -> bool:
    """Whether a `conditioning_data_dir` has no `masked_loss`. In sd-scripts, it then holds control images."""
    return any(source.pictures.mask_folder and not source.pictures.masks_beside for source in sources)


def _locate_paths(groups: Groups, file: Path, locate: Locate) -> None:
    for values in (groups.get(group, {}) for group in ("source", "captions", "pictures", "clips")):
        values |= {name: locate(value, file) for name, value in values.items() if isinstance(value, Path)}
    if "metadata_file" in groups["source"]:
        groups["source"].setdefault("folder", groups["source"]["metadata_file"].parent)


def _has_dreambooth_folders(folder: Path) -> bool:
    return os.path.isdir(folder) and any(REPEATS.fullmatch(inner.name) for inner in folder.glob("*/"))


def folder_sources(
    groups: Groups, file: Path | None, locate: Locate, note: Callable[[str], None], reg_folder: Path | None = None
) -> list[Source]:
    """Make the sources for a folder that is named outside any dataset file, and for its regularisation images."""
    if file:
        _locate_paths(groups, file, locate)
    sources = at_each_resolution(groups)
    root = sources[0].folder
    if sources[0].subfolders and not sources[0].metadata_file and _has_dreambooth_folders(root / "img"):
        reg_folder = reg_folder or (root / "reg" if _has_dreambooth_folders(root / "reg") else None)
        note(f"{root.name} is laid out for kohya's trainer, so only its folders img and reg are read.")
        sources = [replace(source, folder=root / "img") for source in sources]
    if reg_folder is None:
        return sources
    unmasked = replace(sources[0].pictures, mask_folder=None)
    changes: dict[str, Any] = {"folder": reg_folder, "is_reg": True, "metadata_file": None, "pictures": unmasked}
    return [*sources, *(replace(source, **changes) for source in sources)]


def _tables(parent: dict[str, Any], key: str) -> list[dict[str, Any]]:
    tables = parent.pop(key, None)
    require(
        isinstance(tables, list) and bool(tables) and all(isinstance(table, dict) for table in tables),
        f"it needs at least one [[{'datasets.subsets' if key == 'subsets' else key}]] table.",
    )
    return list(tables)


def _subsets(document: Mapping[str, Any], problems: Problems) -> Iterator[tuple[dict[str, Any], bool]]:
    """Yield each subset's values with those that it inherits, and whether it is musubi-tuner's."""
    document = deepcopy(dict(document))
    if "subsets" in document:  # LoRA Easy Training Scripts has one dataset, and no table for it
        document.setdefault("datasets", [{"subsets": document.pop("subsets")}])
    datasets = _tables(document, "datasets")
    general = document.pop("general", {})
    require(isinstance(general, dict), "general must be a [general] table.")
    for key in document:
        problems.add(
            str(unknown_key(key, ("general", "datasets"), dict.fromkeys(DATASET_KEYS.known, "Put it under [general].")))
        )
    for dataset in datasets:
        is_musubi = is_musubi_dataset(dataset)
        with problems.collecting():
            for subset in [{}] if is_musubi else _tables(dataset, "subsets"):
                yield general | dataset | subset, is_musubi


def dataset_sources(
    document: Mapping[str, Any],
    path: Path,
    note: Callable[[str], None],
    defaults: Mapping[str, Any],
    locate: Locate,
) -> list[Source]:
    """Make the sources for the `general` and `datasets` tables of the file at `path`."""
    sources = list[Source]()
    notes = set[str]()
    problems = Problems()
    for stated, is_musubi in _subsets(document, problems):
        with problems.collecting():
            values = {**defaults, **translated(stated, DATASET_KEYS, notes.add, problems)}
            values = without_unused_masks(as_subset(values, notes.add) if is_musubi else values, notes.add)
            groups = gather(values, DATASET_KEYS, notes.add, problems)
            is_named = values.get("image_dir") or values.get("metadata_file")
            problems.require(is_named, "every subset needs an image_dir or a metadata_file.")
            _locate_paths(groups, path, locate)
            if groups["source"].get("repeats") == 0:
                notes.add(f"{groups['source'].get('folder')} is left out, because its num_repeats is 0.")
            else:
                groups["source"].setdefault("folder", Path())
                sources += at_each_resolution(groups)
    problems.raise_any()
    require(bool(sources), "every subset has num_repeats = 0.")
    for message in sorted(notes):
        note(message)
    return sources


def read_dataset_file(
    path: Path,
    note: Callable[[str], None],
    defaults: Mapping[str, Any] | None = None,
    locate: Locate = beside_or_here,
) -> list[Source]:
    """Read a dataset file's sources. `defaults` has values, by key, for whatever the file leaves out."""
    document = toml.read_toml(path, note)
    with toml.blaming(path):
        return dataset_sources(document, path, note, defaults or {}, locate)


def is_run_file(path: Path) -> bool:
    """Whether it is the config of a run, ours or another trainer's, and not a dataset file or a metadata file."""
    if not os.path.isfile(path) or (suffix := path.suffix.lower()) not in (".toml", ".json", ".yaml", ".yml"):
        return False
    if suffix == ".toml":
        return not _RUN_ONLY.isdisjoint(names_in(toml.read_toml(path, lambda note: None)))
    if suffix == ".json":
        with suppress(AnimaError):  # the reader of metadata files says what is wrong with it
            document = toml.read_json(path, lambda note: None)
            return isinstance(document, dict) and not _RUN_ONLY.isdisjoint(document)
    return suffix != ".json"


def read_dataset(
    path: Path, note: Callable[[str], None], defaults: Mapping[str, Any], locate: Locate = beside_or_here
) -> list[Source]:
    """Read a dataset file, or else a folder or metadata file with `defaults` as its settings."""
    is_list = path.suffix.lower() in caption_list.SUFFIXES and not os.path.isdir(path)
    if os.path.isfile(path) and not is_list:
        require(path.suffix.lower() not in image_suffixes(), f"{path} is an image. Name the folder that it is in.")
        require(not is_video(path), f"{path} is a video. Name the folder that it is in.")
        sources = read_dataset_file(path, note, defaults, locate)
        if has_unmarked_masks(sources) and not defaults.get("conditioning_data_dir"):
            note(UNMARKED_MASKS)
        return sources
    groups = gather(defaults, DATASET_KEYS, note)
    groups["source"] |= {"folder": path.parent, "metadata_file": path} if is_list else {"folder": path}
    return folder_sources(groups, None, locate, note)
