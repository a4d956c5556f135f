"""Finding a path that was written on another system, where letter case and Unicode form did not matter."""

from __future__ import annotations

import os
import re
import unicodedata
from contextlib import suppress
from pathlib import Path


def readable(name: Path | str) -> str:
    """Under a locale that is not UTF-8, the system's names arrive with their bytes escaped."""
    try:
        return str(name).encode(errors="surrogateescape").decode(errors="replace")
    except UnicodeError:
        return str(name).encode(errors="replace").decode()


def folded(name: str) -> str:
    """Equal for names that Windows or macOS would take for the same."""
    if name.isascii():
        return name.lower()
    return name if "\ufffd" in (text := readable(name)) else unicodedata.normalize("NFC", text).casefold()


def is_from_windows(path: Path | str) -> bool:
    """Whether it has a drive letter, on a system that has none."""
    return os.name != "nt" and re.match(r"[A-Za-z]:[/\\]", str(path)) is not None


def as_on_disk(path: Path, start: Path | None = None) -> Path:
    """`path` as the disk spells it, if just one spelling is there. Nothing above `start` is looked at."""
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
