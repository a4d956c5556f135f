"""The exceptions that callers are expected to handle."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager


class AnimaError(Exception):
    """A problem that the user can fix. The message names the cause and is fit to show as it is."""


class MissingPackage(AnimaError):
    """A package must be installed first. No file is at fault, so a job should stop, not skip one."""


class Cancelled(Exception):
    """The observer asked a job to stop."""


def some_of(names: Iterable[object], limit: int = 4) -> str:
    """List the first few names for a message, and count the rest."""
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest


def amount_of(size: float) -> str:
    """Format a number of bytes, such as "1.5 GB"."""
    unit, name = next((pair for pair in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB")) if size >= pair[0]), (1e3, "KB"))
    return f"{size / unit:.1f}".removesuffix(".0") + f" {name}"


def first_line(error: BaseException) -> str:
    """Shorten another library's exception for use in a message."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:200].rstrip(".")


@contextmanager
def cleaning_up(what: str) -> Iterator[None]:
    """Log an error in place of raising it, so that it hides neither a result nor an earlier error."""
    try:
        yield
    except Exception as error:
        logging.getLogger("anima_core").warning("%s failed: %s.", what, first_line(error))


def require(condition: bool, message: str) -> None:
    if not condition:
        raise AnimaError(message)


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    require(value in choices, f"{name} is {value!r}, but must be one of: {', '.join(choices)}.")
