"""Comparing runs by the run files beside them, as `anima compare` does."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...base.callbacks import QUIET, NotingOnce, Observer
from ...base.errors import AnimaError, require
from ...data.sources.dataset import Dataset
from ...evaluation.table import Table
from ...pipeline.models import Models
from ...pipeline.pipeline import Pipeline
from ...runs.folder import RunFolder
from ...training.run import Run
from ...weights.tensor_file import SUFFIX
from ..caching import open_models, scan_run
from ..launching import read_run
from .comparing import ComparedRun, RunComparison, finished_rows
from .names import comparison_name


def _found(path: Path, flags: Mapping[str, Any], note: Callable[[str], None]) -> tuple[RunFolder, Run | None]:
    """Find a run's folder, and read its run file if it has one."""
    require(path.is_file(), f"{path} is no file. Name a run's {SUFFIX} file, or its run file.")
    if path.suffix.lower() == SUFFIX:
        folder = RunFolder.of(path.absolute())
        return folder, read_run(folder.run_file, flags, note) if folder.run_file.is_file() else None
    run = read_run(path, flags, note)
    return RunFolder.beside(path) or RunFolder.latest(run.settings.output.folder, run.settings.output.name), run


def compare_runs(
    paths: Sequence[Path],
    observer: Observer = QUIET,
    flags: Mapping[str, Any] | None = None,
    folder: Path | None = None,
) -> Table:
    """Compare finished runs, named by their results or their run files, and save the table and the grid in `folder`.

    `flags` override the run files' keys, as for a dataset that has moved. A result without one takes the first's. The
    first run's settings say how all are scored, and its previews' prompts are the grid's.
    """
    observer = NotingOnce(observer)
    found = [_found(Path(path), flags or {}, observer.note) for path in paths]
    folders = [one for one, _ in found]
    rows = finished_rows(folders)
    first = next((run for _, run in found if run), None) or (flags and read_run(None, flags, observer.note))
    if not first:
        raise AnimaError(
            f"None of these has a run file beside it, such as {folders[0].run_file.name}, to name the models and the "
            "dataset. Give them as flags: --pretrained_model_name_or_path, --qwen3, --vae and --train_data_dir."
        )
    datasets: dict[object, Dataset | None] = {}
    compared = []
    for row, (_, own) in zip(rows, found, strict=True):
        run = own or first
        models = open_models(run, observer)
        if run.sources not in datasets:
            datasets[run.sources] = _dataset_of(run, models, observer)
        pipeline = Pipeline(models, run.settings.load_options)
        compared.append(ComparedRun(row, datasets[run.sources], pipeline, run.settings.fast_sampling))
    name = comparison_name(folders)
    comparison = RunComparison(name, compared, first.settings.evaluation, first.settings.previews.prompts, observer)
    return comparison.run((folder or folders[0].result.parent) / name)


def _dataset_of(run: Run, models: Models, observer: Observer) -> Dataset | None:
    try:
        return scan_run(run, models.family, observer)
    except AnimaError as error:
        observer.note(f"{error} If the images have moved, name a new dataset file with --dataset_config.")
        return None
