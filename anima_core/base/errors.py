"""The exceptions that callers are expected to handle."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from .messages import joined, say
from .notes import Note, as_note

Built = TypeVar("Built")


class AnimaError(Exception):
    """A problem that the user can fix. The message names the cause and is fit to show as it is."""

    @property
    def notes(self) -> list[Note]:
        """One for each problem."""
        message = self.args[0] if self.args else ""
        return [message if isinstance(message, Note) else Note(str(self))]


class MissingPackage(AnimaError):
    """A package must be installed first. No file is at fault, so a job should stop, not skip one."""


class Cancelled(Exception):
    """The observer asked a job to stop."""


class ManyProblems(AnimaError):
    """Several problems in one input. The message has a line for each."""

    def __init__(self, problems: Sequence[str], where: object = "") -> None:
        self.problems = list(problems)
        self.where = where
        count = f"{len(problems)} problems:"
        lines = (f"- {' '.join(problem.splitlines())}" for problem in problems)
        super().__init__("\n".join([f"{where} has {count}" if where else f"There are {count}", *lines]))

    @property
    def notes(self) -> list[Note]:
        return [as_note(problem).prefixed(f"{self.where}: " if self.where else "") for problem in self.problems]


class Problems:
    """Collects an input's problems, so that one message can list them all."""

    def __init__(self) -> None:
        self.found: list[str] = []

    def add(self, message: str) -> None:
        if message not in self.found:
            self.found.append(message)

    def require(self, condition: object, message: str) -> None:
        if not condition:
            self.add(message)

    @contextmanager
    def collecting(self, prefix: str = "") -> Iterator[None]:
        """Record an `AnimaError`, and go on after the block."""
        try:
            yield
        except AnimaError as error:
            for note in error.notes:
                self.add(note.prefixed(prefix))

    def build(self, make: Callable[..., Built], values: Mapping[str, Any]) -> Built | None:
        """Call `make(**values)`. After each error, leave out the value that caused it, so that the next one shows."""

        def outcome(arguments: Mapping[str, Any]) -> Built | AnimaError:
            try:
                return make(**arguments)
            except AnimaError as error:
                return error

        while isinstance(result := outcome(values), AnimaError):
            with self.collecting():
                raise result
            fewer = [{name: value for name, value in values.items() if name != left_out} for left_out in values]
            changed = [(one, other) for one in fewer if str(other := outcome(one)) != str(result)]
            if not changed:
                return None
            values, _ = min(changed, key=lambda pair: isinstance(pair[1], AnimaError))
        return result

    def raise_any(self) -> None:
        if self.found:
            raise ManyProblems(self.found) if len(self.found) > 1 else AnimaError(self.found[0])


def some_of(names: Iterable[object], limit: int = 4) -> str:
    """List the first few names for a message, and count the rest."""
    listed = [str(name) for name in names]
    shown = joined(", ", listed[:limit])
    return say("{names} and {count} more", names=shown, count=len(listed) - limit) if len(listed) > limit else shown


def amount_of(size: float) -> str:
    """Format a number of bytes, such as "1.5 GB"."""
    unit, name = next((pair for pair in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB")) if size >= pair[0]), (1e3, "KB"))
    return f"{size / unit:.1f}".removesuffix(".0") + f" {name}"


def duration_of(seconds: float) -> str:
    """Format an estimated time, such as "25 minutes"."""
    if seconds < 90:
        return say("{seconds:.0f} seconds", seconds=max(round(seconds, -1), 10))
    if seconds < 5400:
        return say("{minutes:.0f} minutes", minutes=seconds / 60)
    return say("{hours:.1f} hours", hours=seconds / 3600)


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
