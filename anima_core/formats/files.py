"""Writes that leave either the whole new file or whatever was there before."""

from __future__ import annotations

import os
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
_WINDOWS_DEVICES = {"con", "prn", "aux", "nul", *(f"{port}{n}" for port in ("com", "lpt") for n in range(1, 10))}


def replace(source: Path, target: Path) -> None:
    """Rename over `target`. Windows refuses while a virus scanner or a viewer holds the file, so keep trying."""
    for pause in _RETRY_PAUSES:
        try:
            return os.replace(source, target)
        except PermissionError:
            time.sleep(pause)
    os.replace(source, target)


@contextmanager
def atomic(path: Path, overwrite: bool = True) -> Iterator[BinaryIO]:
    temporary = path.with_name(f".{uuid.uuid4().hex[:12]}{TEMPORARY_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if not overwrite:
            path.open("xb").close()
        replace(temporary, path)
    except OSError as error:
        raise AnimaError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        with suppress(OSError):
            temporary.unlink()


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
    plain = not any(c in '<>:"/\\|?*' or c < " " for c in name) and name.split(".")[0].lower() not in _WINDOWS_DEVICES
    require(
        plain and name.strip(" .") == name and 0 < len(name.encode(errors="replace")) <= 180,
        f"{what} {name!r} cannot be a file name. Use a short one without folders, "
        'any of < > : " | ? *, or a dot or space at either end.',
    )
