"""Records of which cache entries are in use. Pruning keeps those of running jobs and of recent datasets.

A dataset's record also has each entry's size and time, so that an untouched entry need not be opened to be trusted.
"""

from __future__ import annotations

import json
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from ...base.callbacks import Observer
from ...base.errors import AnimaError
from ...base.files import write_bytes
from ...base.hashing import key_of
from ...base.locks import locked
from ..sources.dataset import Source
from ..sources.dataset_toml import dataset_file_text

RECORDS = "used"
HOLDS = "held"
VERSION = 1

Stamps = dict[str, list[int]]
"""Maps an entry's name to its size and mtime, or to an empty list if it is not known to be complete."""


def stamp_of(path: Path) -> list[int]:
    try:
        status = os.stat(path)
    except OSError:
        return []
    return [status.st_size, status.st_mtime_ns]


def record_file(cache: Path, sources: Iterable[Source], purpose: str = "") -> Path:
    return cache / RECORDS / f"{key_of(dataset_file_text(sources))}{purpose and '-'}{purpose}.json"


def records_of(cache: Path, sources: Iterable[Source]) -> list[Path]:
    return list((cache / RECORDS).glob(f"{record_file(cache, sources).stem}*.json"))


def read_record(file: Path) -> Stamps | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(file.read_bytes())
        if stored["version"] == VERSION:
            return dict(stored["entries"])
    return None


def write_record(file: Path, stamps: Mapping[str, list[int]]) -> None:
    """Write a record, ignoring errors so that a read-only cache still works."""
    with suppress(AnimaError):
        write_bytes(file, json.dumps({"version": VERSION, "entries": stamps}).encode(), overwrite=True)


def no_pruning(cache: Path, observer: Observer) -> AbstractContextManager[bool]:
    return locked(cache / HOLDS / "prune.lock", observer, "pruning the cache")


@contextmanager
def holding(cache: Path, entries: Iterable[Path], observer: Observer) -> Iterator[None]:
    """Keep these entries from being pruned, by this process or another."""
    file = cache / HOLDS / f"{uuid.uuid4().hex}.json"
    try:
        with ExitStack() as stack:
            with no_pruning(cache, observer):  # where no lock can be had, pruning refuses to run
                stack.enter_context(locked(file.with_suffix(".lock"), observer, "using the cache"))
                write_record(file, {path.name: [] for path in entries})
            yield
    finally:
        for path in (file, file.with_suffix(".lock")):
            with suppress(OSError):
                path.unlink()
