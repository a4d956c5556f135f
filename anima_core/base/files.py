"""Atomic writes: they leave either the whole new file or folder, or the old one.

A job replaces or deletes only files that it wrote itself. Each write and each `delete` takes a check for that.
"""

from __future__ import annotations

import os
import platform
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import psutil

from .errors import AnimaError, require
from .hashing import key_of
from .messages import say

Proof = Callable[[Path], bool]
"""Checks that an existing file was written by this job."""
Overwrite = Proof | bool
"""Pass True only where the name alone shows that the file is ours, such as a cache entry's hash."""

TEMPORARY_SUFFIX = ".tmp"
_TEMPORARY = re.compile(r"\.[0-9a-f]{12}(?:-(?P<machine>[0-9a-f]{6})-(?P<pid>[0-9]{1,9}))?\.tmp")
_ABANDONED_SECONDS = 3600
_STAGED, _COMMITTED = "staged", "committed"
"""The subfolder of a work folder while it is being filled, and once it is complete."""
_RETRY_PAUSES = (0.05, 0.2, 0.5, 1.0, 2.0)
_SHARING_VIOLATION, _SCANNER_PAUSES = 32, (5.0,) * 12
"""Windows' error for a new file that a virus scanner is still reading. For a large one that takes a while."""
_MAX_PATH = 260
_WINDOWS_PORTS = {f"{port}{number}" for port in ("com", "lpt") for number in "123456789¹²³"}
_WINDOWS_DEVICES = {"con", "conin$", "conout$", "prn", "aux", "nul", *_WINDOWS_PORTS}


class WriteError(AnimaError):
    """The operating system refused a write, as when the disk is full."""


def replace(source: Path, target: Path) -> None:
    """Rename over `target`. Windows refuses while a virus scanner or a viewer holds either file, so keep trying."""
    for attempt, pause in enumerate((*_RETRY_PAUSES, *_SCANNER_PAUSES)):
        try:
            return os.replace(source, target)
        except PermissionError as error:
            if attempt >= len(_RETRY_PAUSES) and getattr(error, "winerror", None) != _SHARING_VIOLATION:
                raise
            time.sleep(pause)
    os.replace(source, target)


def _cannot_write(path: Path, error: OSError) -> WriteError:
    """Explain a failed write. Windows reports a too long path as "not found", and an open file as "denied"."""
    hint = ""
    is_windows = platform.system() == "Windows"
    length = len(os.path.abspath(error.filename2 or error.filename or path))
    if is_windows and isinstance(error, PermissionError):
        hint = say(" If another program has it open, close that.")
    elif is_windows and length >= _MAX_PATH:
        hint = say(
            " The path has {length} characters, and Windows allows {max_path} unless long paths are "
            "enabled. Use a shorter name or folder.",
            length=length,
            max_path=_MAX_PATH - 1,
        )
    return WriteError(say("Cannot write {path}: {cause}.{hint}", path=path, cause=error.strerror or error, hint=hint))


def _machine() -> str:
    return key_of(platform.node())[:6]


def _temporary_beside(path: Path) -> Path:
    return path.with_name(f".{uuid.uuid4().hex[:12]}-{_machine()}-{os.getpid()}{TEMPORARY_SUFFIX}")


def may_write(path: Path, overwrite: Overwrite) -> bool:
    """Whether `path` is free or ours. An empty file counts as free, since programs reserve temporary names so."""
    if overwrite is True or not os.path.lexists(path):
        return True
    with suppress(OSError):
        return overwrite is not False and path.is_file() and (not path.stat().st_size or overwrite(path))
    return False


def require_replaceable(path: Path, overwrite: Overwrite) -> None:
    require(
        may_write(path, overwrite),
        say("{path} exists already, and this job did not write it. Choose another name, or delete it.", path=path),
    )


def delete(path: Path, is_own: Proof) -> None:
    """Delete a file if it is ours. If that fails, as on Windows while it is open, it is left for next time."""
    with suppress(OSError):
        if is_own(path):
            path.unlink()


@contextmanager
def atomic(path: Path, overwrite: Overwrite = True) -> Iterator[BinaryIO]:
    unfinished = [temporary := _temporary_beside(path)]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        require_replaceable(path, overwrite)
        if overwrite is False:
            path.open("xb").close()
            unfinished.append(path)
        replace(temporary, path)
        unfinished.clear()
    except OSError as error:
        raise _cannot_write(path, error) from error
    finally:
        for leftover in unfinished:
            with suppress(OSError):
                leftover.unlink()


