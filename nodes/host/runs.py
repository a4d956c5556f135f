"""Finding a run's files by its name, in any folder that the host's loaders list."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ...anima_core.base.errors import AnimaError, require, some_of
from ...anima_core.base.paths import folded
from ...anima_core.training.checkpoints.log import LOG_SUFFIX
from ...anima_core.training.checkpoints.run_files import metadata_of
from ...anima_core.training.checkpoints.saved import Checkpoint, checkpoints_of_run, result_of, runs_named
from ...anima_core.weights.metadata import RUN_ID_KEY
from ...anima_core.weights.tensor_file import SUFFIX
from . import fingerprints, paths
from .results import ListedName


class FoundRun(NamedTuple):
    kind: str
    result: Path
    checkpoints: list[Checkpoint]


class _Listed(NamedTuple):
    kind: str
    path: Path
    names: tuple[str, str]
    """Its own and its run's, each with the subfolder that it is listed in."""


def _listed() -> Iterator[_Listed]:
    for kind in ("loras", "diffusion_models"):
        for name in (name.replace("\\", "/") for name in paths.model_names(kind) if name.endswith(SUFFIX)):
            for path in paths.model_copies(kind, name):
                yield _Listed(
                    kind, path, (name.removesuffix(SUFFIX), name.removesuffix(path.name) + result_of(path).stem)
                )


def find_run(name: str, note: Callable[[str], None] = lambda message: None) -> FoundRun:
    """`name` is the run's, or that of any of its files. Only listed files are looked at, so it leads nowhere else."""
    if isinstance(name, ListedName):
        result = result_of(name.file.path)
        return FoundRun(name.kind, result, checkpoints_of_run(result))
    how = "Type the name that it was trained under, or connect the training node's file_name."
    wanted, listed = name.strip().replace("\\", "/").removesuffix(SUFFIX), list(_listed())
    require(bool(wanted), f"No run is named. {how}")
    files = [file for file in listed if wanted in file.names] or [
        file for file in listed if any(f"/{folded(own)}".endswith(f"/{folded(wanted)}") for own in file.names)
    ]
    if not files:
        near = difflib.get_close_matches(wanted, {file.names[1] for file in listed}, 3)
        raise AnimaError(
            f"There is no LoRA or model called {wanted}. " + (f"Did you mean {some_of(near)}?" if near else how)
        )
    trained = [file for file in files if result_of(file.path).with_suffix(LOG_SUFFIX).exists()]  # and not copied there
    kind, newest, _ = max(trained or files, key=lambda file: file.path.stat().st_mtime_ns)
    result = result_of(newest)
    if len({file.path.parent for file in files}) > 1:
        note(f"Several folders have files of that name. These are the newest run's, in {result.parent}.")
    if (latest := runs_named(result.parent, result.stem)[-1:]) and latest != [result]:
        note(f"A later run under this name is called {latest[0].stem}.")
    return FoundRun(kind, result, checkpoints_of_run(result))


def run_fingerprint(name: str) -> str | float:
    """Hash a run's files. It is NaN if there is no such run, so that a node runs and says so."""
    try:
        return fingerprints.of_files(one.path for one in find_run(name).checkpoints)
    except AnimaError:
        return float("nan")


def has_lora_of(model: Any, run: FoundRun) -> bool:
    """Whether the LoRA that was last applied to a MODEL is one of this run's."""
    applied = (model.get_attachment("lora_metadata") or {}).get(RUN_ID_KEY)
    return bool(applied) and any(metadata_of(one.path).get(RUN_ID_KEY) == applied for one in run.checkpoints)
