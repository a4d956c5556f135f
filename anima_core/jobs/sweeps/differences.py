"""Finding the settings in which finished runs differ, from the files beside their results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from string import ascii_uppercase
from typing import Any

from ...base.callbacks import ignore
from ...base.errors import AnimaError
from ...base.settings import settings_of, walk
from ...base.toml_file import read_toml
from ...data.cache.settings import CacheSettings
from ...data.sources.dataset import Source
from ...data.sources.dataset_toml import source_values
from ...interop.flags import ARGUMENT_LISTS
from ...interop.literals import entries_of
from ...runs.files import metadata_of
from ...runs.folder import RunFolder
from ...training.settings import TrainSettings
from ...weights.metadata import MODEL_KEY, recipe_in

Values = dict[str, str]

_DECLARED = [
    one for cls in (TrainSettings, CacheSettings) for _, group, _ in walk("", cls) for one in settings_of(group)
]
_DECIDING = {"max_train_steps", "max_train_epochs", "evaluation_patience"}
_NO_EFFECT = {one.key for one in _DECLARED if not one.affects_result} - _DECIDING | {"cache_dir", "dataset_config"}
_DEFAULTS = {one.key: one.default for one in _DECLARED} | source_values(Source(Path()))
_CONTENTS = {"base": "base model", "pictures": "images", "captions": "captions", "showings": "repeats or masks"}
"""The recipe's hashes."""
_UNSET = "-"


def _text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(_text, value)) or _UNSET
    if isinstance(value, bool | float):
        return str(value).lower().removesuffix(".0")
    return _UNSET if value in (None, "") else str(value)


def _dataset_values(document: Mapping[str, Any]) -> Values:
    """Where the subsets differ in a key, it has all their values."""
    subsets = [dataset | subset for dataset in document["datasets"] for subset in dataset["subsets"]]
    keys = dict.fromkeys(key for subset in subsets for key in subset if key != "subsets")
    return {key: " / ".join(dict.fromkeys(_text(one.get(key, _DEFAULTS.get(key))) for one in subsets)) for key in keys}


def _written_values(run: RunFolder) -> tuple[Values, Values] | None:
    """Read the run's own run file and dataset file, unless they have been edited. No path in them is followed."""
    files = [run.record and run.record.own_text(path) for path in (run.run_file, run.dataset_file)]
    with suppress(AnimaError, KeyError, TypeError, ValueError):
        keys, dataset = (read_toml(file, ignore) for file in files if file)
        for key in ARGUMENT_LISTS:
            for name, _, text in (entry.partition("=") for entry in entries_of(keys.pop(key, []))):
                keys[f"{key}.{name}"] = text
        if "max_train_epochs" in keys:
            keys.pop("max_train_steps", None)
        return {key: _text(value) for key, value in keys.items() if key not in _NO_EFFECT}, _dataset_values(dataset)
    return None


def _differing(runs: Sequence[Values], defaults: Mapping[str, Any]) -> dict[str, list[str]]:
    keys = dict.fromkeys(key for values in runs for key in values)
    columns = {key: [values.get(key, _text(defaults.get(key))) for values in runs] for key in keys}
    return {key: column for key, column in columns.items() if len(set(column)) > 1}


def _shortened(column: Sequence[str]) -> list[str]:
    """Show paths by their names, where those tell them apart."""
    names = [PurePosixPath(text).name if text.startswith("/") or text[1:3] == ":/" else text for text in column]
    return names if len(set(names)) == len(set(column)) else list(column)


def _lettered(column: Sequence[str]) -> list[str]:
    order = list(dict.fromkeys(column))
    return [ascii_uppercase[number] if (number := order.index(one)) < 26 else str(number + 1) for one in column]


def differences(runs: Sequence[RunFolder]) -> list[Values]:
    """List each run's value of the settings that differ. A file of another trainer has none.

    They are named as in the run files. Where one of those is missing, they come from the results' metadata. Images,
    captions and base models that differ under the same settings are lettered.
    """
    metadata = {run: metadata_of(run.final) for run in runs}
    recipes = {run: recipe for run in runs if (recipe := recipe_in(metadata[run]))}
    columns = _differing(list(recipes.values()), {})
    names = {metadata[run].get(MODEL_KEY) for run in recipes}
    if "precision" in columns and len(names) == 1:  # the hash is of the weights as they were cast
        columns.pop("base", None)
    contents = {title: _lettered(columns.pop(name)) for name, title in _CONTENTS.items() if name in columns}
    if len(written := list(filter(None, map(_written_values, recipes)))) == len(recipes):
        precision = columns.get("precision")
        columns, of_dataset = (_differing([pair[part] for pair in written], _DEFAULTS) for part in (0, 1))
        if precision:
            columns["mixed_precision"] = columns.get("mixed_precision", precision)
        is_named = {"base model": bool(columns.keys() & {"pretrained_model_name_or_path", "dit", "base_weights"})}
        contents = {title: column for title, column in contents.items() if not is_named.get(title, of_dataset)}
        columns |= of_dataset
    columns = {key: _shortened(column) for key, column in columns.items()} | contents
    own = {run: {key: column[index] for key, column in columns.items()} for index, run in enumerate(recipes)}
    return [own.get(run, {}) for run in runs]
