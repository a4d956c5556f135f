"""Reads an uploaded zip, with limits on its number of files and its unpacked size."""

from __future__ import annotations

import stat
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import IO, NamedTuple

from ...base.errors import AnimaError, amount_of, require
from ...base.messages import say
from ...base.text_file import EAST_ASIAN, detect_encoding

UNREADABLE = (zipfile.BadZipFile, zlib.error, EOFError)
_ENCRYPTED = 0x1
_UTF8_NAME = 0x800
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
"""Python inflates the others without a limit, whatever size they declare."""


class Incoming(NamedTuple):
    name: str
    """With `/` between folders. It is not to be trusted."""
    size: int
    open: Callable[[], IO[bytes]]


def _names(members: list[zipfile.ZipInfo], archive: str) -> list[str]:
    """Decode the members' names. Windows writes them in its own code page and macOS in UTF-8, both unmarked."""
    raw = {m: m.orig_filename.encode("cp437") for m in members if not m.flag_bits & _UTF8_NAME}
    listing = b"\n".join(raw.values()).replace(b"\0", b"")
    encoding = detect_encoding(
        listing, say("A file name in {archive}", archive=archive), ("cp437", "utf-8", *EAST_ASIAN)
    )
    names = (raw[m].decode(encoding, "replace") if m in raw else m.filename for m in members)
    return [name.replace("\\", "/").removeprefix("./") for name in names]


@contextmanager
def unpacked(file: Incoming, most_files: int, most_bytes: int) -> Iterator[list[Incoming]]:
    """Yield the zip's regular files. Reading one never gives more bytes than its declared size."""
    with ExitStack() as stack:
        try:
            archive = stack.enter_context(zipfile.ZipFile(stack.enter_context(file.open())))
        except (*UNREADABLE, OSError, ValueError, NotImplementedError):
            raise AnimaError(
                say("{name} is not a whole zip file. Zip the folder again, or send its files.", name=file.name)
            ) from None
        members = [m for m in archive.infolist() if not (m.is_dir() or stat.S_ISLNK(m.external_attr >> 16))]
        size = sum(member.file_size for member in members)
        require(
            len(members) <= most_files,
            say(
                "{name} holds {count} files, and the limit is {most_files}.",
                name=file.name,
                count=len(members),
                most_files=most_files,
            ),
        )
        require(
            size <= most_bytes,
            say(
                "{name} unpacks to {size}, and the limit is {most_bytes}.",
                name=file.name,
                size=amount_of(size),
                most_bytes=amount_of(most_bytes),
            ),
        )
        require(
            not any(m.flag_bits & _ENCRYPTED for m in members),
            say("{name} has a password. Zip it without one.", name=file.name),
        )
        require(
            all(member.compress_type in _METHODS for member in members),
            say("{name} is compressed in an unusual way. Zip it with Deflate, or send its files.", name=file.name),
        )
        yield [
            Incoming(name, member.file_size, partial(archive.open, member))
            for name, member in zip(_names(members, file.name), members, strict=True)
            if not name.endswith("/")
        ]
