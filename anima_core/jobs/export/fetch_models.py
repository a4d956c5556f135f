"""Getting an exported run's model files on the machine that trains it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from ...base.callbacks import Observer
from ...base.errors import require
from ...base.files import replace, write_if_missing
from ...interop.bundle import MODEL_FOLDERS
from ...training.checkpoints.portable import file_hash
from ...training.run import Run
from ..download import PUBLISHED, download_models
from .manifest import Manifest, ModelFile


def _is_to_fetch(model: ModelFile, path: Path) -> bool:
    """Whether it is missing, or may be a stopped download of a published file."""
    is_published = any(model.sha256 == file.sha256 and model.path == f"models/{file.path}" for file in PUBLISHED)
    return not path.is_file() or (is_published and path.stat().st_size < model.size)


def _fault(model: ModelFile, path: Path, observer: Observer) -> str:
    if _is_to_fetch(model, path):
        return "" if model.source else f"{model.described()} is missing. Put your copy there."
    if (size := path.stat().st_size) != model.size:
        return f"{model.path} has {size:,} bytes, and the exported run's had {model.size:,}. Copy it again."
    if file_hash(path, observer) != model.sha256:
        return f"{model.path} is not the file that the run was exported with, whose SHA-256 is {model.sha256}."
    return ""


def fetch_models(folder: Path, manifest: Manifest, run: Run, toys: Sequence[Path], observer: Observer) -> None:
    """Name all that the user must still bring, and then fetch the rest. A model that the run no longer names is not."""
    named = [folder / path for name in MODEL_FOLDERS if (path := getattr(run.files, name))]
    models = [model for model in manifest.models if any(map((folder / model.path).is_relative_to, named))]
    places = dict.fromkeys(place for source in run.sources for place in (source.folder, *source.side_folders))
    faults = [_fault(model, folder / model.path, observer) for model in models]
    faults += [f"The dataset's folder {place} is missing. Put it there." for place in places if not place.is_dir()]
    require(not any(faults), "\n  ".join([f"The run cannot start yet. In {folder}:", *filter(None, faults)]))

    missing = [model for model in models if _is_to_fetch(model, folder / model.path)]
    for toy in toys:
        for model in (model for model in missing if model.sha256 == file_hash(toy)):
            write_if_missing(folder / model.path, toy.read_bytes())
    wanted = {file: folder / model.path for model in missing for file in PUBLISHED if file.sha256 == model.sha256}
    if wanted:
        for fetched, path in zip(
            download_models(folder / "models", observer, list(wanted)), wanted.values(), strict=True
        ):
            if not os.path.lexists(path):  # the user's copy has another name
                replace(fetched, path)
