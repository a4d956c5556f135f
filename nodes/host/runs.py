"""Finding a run's files by its name, in any folder that the host's loaders list."""

from __future__ import annotations

import difflib
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ...anima_core.errors import require, some_of
from ...anima_core.formats.paths import folded
from ...anima_core.formats.tensor_file import SUFFIX
from ...anima_core.training.saved import Checkpoint, checkpoints_of_run, run_name, runs_named
from . import paths


class FoundRun(NamedTuple):
    kind: str
    result: Path
    checkpoints: list[Checkpoint]


def _run_of(name: str) -> str:
    path = PurePosixPath(name.strip().replace("\\", "/").removesuffix(SUFFIX))
    return str(path.parent / run_name(path.name))


def find_run(name: str, note: Callable[[str], None] = lambda message: None) -> FoundRun:
    """`name` is the run's, or that of any of its files. Only listed files are looked at, so it leads nowhere else."""
    how = "Type the name that it was trained under, or connect the training node's file_name."
    require(bool(name.strip()), f"No run is named. {how}")
    listed = [
        (kind, file, _run_of(file))
        for kind in ("loras", "diffusion_models")
        for file in paths.model_names(kind)
        if file.endswith(SUFFIX)
    ]
    wanted, runs = _run_of(name), {run for _, _, run in listed}
    own = {wanted} & runs or {run for run in runs if folded(wanted) in map(folded, (run, PurePosixPath(run).name))}
    near = difflib.get_close_matches(wanted, runs, 3)
    require(
        bool(own), f"There is no LoRA or model called {wanted}. " + (f"Did you mean {some_of(near)}?" if near else how)
    )
    files = [(path, kind) for kind, file, run in listed if run in own for path in paths.model_copies(kind, file)]
    newest, kind = max(files, key=lambda pair: pair[0].stat().st_mtime_ns)
    result = newest.with_name(run_name(newest.stem) + SUFFIX)
    if len({path.parent for path, _ in files}) > 1:
        note(f"Several folders have files of that name. These are the newest, in {result.parent}.")
    if (latest := runs_named(result.parent, result.stem)[-1:]) and latest != [result]:
        note(f"A later run under this name is called {latest[0].stem}.")
    return FoundRun(kind, result, checkpoints_of_run(result))
