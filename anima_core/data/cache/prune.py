"""Deleting the cache entries that nothing needs. Only files that are named as ours are ever touched."""

from __future__ import annotations

import os
import re
import shutil
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ...base.callbacks import QUIET, Observer, stop_if_asked
from ...base.errors import amount_of, require
from ...base.files import is_abandoned
from ...base.locks import is_held
from ..sources import index
from ..sources.outputs import GIVEN_FOLDER
from .entries import KINDS, LATENTS, TEXT
from .usage import HOLDS, RECORDS, no_pruning, read_record

DAYS = 30
_KEY = "[0-9a-f]{32}"
_ABANDONED_AFTER = 3600


@dataclass(frozen=True)
class Pruned:
    entries: int
    freed: int
    left: int
    """In bytes, like `freed`."""
    dry_run: bool

    def report(self) -> str:
        deleted, stay = ("Would delete", "would stay") if self.dry_run else ("Deleted", "stay")
        return f"{deleted} {self.entries} cache entries, of {amount_of(self.freed)}. {amount_of(self.left)} {stay}."


def _named(folder: Path, pattern: str) -> Iterator[Path]:
    with suppress(OSError):
        yield from (folder / name for name in os.listdir(folder) if re.fullmatch(pattern, name))


def _older(path: Path, seconds: float) -> bool:
    with suppress(OSError):
        return not seconds or path.stat().st_mtime < time.time() - seconds
    return False


def _size(path: Path) -> int:
    with suppress(OSError):
        return sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))
    return 0


def _delete(path: Path) -> bool:
    """Try to delete a path. Windows refuses while another program has it open; the next pruning tries again."""
    try:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    except OSError:
        return False
    return True


def _needs(cache: Path, seconds: float, keep: Collection[Path]) -> tuple[set[str], list[Path]]:
    """Return the names of the entries to keep, and the bookkeeping files to delete."""
    live = list[Path]()
    expired = list[Path]()
    for lock in _named(cache / HOLDS, rf"{_KEY}\.lock"):
        if not is_held(lock):
            expired.append(lock)
    for hold in _named(cache / HOLDS, rf"{_KEY}\.json"):
        (live if is_held(hold.with_suffix(".lock")) else expired).append(hold)
    for record in _named(cache / RECORDS, rf"{_KEY}[-\w]*\.json"):
        (expired if record not in keep and _older(record, seconds) else live).append(record)
    expired += (
        file
        for file in _named(cache / index.FOLDER, rf"{_KEY}\.(json|safetensors)")
        if _older(file, max(seconds, DAYS * 86400))
    )
    for kind in (*KINDS, RECORDS, HOLDS, index.FOLDER):
        expired += filter(is_abandoned, _named(cache / kind, r"\..*"))
    return {name for file in live for name in read_record(file) or ()}, expired


def prune(
    cache: Path, days: float = DAYS, keep: Collection[Path] = (), dry_run: bool = False, observer: Observer = QUIET
) -> Pruned:
    """Delete all entries but those of the last `days` days' datasets, of running jobs, and of records in `keep`."""
    require(days >= 0, f"The number of days must be 0 or more, not {days}.")
    require(
        any((cache / kind).is_dir() for kind in (LATENTS, TEXT, index.FOLDER, GIVEN_FOLDER)),
        f"{cache} is not a cache folder: nothing has been cached there.",
    )
    count = freed = left = 0
    with no_pruning(cache, observer) as has_lock:
        require(has_lock, f"Cannot lock {cache}, so there is no telling what other runs are using.")
        needed, expired = _needs(cache, days * 86400, keep)
        entries = [path for kind in KINDS for path in _named(cache / kind, rf"{_KEY}\.safetensors")]
        for folder in _named(cache / GIVEN_FOLDER, _KEY):
            entries.append(folder)
            if not _older(folder, max(days * 86400, _ABANDONED_AFTER)):  # its graph may not have cached it yet
                needed.add(folder.name)
        for done, path in enumerate(entries, 1):
            stop_if_asked(observer)
            size = _size(path)
            if path.name not in needed and (dry_run or _delete(path)):
                count = count + 1
                freed = freed + size
            else:
                left += size
            observer.progress("Pruning", done, len(entries))
        for path in () if dry_run else expired:
            _delete(path)
    return Pruned(count, freed, left, dry_run)
