"""Training a sweep's runs one after another. The caller supplies the training, since it holds the models."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from ...base.callbacks import Observer, stop_if_asked
from ...base.errors import AnimaError
from ...base.files import WriteError
from ...data.cache.building import CachedDataset
from ...evaluation.table import DIVERGED, FAILED, TRAINING, RunRow, Table
from ...evaluation.table_files import write_json
from ...training.trainer import Diverged
from .comparing import ComparedRun, finished_row
from .planning import Sweep, Trial, for_each, require_effects, signature


class Trainers(Protocol):
    def prepare(self, trial: Trial) -> CachedDataset:
        """Check the run against its model, and cache its dataset."""

    def train(self, trial: Trial, data: CachedDataset, title: str) -> Path:
        """Train or resume the run, and return its result. `title` says which of the sweep's runs it is."""


def _prepared(sweep: Sweep, trainers: Trainers, observer: Observer) -> list[tuple[Trial, CachedDataset]]:
    """Cache for all runs. A combination in which a key is idle repeats an earlier one, and is left out."""
    trials = {trial.choices: trial for trial in sweep.trials}
    data = for_each(list(trials), lambda choices: trainers.prepare(trials[choices]))
    signatures = {choices: signature(trial.run, data[choices]) for choices, trial in trials.items()}
    require_effects(sweep.tries, signatures)
    distinct: dict[Hashable, Trial] = {}
    for choices, trial in trials.items():
        if (first := distinct.setdefault(signatures[choices], trial)) is not trial:
            observer.note(f"{sweep.label(trial)} is left out, because it is the same run as {sweep.label(first)}.")
    return [(trial, data[trial.choices]) for trial in distinct.values()]


def train_sweep(sweep: Sweep, trainers: Trainers, observer: Observer) -> list[ComparedRun]:
    """Train what is unfinished. A run that fails is marked and passed over, unless the disk refuses its files."""
    prepared = _prepared(sweep, trainers, observer)
    rows = [RunRow(name=trial.name, settings=sweep.differing(trial.choices)) for trial, _ in prepared]

    def save_progress() -> None:
        with suppress(WriteError):  # the training says so, and a finished sweep can do without
            write_json(sweep.stem, Table(name=sweep.name, runs=rows))

    for index, (trial, data) in enumerate(prepared):
        stop_if_asked(observer)
        row = rows[index]
        row.status = TRAINING
        save_progress()
        try:
            result = trainers.train(trial, data, f"Run {index + 1} of {len(rows)}: {sweep.label(trial)}")
            rows[index] = finished_row(result, row.settings)
        except WriteError:
            raise
        except AnimaError as error:
            row.status, row.error = DIVERGED if isinstance(error, Diverged) else FAILED, " ".join(str(error).split())
            observer.note(f"{row.label} {row.status}: {row.error}")
    save_progress()
    return [ComparedRun(row, data.dataset, trial.run) for row, (trial, data) in zip(rows, prepared, strict=True)]
