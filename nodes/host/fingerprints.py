"""Tells the host when a node must run again although its inputs are the same."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

from ...anima_core.base.hashing import key_of


def of_files(paths: Iterable[Path | str]) -> str:
    def stamp(path: Path | str) -> object:
        try:
            stat = os.stat(path)
        except OSError:
            return None
        return str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns

    return key_of([stamp(path) for path in paths])


def _size(path: Path) -> int:
    try:
        return os.stat(path).st_size
    except OSError:
        return -1


class Ledger:
    """The files that a node class has made. The host would go on handing out its result after they are deleted."""

    def __init__(self) -> None:
        self._sizes: dict[object, dict[Path, int]] = defaultdict(dict)
        self._losses: Counter[object] = Counter()

    def record(self, paths: Iterable[Path], name: str | None = None) -> None:
        sizes = {path: _size(path) for path in paths}
        for key in {name, None}:  # a name that comes over a link reaches `fingerprint` as None
            self._sizes[key] |= sizes

    def expire(self, name: str) -> None:
        """Make the node run again, as after Pause, where the host has cached an empty result."""
        self._losses.update([name, None])

    def fingerprint(self, name: str | None = None) -> int:
        """Changes once each time that files have gone, or have been cut off."""
        whole = {path: size for path, size in self._sizes[name].items() if _size(path) == size}
        self._losses[name] += len(whole) < len(self._sizes[name])
        self._sizes[name] = whole
        return self._losses[name]
