"""A dataset's edits, which can be undone and redone, also after a restart.

Each folder keeps its share of an edit in `.anima-history/<edit>-<part>.json`, with the old and new bytes of each
caption. That is written before any file changes, so an edit that was cut off can be undone too.
"""

from __future__ import annotations

import fnmatch
import json
import os
import re
import stat
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import pydantic

from ...base.callbacks import QUIET
from ...base.errors import AnimaError, require, some_of
from ...base.files import WriteError, atomic, delete, numbered, replace, write_bytes
from ...base.locks import locked
from ...base.messages import Message, say
from ..intake.names import is_subject
from ..sources.trash import ADDED, TRASH, trash_path

HISTORY = ".anima-history"
_PART = re.compile(r"(?P<edit>[0-9]+)-(?P<part>[0-9]{1,9})(?P<undone>\.undone)?\.json")
_VERSION_1_LABEL = re.compile(r"(?P<text>.+) [0-9]+ (?P<unit>caption|image)s?", re.DOTALL)


class Conflict(AnimaError):
    """Files are not as the user last saw them. Nothing has been changed."""

    def __init__(self, paths: Sequence[Path]) -> None:
        super().__init__(say("{names} changed on disk meanwhile.", names=some_of(path.name for path in paths)))
        self.paths = paths


class _Untrusted(AnimaError):
    """A history names a file that may not be changed."""


class Label(NamedTuple):
    """What an edit does. With a `unit`, the text goes on with how many of `counted` are in the folders at hand."""

    text: str
    unit: str = ""
    counted: Collection[Path] = ()


class Write(NamedTuple):
    """None stands for no file."""

    path: Path
    before: bytes | None
    after: bytes | None


class _Form(pydantic.BaseModel):
    template: str
    values: dict[str, str]


class _Part(pydantic.BaseModel):
    """Names are relative to the folder. Bytes are stored as Latin-1, which keeps every encoding as it was."""

    anima_edit: Literal[1, 2] = 2
    label: str
    form: _Form | None = None
    """The label's, to say it in another language."""
    unit: str = ""
    count: int = 0
    """This folder's share of what the label counts."""
    job: str = ""
    writes: list[tuple[str, str | None, str | None]] = []
    modes: dict[str, int] = {}
    """The permission bits of the captions that were there."""
    removed: list[str] = []
    added: list[str] = []
    """New images. They wait in the trash until the edit is done, and while it is undone."""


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
        raise AnimaError(say("Cannot read {path}: {cause}.", path=path, cause=error.strerror)) from error


def is_protected(path: Path) -> bool:
    """Whether a file is read-only, a symbolic link or a hard link. Replacing it would lose that for good."""
    if not os.path.lexists(path):
        return False
    status = path.lstat()
    return stat.S_ISLNK(status.st_mode) or status.st_nlink > 1 or not status.st_mode & stat.S_IWUSR


def _text(data: bytes | None) -> str | None:
    return None if data is None else data.decode("latin-1")


def _upgraded(part: _Part) -> _Part:
    """Version 1 ended each folder's label with the count of all folders."""
    if part.anima_edit == 1 and (match := _VERSION_1_LABEL.fullmatch(part.label)):
        images = [name for name in part.removed if is_subject(name)]
        part.label = match["text"]
        part.unit = match["unit"]
        part.count = len(part.writes) + len(images)
    return part


def _read(file: Path) -> _Part:
    try:
        return _upgraded(_Part(**json.loads(file.read_bytes())))
    except (OSError, ValueError, TypeError, RecursionError):
        raise AnimaError(f"{file} is damaged, or from a newer version. Delete it to undo earlier edits.") from None


def _label_of(parts: Collection[_Part]) -> str:
    first = next(iter(parts))
    edit = Message(first.label, first.form and first.form.model_dump())
    count = sum(part.count for part in parts)
    s = "" if count == 1 else "s"
    counted = {
        "caption": say("{edit} {count} caption{s}", edit=edit, count=count, s=s),
        "image": say("{edit} {count} image{s}", edit=edit, count=count, s=s),
        "still": say("{edit} {count} still{s}", edit=edit, count=count, s=s),
    }
    return counted.get(first.unit, edit)


def _move(source: Path, target: Path) -> None:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        replace(source, target)
    except OSError as error:
        raise WriteError(say("Cannot move {source}: {cause}.", source=source, cause=error.strerror)) from error


def _put(path: Path, data: bytes | None, expected: bytes | None, old_mode: int | None) -> None:
    """Write or delete a caption. It keeps its permissions, and one that comes back gets `old_mode`."""

    def is_expected(there: Path) -> bool:
        return there.read_bytes() == expected

    if data is None:
        delete(path, is_expected)
        require(not path.exists(), say("Cannot delete {path}. If another program has it open, close that.", path=path))
        return
    mode = old_mode if expected is None else path.stat().st_mode
    with atomic(path, overwrite=is_expected) as file:
        file.write(data)
        if mode is not None:
            with suppress(OSError):  # some file systems have no permissions
                os.chmod(file.name, mode & 0o777)


