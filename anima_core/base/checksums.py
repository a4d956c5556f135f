"""Hashing large files, with progress and a chance to stop."""

from __future__ import annotations

import hashlib
from pathlib import Path

from .callbacks import Observer, stop_if_asked
from .messages import say

_CHUNK_BYTES = 32 << 20


def sha256_of(path: Path, observer: Observer) -> str:
    digest = hashlib.sha256()
    size = path.stat().st_size
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            stop_if_asked(observer)
            digest.update(chunk)
            observer.progress(say("Checking"), file.tell(), size, path.name)
    return digest.hexdigest()
