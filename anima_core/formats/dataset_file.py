"""sd-scripts' dataset TOML. A subset inherits from its dataset, which inherits from `[general]`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from ..data.buckets import Buckets
from ..data.dataset import Source
from ..errors import require
from . import toml_file as toml
from .keys import Field, Keys, gather, spell

Locate = Callable[[Path, Path], Path]
"""Turns a path that a file names, and that file's path, into the path to use. It may refuse."""

SOURCE_FIELDS = {
    "resolution": Field("buckets", "resolution", toml.size),
    "enable_bucket": Field("buckets", "enabled", toml.flag),
    "bucket_reso_steps": Field("buckets", "step", toml.integer),
    "min_bucket_reso": Field("buckets", "min_side", toml.integer),
    "max_bucket_reso": Field("buckets", "max_side", toml.integer),
    "bucket_no_upscale": Field("buckets", "no_upscale", toml.flag),
    "caption_extension": Field("source", "caption_extension", toml.text),
    "caption_dropout_rate": Field("source", "caption_dropout", toml.number),
}
"""The keys that a run file can set as well."""

SOURCE_UNSUPPORTED: dict[str, object] = {
    **dict.fromkeys(
        "shuffle_caption keep_tokens keep_tokens_separator secondary_separator enable_wildcard caption_prefix "
        "caption_suffix caption_tag_dropout_rate caption_dropout_every_n_epochs token_warmup_step color_aug flip_aug "
        "face_crop_aug_range random_crop alpha_mask conditioning_data_dir resize_interpolation validation_split".split()
    ),
    "caption_separator": ",",
    "token_warmup_min": 1,
}

_KEYS = Keys(
    fields={
        **SOURCE_FIELDS,
        "image_dir": Field("source", "folder", toml.path),
        "num_repeats": Field("source", "repeats", toml.integer),
        "class_tokens": Field("source", "default_caption", toml.text),
        "batch_size": Field("source", "batch_size", toml.integer),
    },
    idle={"cache_info validation_seed": "nothing here reads it"},
    unsupported={**SOURCE_UNSUPPORTED, "is_reg": None, "metadata_file": None, "network_multiplier": 1},
)


def beside_or_here(path: Path, file: Path) -> Path:
    """A relative path starts at the working directory, as in sd-scripts, or else beside the file that names it."""
    return file.parent / path if not path.exists() and (file.parent / path).exists() else path


def make_source(groups: Mapping[str, dict[str, Any]]) -> Source:
    return Source(**groups["source"], buckets=Buckets(**groups["buckets"]))


def _tables(parent: dict[str, Any], key: str) -> list[dict[str, Any]]:
    tables = parent.pop(key, None)
    require(
        isinstance(tables, list) and bool(tables) and all(isinstance(table, dict) for table in tables),
        f"it needs at least one [[{'datasets.subsets' if key == 'subsets' else key}]] table.",
    )
    return list(tables)


def read_dataset_file(
    path: Path,
    note: Callable[[str], None],
    defaults: Mapping[str, Any] | None = None,
    locate: Locate = beside_or_here,
) -> list[Source]:
    """`defaults` holds this file's keys, for whatever it leaves out."""
    document = toml.read_toml(path, note)
    sources, notes = [], set[str]()
    with toml.blaming(path):
        datasets, general = _tables(document, "datasets"), document.pop("general", {})
        require(isinstance(general, dict), "general must be a [general] table.")
        for key in document:
            raise toml.unknown_key(key, ("general", "datasets"))
        for dataset in datasets:
            for subset in _tables(dataset, "subsets"):
                groups = gather({**(defaults or {}), **general, **dataset, **subset}, _KEYS, notes.add)
                require("folder" in groups["source"], "every subset needs an image_dir.")
                groups["source"]["folder"] = locate(groups["source"]["folder"], path)
                sources.append(make_source(groups))
    for message in sorted(notes):
        note(message)
    return sources


def read_dataset(
    path: Path, note: Callable[[str], None], defaults: Mapping[str, Any], locate: Locate = beside_or_here
) -> list[Source]:
    """A dataset file, or a folder with `defaults` as its settings."""
    if path.is_file():
        return read_dataset_file(path, note, defaults, locate)
    groups = gather(defaults, _KEYS, note)
    groups["source"]["folder"] = path
    return [make_source(groups)]


def dataset_file_text(sources: Iterable[Source]) -> str:
    lines = []
    for source in sources:
        values = spell(_KEYS, {"source": source, "buckets": source.buckets})
        shared = [key for key, field in _KEYS.fields.items() if field.group == "buckets" or key == "batch_size"]
        lines += ["[[datasets]]", *toml.toml_lines({key: values.pop(key) for key in shared}), ""]
        lines += ["[[datasets.subsets]]", *toml.toml_lines(values), ""]
    return "\n".join(lines)
