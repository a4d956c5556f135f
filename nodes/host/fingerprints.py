"""Tells the host when a node must run again although its inputs are the same."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

from ...anima_core.hashing import key_of


def of_files(paths: Iterable[Path | str]) -> str:
    def stamp(path: Path | str) -> object:
        try:
            stat = os.stat(path)
        except OSError:
            return None
        return str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns

    return key_of([stamp(path) for path in paths])


class Ledger:
    """The files that a node class has made. The host would go on handing out its result after they are deleted."""

    def __init__(self) -> None:
        self._files: dict[object, set[Path]] = defaultdict(set)
        self._losses: Counter[object] = Counter()

    def record(self, paths: Iterable[Path], name: str | None = None) -> None:
        paths = set(paths)
        for key in {name, None}:  # a name that comes over a link reaches `fingerprint` as None
            self._files[key] |= paths

    def fingerprint(self, name: str | None = None) -> int:
        """Changes once each time that files have gone."""
        if gone := {path for path in self._files[name] if not path.exists()}:
            self._files[name] -= gone
            self._losses[name] += 1
        return self._losses[name]