@dataclass(frozen=True)
class History:
    folders: Sequence[Path]
    permit: Callable[[Path], object] | None = None
    """Raises if a file may not be changed. Without it, no link may lead out of the folder whose history names it."""

    def require_writable(self, path: Path) -> None:
        self._check(self._folder_of(path), path)

    def _check(self, folder: Path, path: Path) -> None:
        if self.permit:
            self.permit(path)
            return
        real = Path(os.path.realpath(path if os.path.isdir(path) else path.parent))
        require(
            real.is_relative_to(os.path.realpath(folder)),
            say("{path} leads outside {folder} through a link.", path=path, folder=folder),
        )

    def _names(self, pattern: str) -> Iterator[tuple[Path, str]]:
        for folder in set(self.folders):
            with suppress(OSError):
                yield from ((folder, name) for name in fnmatch.filter(os.listdir(folder / HISTORY), pattern))

    def _next_part(self, edit: int) -> int:
        """Captioning asks at every batch, so only the names are read."""
        matches = (_PART.fullmatch(name) for _, name in self._names(f"{edit}-*"))
        return 1 + max((int(match["part"]) for match in matches if match), default=-1)

    def _stored(self, pattern: str = "*.json") -> list[_Stored]:
        """List the parts. An empty file is left from an edit that was killed before it changed anything."""
        stored = []
        for folder, name in self._names(pattern):
            file = folder / HISTORY / name
            with suppress(OSError):
                if (match := _PART.fullmatch(name)) and file.stat().st_size:
                    stored.append(_Stored(int(match["edit"]), int(match["part"]), bool(match["undone"]), folder, file))
        return sorted(stored)

    def _next(self, undo: bool) -> list[_Stored]:
        """The parts of the last edit that stands, or of the first that is undone, in the order to go through them."""
        parts = [one for one in self._stored() if one.is_undone != undo][:: -1 if undo else 1]
        return [one for one in parts if one.edit == parts[0].edit]

    def label(self, undo: bool) -> str:
        """Say what `step` would undo or redo. It is empty if there is nothing."""
        try:
            parts = [_read(one.file) for one in self._next(undo)]
        except AnimaError:
            return "a damaged edit"
        return _label_of(parts) if parts else ""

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
        require(bool(holders), say("{path} is outside the dataset's folder, so it cannot be changed here.", path=path))
        return max(holders, key=lambda folder: len(folder.parts))

    def _inside(self, root: Path, folder: Path, name: str) -> Path:
        """Join `name` to a `folder` in `root`. A history may come with a downloaded dataset, so names are checked."""
        relative = Path(name)
        parts = {part.lower() for part in relative.parts}
        if relative.anchor or "\0" in name or not parts or not parts.isdisjoint(("..", HISTORY, TRASH)):
            raise _Untrusted(f"The history in {root} names {name!r}, which is outside its images and captions.")
        try:
            self._check(root, folder / relative)
        except AnimaError as error:
            raise _Untrusted(f"The history in {root} names {name!r}, which may not be changed: {error}") from None
        return folder / relative

    def _writes(self, folder: Path, part: _Part) -> Iterator[Write]:
        for name, *texts in part.writes:
            contents = (text if text is None else text.encode("latin-1", "replace") for text in texts)
            yield Write(self._inside(folder, folder, name), *contents)

    @contextmanager
    def _locked(self, folders: Sequence[Path]) -> Iterator[None]:
        with ExitStack() as stack:
            for folder in sorted(set(folders)):
                self._check(folder, folder / HISTORY)
                lock = folder / HISTORY / ".lock"
                require(not lock.is_symlink(), say("{lock} is a link. Delete it to edit this dataset.", lock=lock))
                stack.enter_context(locked(lock, QUIET, f"editing {folder}"))
            yield

    def _shares(
        self, label: Label, writes: Sequence[Write], removed: Sequence[Path], added: Sequence[Path], job: str
    ) -> dict[Path, _Part]:
        form = label.text.form if isinstance(label.text, Message) else None
        shares: dict[Path, _Part] = defaultdict(lambda: _Part(label=label.text, form=form, unit=label.unit, job=job))

        def place_of(path: Path) -> tuple[_Part, str]:
            folder = self._folder_of(path)
            self._check(folder, path)
            return shares[folder], path.relative_to(folder).as_posix()

        for path, before, after in writes:
            part, name = place_of(path)
            part.writes.append((name, _text(before), _text(after)))
            if path.is_file():
                part.modes[name] = stat.S_IMODE(path.stat().st_mode)
        for path in removed:
            part, name = place_of(path)
            part.removed.append(name)
        for path in added:
            part, name = place_of(path)
            part.added.append(name)
        for path in label.counted:
            shares[self._folder_of(path)].count += 1
        return shares

    def _stage(self, edit: int, path: Path, data: bytes) -> None:
        folder = self._folder_of(path)
        staged = self._inside(folder, trash_path(folder, edit, ADDED), path.relative_to(folder).as_posix())
        write_bytes(staged, data, overwrite=False)

    def apply(
        self,
        label: Label,
        writes: Sequence[Write] = (),
        removed: Sequence[Path] = (),
        edit: int = 0,
        job: str = "",
        added: Mapping[Path, bytes] | None = None,
    ) -> str:
        """Write captions and masks, move files to the trash, and add images.

        Calls with the same `edit` are undone together. Returns what was done, or nothing if there was nothing to do.
        """
        added = added or {}
        if not (shares := self._shares(label, writes, removed, list(added), job)):
            return ""
        protected = [write.path.name for write in writes if is_protected(write.path)]
        require(
            not protected, say("Nothing was changed, because {names} is read-only or a link.", names=some_of(protected))
        )
        with self._locked(list(shares)):
            changed = [write.path for write in writes if content_of(write.path) != write.before]
            if changed := [*changed, *filter(os.path.lexists, added)]:
                raise Conflict(changed)
            edit = edit or self.new_edit()
            for folder, part in shares.items():
                if part.removed:
                    self._check(folder, trash_path(folder, edit, ""))
            for path, data in added.items():
                self._stage(edit, path, data)
            for one in self._stored("*.undone.json"):
                self._check(one.folder, one.file)
                delete(one.file, lambda path: True)
            number = self._next_part(edit)
            for folder, part in shares.items():
                file = folder / HISTORY / f"{edit}-{number}.json"
                write_bytes(file, json.dumps(part.model_dump()).encode(), overwrite=False)
                self._go(folder, edit, part, undo=False)
        return _label_of(shares.values())

    def _moves(self, folder: Path, edit: int, part: _Part, undo: bool) -> Iterator[tuple[Path, Path]]:
        for name, is_added in [*((name, True) for name in part.added), *((name, False) for name in part.removed)]:
            place = self._inside(folder, folder, name)
            trashed = self._inside(folder, trash_path(folder, edit, ADDED if is_added else ""), name)
            source, target = (trashed, place) if undo != is_added else (place, trashed)
            if os.path.lexists(source):
                yield source, target

    @contextmanager
    def _setting_aside(self, one: _Stored) -> Iterator[None]:
        """Take a part that is refused out of the history, so that it does not block the edits before it."""
        try:
            yield
        except _Untrusted as error:
            aside = one.file.with_suffix(".refused")
            _move(one.file, aside)
            raise AnimaError(f"{error} That edit is set aside as {aside.name}, and the others still work.") from None

    def _in_the_way(self, parts: Sequence[tuple[_Stored, _Part]], undo: bool) -> dict[Path, Path]:
        """Find the files that a step would destroy, each with its history's folder."""
        known = defaultdict[Path, set[bytes | None]](set)
        folders = dict[Path, Path]()
        in_the_way = dict[Path, Path]()
        for one, part in parts:
            with self._setting_aside(one):
                for path, before, after in self._writes(one.folder, part):
                    known[path] |= {before, after}
                    folders[path] = one.folder
                    if is_protected(path) and content_of(path) != (before if undo else after):
                        in_the_way[path] = one.folder
                moves = self._moves(one.folder, one.edit, part, undo)
                in_the_way |= {target: one.folder for _, target in moves if os.path.lexists(target)}
        return {path: folders[path] for path in known if content_of(path) not in known[path]} | in_the_way

    def _go(self, folder: Path, edit: int, part: _Part, undo: bool) -> None:
        for path, before, after in self._writes(folder, part):
            if (wanted := before if undo else after) != (now := content_of(path)):
                _put(path, wanted, now, part.modes.get(path.relative_to(folder).as_posix()))
        for source, target in self._moves(folder, edit, part, undo):
            _move(source, target)

    def step(self, undo: bool, force: bool = False) -> str:
        """Undo or redo one edit, and return its label. With `force`, files that are in the way go to the trash."""
        with self._locked([one.folder for one in self._next(undo)]):
            parts = [(one, _read(one.file)) for one in self._next(undo)]
            require(bool(parts), f"There is nothing to {'undo' if undo else 'redo'}.")
            in_the_way = self._in_the_way(parts, undo)
            if in_the_way and not force:
                raise Conflict(list(in_the_way))
            for path, folder in in_the_way.items():
                if os.path.lexists(path):
                    aside = trash_path(folder, self.new_edit(), f"replaced/{path.name}")
                    self._check(folder, aside)
                    _move(path, next(p for p in numbered(aside.parent, aside.stem, aside.suffix) if not p.exists()))
            ending = ".undone.json" if undo else ".json"
            for one, part in parts:
                with self._setting_aside(one):
                    self._go(one.folder, one.edit, part, undo)
                _move(one.file, one.file.with_name(f"{one.edit}-{one.part}{ending}"))
            wanted = (one.folder / name for one, part in parts for name in (part.removed if undo else part.added))
            lost = [path.name for path in wanted if not os.path.lexists(path)]
            require(
                not lost,
                say("{names} cannot be brought back, because the trash folder has been emptied.", names=some_of(lost)),
            )
            return _label_of([part for _, part in parts])
