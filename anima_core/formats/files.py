"""Writes that leave either the whole new file or whatever was there before."""

from __future__ import annotations

import os
import platform
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ..errors import AnimaError, require

TEMPORARY_SUFFIX = ".tmp"
_ABANDONED_SECONDS = 3600
_RETRY_PAUSES = (0.05, 0.2, 0.5, 1.0, 2.0)
_SHARING_VIOLATION, _SCANNER_PAUSES = 32, (5.0,) * 12
"""Windows' error for a new file that a virus scanner is still reading. For a large one that takes a while."""
_MAX_PATH = 260
_WINDOWS_PORTS = {f"{port}{number}" for port in ("com", "lpt") for number in "123456789¹²³"}
_WINDOWS_DEVICES = {"con", "conin$", "conout$", "prn", "aux", "nul", *_WINDOWS_PORTS}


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


def _cannot_write(path: Path, error: OSError) -> AnimaError:
    """Windows says only "not found" of a path that is too long, and "denied" of a file that is open."""
    hint, is_windows = "", platform.system() == "Windows"
    length = len(os.path.abspath(error.filename2 or error.filename or path))
    if is_windows and isinstance(error, PermissionError):
        hint = " If another program has it open, close that."
    elif is_windows and length >= _MAX_PATH:
        hint = (
            f" The path has {length} characters, and Windows allows {_MAX_PATH - 1} unless long paths are enabled. "
            "Use a shorter name or folder."
        )
    return AnimaError(f"Cannot write {path}: {error.strerror or error}.{hint}")


def _temporary_beside(path: Path) -> Path:
    return path.with_name(f".{uuid.uuid4().hex[:12]}{TEMPORARY_SUFFIX}")


@contextmanager
def atomic(path: Path, overwrite: bool = True) -> Iterator[BinaryIO]:
    unfinished = [temporary := _temporary_beside(path)]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if not overwrite:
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
    """Refuse now a path that would be too long for Windows hours later. Only a try tells if long paths are enabled."""
    if platform.system() != "Windows" or len(os.path.abspath(path)) < _MAX_PATH:
        return
    trial = path.with_name(_temporary_beside(path).name.ljust(len(path.name), "_"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        trial.open("wb").close()
        trial.unlink()
    except OSError as error:
        raise _cannot_write(path, error) from error


def sweep(folder: Path) -> None:
    """Delete the temporary files of writes that were killed. One that is still being written is never this old."""
    for path in folder.glob(f".{'[0-9a-f]' * 12}{TEMPORARY_SUFFIX}"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()


def write_bytes(path: Path, data: bytes) -> None:
    with atomic(path) as file:
        file.write(data)


def numbered(folder: Path, name: str, suffix: str) -> Iterator[Path]:
    """`name`, `name_2`, `name_3` and so on."""
    number = 1
    while True:
        yield folder / f"{name}{f'_{number}' if number > 1 else ''}{suffix}"
        number += 1


def unused(folder: Path, name: str, suffix: str) -> Path:
    return next(path for path in numbered(folder, name, suffix) if not path.exists())


def require_file_name(what: str, name: str) -> None:
    """Refuse a name that would leave its folder, or that Windows cannot store."""
    is_device = name.split(".")[0].rstrip(" ").lower() in _WINDOWS_DEVICES
    require(not is_device, f"{what} {name!r} cannot be a file name: Windows reserves it for a device.")
    plain = not any(c in '<>:"/\\|?*' or c < " " for c in name)
    require(
        plain and name.strip(" .") == name and 0 < len(name.encode(errors="replace")) <= 180,
        f"{what} {name!r} cannot be a file name. Use a short one without folders, "
        'any of < > : " | ? *, or a dot or space at either end.',
    )
