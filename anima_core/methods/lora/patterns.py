"""Matches users' regular expressions against layer paths, with a time limit, since workflows get shared."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Iterable

import regex

from ...base.errors import AnimaError, require

MAX_SECONDS = 2.0
MAX_REPEATS = 100_000
"""`regex` expands counted repeats when it compiles, which its time limit does not cover."""


def require_pattern(pattern: str) -> None:
    try:
        re.compile(pattern)  # the syntax is Python's, as in sd-scripts
        repeats = math.prod(max(int(count), 1) for count in re.findall(r"\{\s*(\d+)", pattern))
        require(repeats <= MAX_REPEATS, f"The layer pattern {pattern!r} repeats more than a layer's path can hold.")
        regex.compile(pattern)
    except (re.error, regex.error, RecursionError, OverflowError, ValueError) as error:
        raise AnimaError(f"{pattern!r} is not a regular expression: {error}. For any text, write .*") from None


def matching(pattern: str, paths: Iterable[str]) -> set[str]:
    """Return the paths that the pattern matches in full."""
    deadline = time.process_time() + MAX_SECONDS
    try:
        return {p for p in paths if regex.fullmatch(pattern, p, timeout=max(deadline - time.process_time(), 0))}
    except TimeoutError:
        raise AnimaError(
            f"The layer pattern {pattern!r} takes too long to match. Avoid a repeat inside a repeat, such as (a+)+. "
            "For any text, write .*"
        ) from None
