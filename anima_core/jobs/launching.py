"""Starts a run file's jobs in one process, or as this process's part under torchrun."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..base.callbacks import Observer
from ..base.errors import AnimaError
from ..interop.importers import other_tool
from ..interop.run_file import read_run_file
from ..interop.run_reading import run_from_document
from ..runtime.devices import pick_device
from ..training.distributed.context import DistributedContext
from ..training.distributed.torchrun import joined_processes, own_device, own_share
from ..training.run import Run
from .caching import cache_run


def read_run(path: Path | None, flags: Mapping[str, Any], note: Callable[[str], None]) -> Run:
    """Read a run from a file, from flags, or from both. The flags win."""
    if path is None:
        return run_from_document({}, Path("the command line"), note, flags=flags)
    if tool := other_tool(path):
        raise AnimaError(f"{path} is a config of {tool}. `anima import CONFIG --out run.toml` makes a run file of it.")
    return read_run_file(path, note, flags=flags)


def _read(path: Path | None, flags: Mapping[str, Any], observer: Observer) -> tuple[Run, Callable[[str], None]]:
    """Return the run on this process's device, and a `note` that prints only in the main process."""
    note = observer.note if own_share().rank == 0 else lambda message: None
    run = read_run(path, flags, note)
    return replace(run, device=own_device(run.device)), note


def cache_run_file(path: Path | None, flags: Mapping[str, Any], observer: Observer) -> str:
    """Cache this process's share of the dataset, and return the report."""
    run, note = _read(path, flags, observer)
    data = cache_run(run, observer, own_share())
    for warning in data.dataset.warnings():
        note(warning)
    return data.report()


@contextmanager
def launched(
    path: Path | None, flags: Mapping[str, Any], observer: Observer
) -> Iterator[tuple[Run, DistributedContext]]:
    """Read a run file, and join the other processes that train it."""
    run, _ = _read(path, flags, observer)
    with joined_processes(pick_device(run.device), run.patience_minutes) as distributed:
        yield run, distributed
