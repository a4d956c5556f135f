"""Prompt weights and emphasis in captions, such as `(solo:0.91)`, as taggers and editors can write them."""

from __future__ import annotations

import re
from functools import lru_cache

_NUMBER = r"-?(?:\d+\.?\d*|\.\d+)"
_INNER = r"(?:\\.|[^()\\]|\([^()]*\))+?"
_FORMS = [
    re.compile(form)
    for form in (
        rf"\((?!\d+:\d+\))({_INNER})\s*:\s*{_NUMBER}\s*\)",
        rf"\((\(.+\)|{_INNER})\)(?:{_NUMBER}|\++|-+)?",
        r"(?!\[trigger\])\[(\[.+\]|[^][]+)\]",
        r"\{(\{.+\}|[^{}|]+)\}",
        rf"{_NUMBER}::(.+?)\s*::",
        r"(.*[^\d\s:]):\s?\d?\.\d+",
    )
]
_GROUP = re.compile(rf"(?<![^,\n])( *)\(([^()\n,]+(?:,[^()\n,]+?)+)(:\s*{_NUMBER})?\)(?= *(?:[,\n]|$))")
_IN_A_SENTENCE = re.compile(r"\(([^():\n]+):\s*\d?\.\d+\)")
_MARKS = re.compile(r"(?:^|[,\n])\s*[([{]|:\s?\d?\.\d|::")
_PIECE = re.compile(r"[^,\s](?:[^,\n]*[^,\s])?")


def unescaped(tag: str) -> str:
    return re.sub(r"\\([()])", r"\1", tag)


@lru_cache(1 << 16)
def bare(tag: str) -> str:
    """Remove a tag's weight or emphasis. `name (series)` and emoticons stay as they are."""
    match = next(filter(None, (form.fullmatch(tag) for form in _FORMS)), None)
    return unescaped(bare(match[1].strip())) if match else _IN_A_SENTENCE.sub(r"\1", tag)


def ungrouped(caption: str) -> str:
    """`(a, b:1.2)` becomes `(a:1.2), (b:1.2)`, so that each tag can be edited alone."""

    def apart(group: re.Match[str]) -> str:
        return group[1] + ", ".join(f"({tag.strip()}{group[3] or ''})" for tag in group[2].split(","))

    return _GROUP.sub(apart, caption)


def without_weights(caption: str) -> str:
    return _PIECE.sub(lambda tag: bare(tag[0]), ungrouped(caption)) if _MARKS.search(caption) else caption
