"""Starts a run file's jobs in one process, or as this process's part under torchrun."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ..base.callbacks import Observer
from ..interop.run_file import read_run_file
from ..runtime.devices import pick_device
from ..training.distributed.context import DistributedContext
from ..training.distributed.torchrun import joined_processes, own_device, own_share
from ..training.run import Run
from .caching import cache_run


def _read(path: Path, observer: Observer) -> tuple[Run, Callable[[str], None]]:
    """Return the run on this process's device, and a `note` that prints only in the main process."""
    note = observer.note if own_share().rank == 0 else lambda message: None
    run = read_run_file(path, note)
    return replace(run, device=own_device(run.device)), note


def cache_run_file(path: Path, sd_scripts: str | None, observer: Observer) -> str:
    """Cache this process's share of the dataset, and return the report."""
    run, note = _read(path, observer)
    caching = replace(run.caching, sd_scripts=sd_scripts or run.caching.sd_scripts)
    data = cache_run(replace(run, caching=caching), observer, own_share())
    for warning in data.dataset.warnings():
        note(warning)
    return data.report()


@contextmanager
def launched(path: Path, observer: Observer) -> Iterator[tuple[Run, DistributedContext]]:
    """Read a run file, and join the other processes that train it."""
    run, _ = _read(path, observer)
    with joined_processes(pick_device(run.device), run.patience_minutes) as distributed:
        yield run, distributed
