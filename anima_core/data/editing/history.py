"""A dataset's edits, which can be undone and redone, also after a restart.

Each folder keeps its share of an edit in `.anima-history/<edit>-<part>.json`, with the old and new bytes of each
caption. That is written before any file changes, so an edit that was cut off can be undone too.
"""

from __future__ import annotations

import json
import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import pydantic

from ...base.callbacks import QUIET
from ...base.errors import AnimaError, require, some_of
from ...base.files import WriteError, delete, numbered, replace, write_bytes
from ...base.locks import locked
from ..sources.trash import trash_path

HISTORY = ".anima-history"
_PART = re.compile(r"(?P<edit>[0-9]{1,19})-(?P<part>[0-9]{1,9})(?P<undone>\.undone)?\.json")


class Conflict(AnimaError):
    """Files are not as the user last saw them. Nothing has been changed."""

    def __init__(self, paths: Sequence[Path]) -> None:
        super().__init__(f"{some_of(path.name for path in paths)} changed on disk meanwhile.")
        self.paths = paths


class Write(NamedTuple):
    """None stands for no file."""

    path: Path
    before: bytes | None
    after: bytes | None


class _Part(pydantic.BaseModel, frozen=True):
    """Names are relative to the folder. Bytes are stored as Latin-1, which keeps every encoding as it was."""

    anima_edit: Literal[1] = 1
    label: str
    job: str = ""
    writes: list[tuple[str, str | None, str | None]] = []
    removed: list[str] = []


class _Stored(NamedTuple):
    edit: int
    part: int
    is_undone: bool
    folder: Path
    file: Path


def content_of(path: Path) -> bytes | None:
    try:
        return path.read_bytes() if path.is_file() else None
    except OSError as error:
        raise AnimaError(f"Cannot read {path}: {error.strerror}.") from error


def _text(data: bytes | None) -> str | None:
    return None if data is None else data.decode("latin-1")


def _read(file: Path) -> _Part:
    try:
        return _Part(**json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError):
        raise AnimaError(f"{file} is damaged, or from a newer version. Delete it to undo earlier edits.") from None


def _move(source: Path, target: Path) -> None:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        replace(source, target)
    except OSError as error:
        raise WriteError(f"Cannot move {source}: {error.strerror}.") from error


def _put(path: Path, data: bytes | None, expected: bytes | None) -> None:
    def is_expected(there: Path) -> bool:
        return there.read_bytes() == expected

    if data is not None:
        return write_bytes(path, data, overwrite=is_expected)
    delete(path, is_expected)
    require(not path.exists(), f"Cannot delete {path}. If another program has it open, close that.")