def require_path_fits(path: Path) -> None:
    """Fail early on a path that is too long for Windows. Only a test write shows if long paths are enabled."""
    if platform.system() != "Windows" or len(os.path.abspath(path)) < _MAX_PATH:
        return
    trial = path.with_name(_temporary_beside(path).name.ljust(len(path.name), "_"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        trial.open("wb").close()
        trial.unlink()
    except OSError as error:
        raise _cannot_write(path, error) from error


def is_abandoned(path: Path) -> bool:
    """Whether this is a killed job's temporary file or work folder: its process is gone, or it was idle for an hour."""
    if not (match := _TEMPORARY.fullmatch(path.name)):
        return False
    if match["machine"] == _machine() and not psutil.pid_exists(int(match["pid"])):
        return True
    with suppress(OSError):
        changed = max(one.lstat().st_mtime for one in (path, *path.rglob("*")))
        return time.time() - changed > _ABANDONED_SECONDS
    return False


def _is_plain_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _moves(source: Path, target: Path) -> Iterator[tuple[Path, Path]]:
    """List the renames that merge one folder into another."""
    for path in sorted(source.iterdir()):
        place = target / path.name
        if _is_plain_folder(path) and place.is_dir():
            yield from _moves(path, place)
        else:
            yield path, place


def _merge(source: Path, target: Path, last: str = "") -> None:
    """Move all of a folder's contents into another, or none. No file is replaced."""
    moves = sorted(_moves(source, target), key=lambda move: move[0].name == last)
    for _, place in moves:
        require_replaceable(place, overwrite=False)
    with ExitStack() as undo:
        for path, place in moves:
            replace(path, place)
            undo.callback(replace, place, path)
        undo.pop_all()


def _stays_inside(source: Path, target: Path) -> bool:
    """A downloaded folder may bring a made-up work folder, and links that lead elsewhere."""
    return all(place.parent.resolve().is_relative_to(target.resolve()) for _, place in _moves(source, target))


def sweep(folder: Path) -> None:
    """Delete what killed jobs have left in a folder. One that was killed while it moved its files in is completed."""
    for path in list(folder.glob(f".*{TEMPORARY_SUFFIX}")):
        if not _is_plain_folder(path):
            delete(path, is_abandoned)
        elif is_abandoned(path):
            with suppress(OSError, AnimaError):
                if _is_plain_folder(path / _COMMITTED) and _stays_inside(path / _COMMITTED, folder):
                    _merge(path / _COMMITTED, folder)
            shutil.rmtree(path, ignore_errors=True)


def new_work_folder(parent: Path) -> Path:
    """Sweep `parent`, and make a hidden folder in it that a later sweep deletes once this process is gone."""
    sweep(parent)
    folder = _temporary_beside(parent / _STAGED)
    try:
        folder.mkdir(parents=True)
    except OSError as error:
        raise _cannot_write(parent, error) from error
    return folder


@contextmanager
def work_folder(parent: Path) -> Iterator[Path]:
    """A `new_work_folder` that is deleted after the block."""
    folder = new_work_folder(parent)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def atomic_files(folder: Path, last: str = "") -> Iterator[Path]:
    """Yield an empty folder, whose contents are added to `folder` after the block. No file is replaced.

    After a kill, the next `sweep` leaves all of them or none. The file named `last` appears only after the others.
    """
    with work_folder(folder) as work:
        try:
            (work / _STAGED).mkdir()
            yield work / _STAGED
            replace(work / _STAGED, work / _COMMITTED)
            _merge(work / _COMMITTED, folder, last)
        except OSError as error:
            raise _cannot_write(folder, error) from error


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder, which becomes `path` in one rename after the block. `path` must be missing or empty.

    The working directory and a mount point cannot be replaced, so they are filled as by `atomic_files`.
    """
    path = path.resolve()
    if path == Path.cwd() or os.path.ismount(path):
        with atomic_files(path) as staged:
            yield staged
        return
    with work_folder(path.parent) as work:
        try:
            yield work
            with suppress(FileNotFoundError):
                path.rmdir()
            replace(work, path)
        except OSError as error:
            raise _cannot_write(path, error) from error


def write_bytes(path: Path, data: bytes, overwrite: Overwrite = True) -> None:
    with atomic(path, overwrite=overwrite) as file:
        file.write(data)


def link_or_copy(source: Path, target: Path) -> None:
    """Give a file a second name, or copy it where the disk cannot do that."""
    with suppress(OSError):
        target.parent.mkdir(parents=True, exist_ok=True)
        return os.link(source, target)
    with atomic(target, overwrite=False) as copy, source.open("rb") as file:
        shutil.copyfileobj(file, copy)


def write_if_missing(path: Path, data: bytes) -> None:
    if not path.exists():
        write_bytes(path, data, overwrite=lambda there: there.read_bytes() == data)  # another process may be first


def numbered(folder: Path, name: str, suffix: str) -> Iterator[Path]:
    """`name`, `name_2`, `name_3` and so on."""
    number = 1
    while True:
        yield folder / f"{name}{f'_{number}' if number > 1 else ''}{suffix}"
        number += 1


def unused(folder: Path, name: str, suffix: str, overwrite: Overwrite = False) -> Path:
    return next(path for path in numbered(folder, name, suffix) if may_write(path, overwrite))


def require_file_name(what: str, name: str) -> None:
    """Refuse a name that would leave its folder, or that Windows cannot store."""
    is_device = name.split(".")[0].rstrip(" ").lower() in _WINDOWS_DEVICES
    require(
        not is_device,
        say("{what} {name!r} cannot be a file name: Windows reserves it for a device.", what=what, name=name),
    )
    plain = not any(c in '<>:"/\\|?*' or c < " " for c in name)
    require(
        plain and name.strip(" .") == name and 0 < len(name.encode(errors="replace")) <= 180,
        say(
            '{what} {name!r} cannot be a file name. Use a short one without folders, any of < > : " | ? '
            "*, or a dot or space at either end.",
            what=what,
            name=name,
        ),
    )
