"""Sweeping a run file, as `anima sweep` does."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...base.callbacks import QUIET, Observer
from ...base.errors import require
from ...data.cache.building import CachedDataset
from ...evaluation.table import Table
from ...interop.tries import parse_tries
from ...training.distributed.torchrun import own_share
from ...training.run import Run
from ..caching import cache_run
from ..encoders import release
from ..launching import read_run
from ..runs import check_run, train_run
from .comparing import NotingOnce
from .comparing_files import compare_trained_runs
from .planning import Choices, Note, Trial, plan_sweep
from .running import train_sweep


@dataclass
class FileTrainers:
    observer: Observer
    _cached: dict[object, CachedDataset] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._preparing = NotingOnce(self.observer)

    def prepare(self, trial: Trial) -> CachedDataset:
        run = trial.run
        check_run(run, 1, lambda message: None)
        if (key := (run.files, run.sources, run.caching, run.settings.preservation)) not in self._cached:
            self._cached[key] = cache_run(run, self._preparing)
            release()
        return self._cached[key]

    def train(self, trial: Trial, data: CachedDataset, title: str) -> Path:
        self.observer.note(title)
        return train_run(trial.run, self.observer).path


def sweep_run_file(
    path: Path | None, tries: Iterable[str], observer: Observer = QUIET, flags: Mapping[str, Any] | None = None
) -> Table:
    """Train a run file with every combination of `tries`, such as `["learning_rate=1e-4,2e-4"]`, and compare the runs.

    Finished runs are reused, and an unfinished one is resumed. `flags` override the file's keys for all runs.
    """
    require(own_share().processes == 1, "A sweep trains in one process. Start it without torchrun.")
    parsed, given = parse_tries(tries), dict(flags or {})
    for choice, *_ in parsed:
        require(choice.key not in given, f"{choice.label} is both tried and set by --{choice.key}. Keep one.")

    def read(choices: Choices, note: Note) -> Run:
        return read_run(path, given | {choice.key: choice.value for choice in choices}, note)

    sweep = plan_sweep(parsed, read, observer.note)
    return compare_trained_runs(sweep.name, sweep.stem, train_sweep(sweep, FileTrainers(observer), observer), observer)
