"""Finding a run's files by its name, in any folder that the host's loaders list."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ...anima_core.base.callbacks import ignore
from ...anima_core.base.errors import AnimaError, require, some_of
from ...anima_core.base.paths import folded
from ...anima_core.runs.files import metadata_of
from ...anima_core.runs.folder import RunFolder, result_of
from ...anima_core.weights.metadata import RUN_ID_KEY
from ...anima_core.weights.tensor_file import SUFFIX
from . import fingerprints, paths
from .results import ListedName


class _Listed(NamedTuple):
    path: Path
    names: tuple[str, str]
    """Its own and its run's, each with the subfolder that it is listed in."""


def _listed() -> Iterator[_Listed]:
    for kind in paths.TRAINED_KINDS:
        for name in (name.replace("\\", "/") for name in paths.model_names(kind) if name.endswith(SUFFIX)):
            for path in paths.model_copies(kind, name):
                yield _Listed(path, (name.removesuffix(SUFFIX), name.removesuffix(path.name) + result_of(path).stem))


def find_run(name: str, note: Callable[[str], None] = ignore) -> RunFolder:
    """`name` is the run's, or that of any of its files. Only listed files are looked at, so it leads nowhere else."""
    if isinstance(name, ListedName):
        return name.file.run
    how = "Type the name that it was trained under, or connect the training node's file_name."
    wanted = name.strip().replace("\\", "/").removesuffix(SUFFIX)
    listed = list(_listed())
    require(bool(wanted), f"No run is named. {how}")
    files = [file for file in listed if wanted in file.names] or [
        file for file in listed if any(f"/{folded(own)}".endswith(f"/{folded(wanted)}") for own in file.names)
    ]
    if not files:
        near = difflib.get_close_matches(wanted, {file.names[1] for file in listed}, 3)
        raise AnimaError(
            f"There is no LoRA or model called {wanted}. " + (f"Did you mean {some_of(near)}?" if near else how)
        )
    trained = [file for file in files if RunFolder.of(file.path).log.exists()]  # and not copied there
    run = RunFolder.of(max(trained or files, key=lambda file: file.path.stat().st_mtime_ns).path)
    if len({file.path.parent for file in files}) > 1:
        note(f"Several folders have files of that name. These are the newest run's, in {run.result.parent}.")
    if (latest := RunFolder.latest(run.result.parent, run.name)) != run:
        note(f"A later run under this name is called {latest.name}.")
    return run


def run_fingerprint(name: str) -> str | float:
    """Hash a run's files. It is NaN if there is no such run, so that a node runs and says so."""
    try:
        return fingerprints.of_files(one.path for one in find_run(name).checkpoints())
    except AnimaError:
        return float("nan")


def require_base_model(model: Any, run: RunFolder) -> None:
    """Refuse a MODEL whose last LoRA is one of this run's."""
    applied = (model.get_attachment("lora_metadata") or {}).get(RUN_ID_KEY)
    require(
        not applied or all(metadata_of(one.path).get(RUN_ID_KEY) != applied for one in run.checkpoints()),
        f"The connected model has the LoRA {run.name} already. Connect the loader's model, not the trainer's.",
    )
