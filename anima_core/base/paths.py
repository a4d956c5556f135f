"""Finds paths: those written on a system that ignores letter case and Unicode form, and the user's cache folder."""

from __future__ import annotations

import os
import re
import sys
import unicodedata
from contextlib import suppress
from pathlib import Path


def readable(name: Path | str) -> str:
    """Make a file name printable. Under a locale that is not UTF-8, Python gives names with escaped bytes."""
    try:
        printable = str(name).encode(errors="surrogateescape").decode(errors="replace")
    except UnicodeError:
        return str(name).encode(errors="replace").decode()
    return str(name) if printable == name else printable  # a message keeps its form


def folded(name: str) -> str:
    """Normalise a name, so that names which Windows or macOS treats as the same compare equal."""
    if name.isascii():
        return name.lower()
    return name if "\ufffd" in (text := readable(name)) else unicodedata.normalize("NFC", text).casefold()


def is_from_windows(path: Path | str) -> bool:
    """Whether the path has a drive letter, and this system is not Windows."""
    return os.name != "nt" and re.match(r"[A-Za-z]:[/\\]", str(path)) is not None


def as_on_disk(path: Path, start: Path | None = None) -> Path:
    """Correct a path's case and Unicode form, if exactly one file matches. Only parts below `start` are tried."""
    if os.path.exists(path):
        return path
    found = start or Path(path.anchor)
    for part in path.relative_to(found).parts:
        names = [part]
        if not os.path.exists(found / part):
            names = []
            with suppress(OSError):
                names = [name for name in os.listdir(found) if folded(name) == folded(part)]
        if len(names) != 1:
            return path
        found /= names[0]
    return found


def user_cache_folder() -> Path:
    """Return the folder for what belongs to no run's cache, such as compiled kernels and a checked dataset's index."""
    if chosen := os.environ.get("ANIMA_INDEX_DIR"):
        return Path(chosen)
    named = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return Path(named or os.path.expanduser("~/.cache")) / "anima"
