"""The digest of an image or video, which names its cache entries and seeds its crops and its validation split.

It is the file's SHA-256. A copy without metadata must train exactly as its original does, so it ends in a trailer with
the original's digest. The trailer has a checksum of the whole copy, and no longer counts once that is changed.
"""

from __future__ import annotations

import hashlib
import io
import re
from pathlib import Path
from typing import BinaryIO

from ...base.callbacks import QUIET, Observer, stop_if_asked
from ...base.checksums import sha256_of
from ...base.errors import AnimaError

_TRAILER_BYTES = 160
_CHECKSUM_BYTES = 64
_CHUNK_BYTES = 1 << 24
_START = _TRAILER_BYTES.to_bytes(4, "big") + b"freeAnima Nodes: original 1 "
"""Decoders ignore what follows an image. To an MP4 reader, this starts a box to skip."""
_TRAILER = re.compile(re.escape(_START) + rb"(?P<original>[0-9a-f]{64})(?P<checksum>[0-9a-f]{64})")


def _digest(file: BinaryIO, observer: Observer) -> str:
    size = file.seek(0, io.SEEK_END)
    file.seek(max(size - _TRAILER_BYTES, 0))
    trailer = _TRAILER.fullmatch(file.read())
    file.seek(0)
    digest = hashlib.sha256()
    while chunk := file.read(min(_CHUNK_BYTES, max(size - _CHECKSUM_BYTES - file.tell(), 0))):
        stop_if_asked(observer)
        digest.update(chunk)
    if trailer and trailer["checksum"].decode() == digest.hexdigest():
        return trailer["original"].decode()
    digest.update(file.read())
    return digest.hexdigest()


def digest_of_bytes(data: bytes) -> str:
    return _digest(io.BytesIO(data), QUIET)


def digest_of(path: Path, observer: Observer) -> str:
    try:
        with open(path, "rb") as file:
            return _digest(file, observer)
    except OSError as error:
        raise AnimaError(f"Cannot read {path}: {error.strerror}.") from error


def append_digest(copy: Path, original: str) -> None:
    """Give a new copy its original's digest."""
    with copy.open("ab", buffering=0) as file:
        file.write(_START + original.encode())
        file.write(sha256_of(copy, QUIET).encode())
