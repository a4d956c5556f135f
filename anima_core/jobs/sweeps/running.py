"""Training a sweep's runs one after another, and comparing them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ...base.callbacks import QUIET, NotingOnce, Observer, stop_if_asked
from ...base.errors import AnimaError, require
from ...base.files import WriteError
from ...data.cache.building import CachedDataset
from ...data.sources.finding import Permit
from ...evaluation.table import DIVERGED, FAILED, TRAINING, RunRow, Table
from ...evaluation.table_files import write_json
from ...interop.tries import parse_tries
from ...pipeline.models import Models
from ...pipeline.pipeline import Pipeline
from ...runs.folder import RunFolder
from ...training.checks import require_fit, require_runnable
from ...training.distributed.torchrun import own_share
from ...training.run import Run
from ...training.trainer import Diverged
from ..caching import cache, cache_for_run, open_models, scan_run
from ..fitting import Trained
from ..launching import read_run
from ..training import train
from .comparing import ComparedRun, RunComparison, enter_scores, finished_row
from .planning import Choices, Sweep, Trial, for_each, plan_sweep, require_effects, signature


class Prepared(NamedTuple):
    trial: Trial
    models: Models
    data: CachedDataset


TrainOne = Callable[[Prepared, str], Trained]
"""Trains or resumes a run. The text says which of the sweep's runs it is."""


def prepare_sweep(
    plan: Sweep, models_of: Callable[[Run], Models], observer: Observer, permit: Permit | None, trains_here: bool = True
) -> list[Prepared]:
    """Check and cache all runs. A combination in which a key is idle repeats an earlier one, and is left out."""
    trials = {trial.choices: trial for trial in plan.trials}
    shared: dict[object, Models] = {}
    cached: dict[object, CachedDataset] = {}
    signatures = {}

    def prepare(choices: Choices) -> Prepared:
        run = trials[choices].run
        if (models_key := (run.files, run.device, run.vae_options)) not in shared:
            shared[models_key] = models_of(run)
        models = shared[models_key]
        if trains_here:
            require_runnable(run.settings, models.device)
        require_fit(run.settings, models)
        with models.encoding(run.settings.memory.limit):
            if (key := (run.files, run.sources, run.caching, run.cache_folder)) not in cached:
                cached[key] = cache(run, models, scan_run(run, models.family, observer, permit), observer)
            signatures[choices] = signature(run, cache_for_run(cached[key], run.settings, models, observer))
        return Prepared(trials[choices], models, cached[key])

    prepared = for_each(list(trials), prepare)
    require_effects(plan.tries, signatures)
    distinct: dict[Hashable, Prepared] = {}
    for choices, one in prepared.items():
        if (first := distinct.setdefault(signatures[choices], one)) is not one:
            same = plan.label(first.trial)
            observer.note(f"{plan.label(one.trial)} is left out, because it is the same run as {same}.")
    return list(distinct.values())


def sweep(
    plan: Sweep,
    models_of: Callable[[Run], Models],
    train_one: TrainOne,
    observer: Observer,
    permit: Permit | None = None,
) -> Table:
    """Train what is unfinished. A run that fails is marked and passed over, unless the disk refuses its files."""
    prepared = prepare_sweep(plan, models_of, NotingOnce(observer), permit)
    rows = [RunRow(name=one.trial.name, settings=plan.differing(one.trial.choices)) for one in prepared]

    def save_progress() -> None:
        with suppress(WriteError):  # the training says so, and a finished sweep can do without
            write_json(plan.stem, Table(name=plan.name, runs=rows))

    for index, one in enumerate(prepared):
        stop_if_asked(observer)
        row = rows[index]
        row.status = TRAINING
        save_progress()
        try:
            trained = train_one(one, f"Run {index + 1} of {len(rows)}: {plan.label(one.trial)}")
            run = RunFolder(trained.path)
            rows[index] = finished_row(run, row.settings)
            if report := run.current_report():  # for the table of a sweep that is stopped before it compares
                enter_scores(rows[index], report)
        except WriteError:
            raise
        except AnimaError as error:
            row.status = DIVERGED if isinstance(error, Diverged) else FAILED
            row.error = " ".join(str(error).split())
            observer.note(f"{row.label} {row.status}: {row.error}")
    save_progress()
    compared = []
    for row, (trial, models, data) in zip(rows, prepared, strict=True):
        if row.path:
            row = finished_row(RunFolder(row.path), row.settings)
        settings = trial.run.settings
        compared.append(ComparedRun(row, data.dataset, Pipeline(models, settings.load_options), settings.fast_sampling))
    first = plan.trials[0].run.settings
    return RunComparison(plan.name, compared, first.evaluation, first.previews.prompts, observer).run(plan.stem)


def sweep_run_file(
    path: Path | None, tries: Iterable[str], observer: Observer = QUIET, flags: Mapping[str, Any] | None = None
) -> Table:
    """Train a run file with every combination of `tries`, such as `["learning_rate=1e-4,2e-4"]`, and compare the runs.

    Finished runs are reused, and an unfinished one is resumed. `flags` override the file's keys for all runs.
    """
    require(own_share().processes == 1, "A sweep trains in one process. Start it without torchrun.")
    parsed = parse_tries(tries)
    given = dict(flags or {})
    for choice, *_ in parsed:
        require(choice.key not in given, f"{choice.label} is both tried and set by --{choice.key}. Keep one.")

    def read(choices: Choices, note: Callable[[str], None]) -> Run:
        return read_run(path, given | {choice.key: choice.value for choice in choices}, note)

    def train_one(one: Prepared, title: str) -> Trained:
        observer.note(title)
        return train(one.trial.run, one.models, observer, data=one.data)

    models_of = partial(open_models, observer=NotingOnce(observer))
    return sweep(plan_sweep(parsed, read, observer.note), models_of, train_one, observer)
