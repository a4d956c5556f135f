"""sd-scripts' dataset TOML. A subset inherits from its dataset, which inherits from `[general]`.

musubi-tuner's has no subsets, so each of its datasets is read as one subset.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from ..base import toml_file as toml
from ..base.errors import require
from ..base.keys import gather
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
from ..data.sources.finding import REPEATS
from .musubi import as_subset, is_musubi_dataset

Locate = Callable[[Path, Path], Path]
"""Resolves a path, given the file that names it. It may refuse the path with an `AnimaError`."""
Groups = Mapping[str, dict[str, Any]]


def beside_or_here(path: Path, file: Path) -> Path:
    """Resolve a relative path from the working directory, as sd-scripts does, or else from the file that names it."""
    places = (path, file.parent / path)
    return next(filter(os.path.exists, (*places, *map(as_on_disk, places))), path)


def make_source(groups: Groups) -> Source:
    left_out = frozenset(field.name for field in fields(Buckets)) - groups["buckets"].keys()
    return Source(
        **groups["source"],
        buckets=Buckets(**groups["buckets"], left_out=left_out),
        captions=CaptionSettings(**groups.get("captions", {})),
        pictures=PictureSettings(**groups.get("pictures", {})),
        clips=ClipSettings(**groups.get("clips", {})),
    )


def at_each_resolution(groups: Groups) -> list[Source]:
    source = make_source(groups)
    sizes = dict.fromkeys((source.buckets.resolution, *groups.get("sizes", {}).get("extra", ())))
    return [replace(source, buckets=replace(source.buckets, resolution=size)) for size in sizes]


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


def dataset_sources(
    document: Mapping[str, Any],
    path: Path,
    note: Callable[[str], None],
    defaults: Mapping[str, Any],
    locate: Locate,
) -> list[Source]:
    """Make the sources for the `general` and `datasets` tables of the file at `path`."""
    document, sources, notes = deepcopy(dict(document)), list[Source](), set[str]()
    datasets, general = _tables(document, "datasets"), document.pop("general", {})
    require(isinstance(general, dict), "general must be a [general] table.")
    for key in document:
        raise unknown_key(key, ("general", "datasets"))
    for dataset in datasets:
        is_musubi = is_musubi_dataset(dataset)
        for subset in [{}] if is_musubi else _tables(dataset, "subsets"):
            values = {**defaults, **general, **dataset, **subset}
            groups = gather(as_subset(values, notes.add) if is_musubi else values, DATASET_KEYS, notes.add)
            _locate_paths(groups, path, locate)
            require("folder" in groups["source"], "every subset needs an image_dir or a metadata_file.")
            if groups["source"].get("repeats") == 0:
                notes.add(f"{groups['source']['folder']} is left out, because its num_repeats is 0.")
            else:
                sources += at_each_resolution(groups)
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
    """Whether it is a TOML file that names its data as a run file does."""
    if not os.path.isfile(path) or path.suffix.lower() != ".toml":
        return False
    document = toml.read_toml(path, lambda note: None)
    tables = (document, *(value for value in document.values() if isinstance(value, dict)))
    return any(table.keys() & {"train_data_dir", "dataset_config", "in_json"} for table in tables)


def read_dataset(
    path: Path, note: Callable[[str], None], defaults: Mapping[str, Any], locate: Locate = beside_or_here
) -> list[Source]:
    """Read a dataset file, or else a folder or metadata file with `defaults` as its settings."""
    is_list = path.suffix.lower() in caption_list.SUFFIXES and not os.path.isdir(path)
    if os.path.isfile(path) and not is_list:
        require(path.suffix.lower() not in image_suffixes(), f"{path} is an image. Name the folder that it is in.")
        require(not is_video(path), f"{path} is a video. Name the folder that it is in.")
        return read_dataset_file(path, note, defaults, locate)
    groups = gather(defaults, DATASET_KEYS, note)
    groups["source"] |= {"folder": path.parent, "metadata_file": path} if is_list else {"folder": path}
    return folder_sources(groups, None, locate, note)
