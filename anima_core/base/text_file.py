"""Reads text files as people save them: in UTF-8, UTF-16 or a Windows code page."""

from __future__ import annotations

import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .errors import AnimaError, MissingPackage, amount_of
from .messages import say

MAX_BYTES = 10_000_000
CHARDET = "chardet>=7.4.3"
EAST_ASIAN = ("cp932", "gb18030", "cp949", "big5")
_ASCII = bytes(range(1, 128))
_WIDE = ("utf-16", "utf-16-le", "utf-16-be", "utf-32")
_ENCODINGS = ("cp1252", "utf-8", *_WIDE, *EAST_ASIAN)
"""Each further candidate makes the guess for a short caption worse: with cp1251, "déjà vu" is read as Russian."""


class Text(NamedTuple):
    text: str
    guess: str | None
    """The encoding, if it had to be guessed."""


def detect_encoding(data: bytes, name: object, candidates: tuple[str, ...] = _ENCODINGS) -> str:
    """Return the likeliest candidate, or the first if none fits. Plain UTF-8 needs no chardet, which ComfyUI lacks."""
    with suppress(UnicodeError):
        if "\0" not in data.decode().rstrip("\0"):
            return "utf-8"
    try:
        import chardet

        sample = data[max(len(data) - len(data.lstrip(_ASCII)) - 1000, 0) :]  # chardet judges by the start alone
        found = chardet.detect(
            sample, include_encodings=candidates, no_match_encoding=candidates[0], compat_names=False
        )["encoding"]
    except (ImportError, TypeError):  # TypeError is from an older chardet
        raise MissingPackage(
            say(
                "{name} is not UTF-8, and reading other encodings needs the package chardet. Install it with "
                '`"{executable}" -m pip install "{chardet}"`, and restart.',
                name=name,
                executable=sys.executable,
                chardet=CHARDET,
            )
        ) from None
    return "gbk" if found == "gb18030" else found or candidates[0]


def encoding_of(data: bytes, fallback: str | None = None, name: object = "The text") -> tuple[str, bool]:
    """Return the encoding, and whether it is a guess. `fallback` is used for all that is not valid Unicode."""
    encoding = detect_encoding(data, name)
    if encoding in _WIDE or (encoding == "utf-8" and data.decode(errors="ignore").encode() == data):
        return encoding, False
    return fallback or encoding, not fallback


def require_encoding(name: str) -> None:
    try:
        b"a".decode(name, "ignore")
    except (LookupError, ValueError):
        raise AnimaError(
            say("{name!r} is not a text encoding. Common ones are cp1252, cp932, gbk and cp949.", name=name)
        ) from None


def read_text(path: Path, fallback: str | None = None, limit: int = MAX_BYTES) -> Text:
    """Read a file with `\\n` line ends. `fallback` replaces the guess for files that are not Unicode."""
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            data = b"" if size > limit else file.read(size or limit + 1)  # a pipe has no size
    except OSError as error:
        raise AnimaError(say("Cannot read {path}: {cause}.", path=path, cause=error.strerror)) from error
    if max(size, len(data)) > limit:
        raise AnimaError(
            say("{path} is too large: the limit for such a file is {size}.", path=path, size=amount_of(limit))
        )
    encoding, guessed = encoding_of(data, fallback, path)
    try:
        text = data.decode(encoding).rstrip("\0\x1a").replace("\ufeff", "")
    except UnicodeError as error:
        raise AnimaError(
            say("{path} is not readable text (tried {encoding}). Save it as UTF-8.", path=path, encoding=encoding)
        ) from error
    if control := re.search(r"[\0-\x08\x0e-\x1f]", text):
        line = text.count("\n", 0, control.start()) + 1
        raise AnimaError(
            say(
                "{path} holds binary data: line {line} has the control character {control!r}.",
                path=path,
                line=line,
                control=control[0],
            )
        )
    return Text(re.sub(r"\r+\n|\r", "\n", text), encoding if guessed else None)