@dataclass(frozen=True)
class History:
    folders: Sequence[Path]
    permit: Callable[[Path], object] = lambda path: None
    """Raises if a file may not be changed."""

    def _stored(self) -> list[_Stored]:
        files = ((folder, file) for folder in set(self.folders) for file in (folder / HISTORY).glob("*.json"))
        named = ((_PART.fullmatch(file.name), folder, file) for folder, file in files)
        return sorted(_Stored(int(m["edit"]), int(m["part"]), bool(m["undone"]), *place) for m, *place in named if m)

    def _next(self, undo: bool) -> list[_Stored]:
        """The parts of the last edit that stands, or of the first that is undone, in the order to go through them."""
        parts = [one for one in self._stored() if one.is_undone != undo][:: -1 if undo else 1]
        return [one for one in parts if one.edit == parts[0].edit]

    def label(self, undo: bool) -> str:
        """Say what `step` would undo or redo. It is empty if there is nothing."""
        try:
            return next((_read(one.file).label for one in self._next(undo)), "")
        except AnimaError:
            return "a damaged edit"

    @property
    def last_edit(self) -> int:
        """The number of the last edit that stands, or 0."""
        return next((one.edit for one in self._next(undo=True)), 0)

    def new_edit(self) -> int:
        return max([time.time_ns() // 10**6, *(one.edit + 1 for one in self._stored()[-1:])])

    def written_by(self, job: str) -> dict[Path, bytes | None]:
        """What the standing edits of a job have put into each file."""
        written: dict[Path, bytes | None] = {}
        for one in (one for one in self._stored() if not one.is_undone):
            with suppress(AnimaError):
                if (part := _read(one.file)).job == job:
                    written |= {write.path: write.after for write in self._writes(one.folder, part)}
        return written

    def _folder_of(self, path: Path) -> Path:
        holders = [folder for folder in self.folders if path.is_relative_to(folder)]
        require(bool(holders), f"{path} is outside the dataset's folder, so it cannot be changed here.")
        self.permit(path)
        return max(holders, key=lambda folder: len(folder.parts))

    def _inside(self, folder: Path, name: str) -> Path:
        """A history may have come with a downloaded dataset, so its names are checked."""
        path = Path(os.path.normpath(folder / name))
        require(path.is_relative_to(os.path.normpath(folder)), f"The history in {folder} names {name}, outside it.")
        self.permit(folder / name)
        return folder / name

    def _writes(self, folder: Path, part: _Part) -> Iterator[Write]:
        for name, *texts in part.writes:
            yield Write(
                self._inside(folder, name), *(t if t is None else t.encode("latin-1", "replace") for t in texts)
            )

    @contextmanager
    def _locked(self, folders: Sequence[Path]) -> Iterator[None]:
        with ExitStack() as stack:
            for folder in sorted(set(folders)):
                self.permit(folder / HISTORY)
                stack.enter_context(locked(folder / HISTORY / ".lock", QUIET, f"editing {folder}"))
            yield

    def apply(
        self, label: str, writes: Sequence[Write] = (), removed: Sequence[Path] = (), edit: int = 0, job: str = ""
    ) -> None:
        """Write captions, and move files to the trash. Calls with the same `edit` are undone together."""
        shares: dict[Path, _Part] = defaultdict(lambda: _Part(label=label, job=job))
        for path, before, after in writes:
            folder = self._folder_of(path)
            shares[folder].writes.append((path.relative_to(folder).as_posix(), _text(before), _text(after)))
        for path in removed:
            shares[folder := self._folder_of(path)].removed.append(path.relative_to(folder).as_posix())
        if not shares:
            return
        with self._locked(list(shares)):
            if changed := [write.path for write in writes if content_of(write.path) != write.before]:
                raise Conflict(changed)
            edit, stored = edit or self.new_edit(), self._stored()
            for one in (one for one in stored if one.is_undone):
                self.permit(one.file)
                delete(one.file, lambda path: True)
            for folder, part in shares.items():
                file = folder / HISTORY / f"{edit}-{sum(one.edit == edit for one in stored)}.json"
                write_bytes(file, json.dumps(part.model_dump()).encode(), overwrite=False)
                self._go(folder, edit, part, undo=False)

    def _moves(self, folder: Path, edit: int, part: _Part, undo: bool) -> Iterator[tuple[Path, Path]]:
        for name in part.removed:
            place, trashed = self._inside(folder, name), trash_path(folder, edit, name)
            self.permit(trashed)
            source, target = (trashed, place) if undo else (place, trashed)
            if os.path.lexists(source):
                yield source, target

    def _in_the_way(self, one: _Stored, part: _Part, undo: bool) -> list[Path]:
        changed = [w.path for w in self._writes(one.folder, part) if content_of(w.path) not in (w.before, w.after)]
        return changed + [to for _, to in self._moves(one.folder, one.edit, part, undo) if os.path.lexists(to)]

    def _go(self, folder: Path, edit: int, part: _Part, undo: bool) -> None:
        for path, before, after in self._writes(folder, part):
            if (wanted := before if undo else after) != (now := content_of(path)):
                _put(path, wanted, now)
        for source, target in self._moves(folder, edit, part, undo):
            _move(source, target)

    def step(self, undo: bool, force: bool = False) -> str:
        """Undo or redo one edit, and return its label. With `force`, files that are in the way go to the trash."""
        with self._locked([one.folder for one in self._next(undo)]):
            parts = [(one, _read(one.file)) for one in self._next(undo)]
            require(bool(parts), f"There is nothing to {'undo' if undo else 'redo'}.")
            in_the_way = [(one, path) for one, part in parts for path in self._in_the_way(one, part, undo)]
            if in_the_way and not force:
                raise Conflict([path for _, path in in_the_way])
            for one, path in (pair for pair in in_the_way if os.path.lexists(pair[1])):
                aside = trash_path(one.folder, self.new_edit(), f"replaced/{path.name}")
                self.permit(aside)
                _move(path, next(p for p in numbered(aside.parent, aside.stem, aside.suffix) if not p.exists()))
            for one, part in parts:
                self._go(one.folder, one.edit, part, undo)
                _move(one.file, one.file.with_name(f"{one.edit}-{one.part}{'.undone' * undo}.json"))
            removed = (one.folder / name for one, part in parts for name in part.removed if undo)
            lost = [path.name for path in removed if not os.path.lexists(path)]
            require(not lost, f"{some_of(lost)} cannot be brought back, because the trash folder has been emptied.")
            return parts[0][1].label
