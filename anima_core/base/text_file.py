"""Text files as people save them: with or without a byte-order mark, in UTF-16, or in a Windows code page."""

from __future__ import annotations

import codecs
import os
import re
from pathlib import Path
from typing import NamedTuple

from .errors import AnimaError, amount_of, require

MAX_BYTES = 10_000_000

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Western text, misread as double bytes, shows as single wide characters stuck to Latin letters.
_STUCK_TO_A_LETTER = re.compile(r"(?<=[A-Za-z])[^\0-\x7f](?![^\0-\x7f])|(?<![^\0-\x7f])[^\0-\x7f](?=[A-Za-z])")


class Text(NamedTuple):
    text: str
    guess: str | None
    """The encoding, if it had to be guessed."""


def _likelihood(data: bytes, encoding: str) -> float:
    """The share of the wide characters that are everyday ones in that code page."""
    try:
        text = data.decode(encoding)
    except UnicodeError:
        return 0
    codes = [c.encode(encoding, "replace") for c in _STUCK_TO_A_LETTER.sub("", text) if not c.isascii()]
    everyday = [len(code) == 2 and (code[0] <= 0x98 if encoding == "cp932" else min(code) >= 0xA1) for code in codes]
    return sum(everyday) / sum(not c.isascii() for c in text)


def _has_stray_zeros(data: bytes) -> bool:
    """UTF-16 has many zeros if it is mostly Latin, and is otherwise hardly ever valid UTF-8."""
    return data.count(0) < len(data) / 20 and "\ufffd" not in data.decode(errors="replace")


def encoding_of(data: bytes, fallback: str | None = None) -> tuple[str, bool]:
    """The encoding, and whether that is a guess."""
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding, False
    if b"\0" in data.rstrip(b"\0") and len(data) % 2 == 0 and not _has_stray_zeros(data):
        return ("utf-16-le" if data[1::2].count(0) >= data[::2].count(0) else "utf-16-be"), False
    try:
        data.decode("utf-8")
    except UnicodeError:
        if fallback:
            return fallback, False
        likelihood, encoding = max((_likelihood(data, encoding), encoding) for encoding in ("cp932", "gbk"))
        return (encoding if likelihood > 0.6 else "cp1252"), True
    return "utf-8", False


def require_encoding(name: str) -> None:
    try:
        b"a".decode(name, "ignore")
    except (LookupError, ValueError):
        raise AnimaError(f"{name!r} is not a text encoding. Common ones are cp1252, cp932, gbk and cp949.") from None


def read_text(path: Path, fallback: str | None = None, limit: int = MAX_BYTES) -> Text:
    """Read a file with `\\n` line ends. `fallback` replaces the guess for files that are not Unicode."""
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            data = b"" if size > limit else file.read(size or limit + 1)  # a pipe has no size
    except OSError as error:
        raise AnimaError(f"Cannot read {path}: {error.strerror}.") from error
    if max(size, len(data)) > limit:
        raise AnimaError(f"{path} is too large: the limit for such a file is {amount_of(limit)}.")
    encoding, guessed = encoding_of(data, fallback)
    try:
        text = data.decode(encoding).rstrip("\0\x1a").replace("\ufeff", "")
    except UnicodeError as error:
        raise AnimaError(f"{path} is not readable text (tried {encoding}). Save it as UTF-8.") from error
    require(not re.search(r"[\0-\x08\x0e-\x1f]", text), f"{path} holds binary data, not text.")
    return Text(re.sub(r"\r+\n|\r", "\n", text), encoding if guessed else None)
