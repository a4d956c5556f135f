"""What scoring takes from the host: an image encoder among its models, and what a run was trained with."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ...anima_core.base.callbacks import Observer
from ...anima_core.base.errors import AnimaError, require
from ...anima_core.base.settings import settings_of
from ...anima_core.base.text_file import read_text
from ...anima_core.base.toml_file import blaming, read_json, read_toml
from ...anima_core.base.values import listed_lines, parsed
from ...anima_core.data.sources.dataset import Dataset
from ...anima_core.evaluation.scoring.embedding import CONFIG, WEIGHTS
from ...anima_core.evaluation.settings import EvaluationSettings
from ...anima_core.interop.dataset_file import read_dataset
from ...anima_core.interop.run_keys import RUN_KEYS
from ...anima_core.jobs.datasets import add_sources
from ...anima_core.pipeline.model_files import LoadOptions
from ...anima_core.runs.folder import RunFolder
from ...anima_core.runtime.quantizing import OFF
from . import paths

DOWNLOADED = "facebook/dinov2-small (download)"
"""The only model that a workflow can have downloaded. Every other choice is a folder on this machine."""
KIND = "clip_vision"


def _is_dinov2(folder: Path) -> bool:
    with suppress(AnimaError, AttributeError):
        return bool(read_json(folder / CONFIG, lambda note: None).get("model_type") == "dinov2")
    return False


def encoder_folders() -> dict[str, Path]:
    """List the DINOv2 folders in `models/clip_vision`, by their names there."""
    files = (Path(name) for name in paths.model_names(KIND) if Path(name).name == WEIGHTS)
    found = {file.parent.as_posix(): copy.parent for file in files for copy in paths.model_copies(KIND, str(file))}
    return {name: folder for name, folder in found.items() if _is_dinov2(folder)}


def encoder_folder(choice: str) -> Path | None:
    """None for the one that is downloaded."""
    folder = encoder_folders().get(choice)
    require(
        bool(folder) or choice == DOWNLOADED,
        f"There is no DINOv2 model in models/{KIND}/{choice}. Put its {CONFIG} and {WEIGHTS} there, and press R.",
    )
    return folder


def encoder_choice(folder: Path | None) -> str:
    """Find the choice for a folder that a run file names, by its name alone, since it may be another machine's."""
    return next((name for name in encoder_folders() if folder and Path(name).name == folder.name), DOWNLOADED)


class Recorded(NamedTuple):
    settings: EvaluationSettings
    options: LoadOptions


def recorded(run: RunFolder, note: Callable[[str], None]) -> Recorded:
    """Read how a run was scored from the run file beside it. Without one, it has the defaults."""
    file = run.run_file
    keys = read_toml(file, note) if os.path.isfile(file) else {}
    with blaming(file):
        own = (one for one in settings_of(EvaluationSettings) if one.key in keys)
        values: dict[str, Any] = {one.name: parsed(one.key, keys[one.key], one.parser) for one in own}
        if isinstance(prompts := values.get("prompts"), Path):
            values["prompts"] = listed_lines(read_text(paths.approved(prompts, file)).text)
        values["encoder"] = encoder_folder(encoder_choice(values.get("encoder")))
        boundary = parsed(
            "timestep_boundary", keys.get("timestep_boundary", 0), RUN_KEYS.fields["timestep_boundary"].parser
        )
        return Recorded(
            EvaluationSettings(**values), LoadOptions(quantize=str(keys.get("quantize", OFF)), boundary=boundary)
        )


def dataset_of(run: RunFolder, observer: Observer) -> Dataset:
    """Scan the dataset that a run was trained on, if workflows may read it."""
    file = run.dataset_file
    how = "Connect Anima Dataset with its images to the input dataset."
    require(os.path.isfile(file), f"{run.name} has no {file.name} beside it to say what it was trained on. {how}")
    try:
        sources = read_dataset(file, observer.note, {}, paths.approved)
        return add_sources(None, sources, observer, paths.cache_folder(), paths.approved)
    except AnimaError as error:
        raise AnimaError(f"The images that {run.name} was trained on cannot be read. {how} {error}") from error


def known_dataset(run: RunFolder, observer: Observer) -> Dataset | None:
    """Like `dataset_of`, with a note in place of an error."""
    try:
        return dataset_of(run, observer)
    except AnimaError as error:
        observer.note(str(error))
        return None
