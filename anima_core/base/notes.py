"""A message with a kind, and the keys that it concerns. Code goes by those, so any text can be reworded."""

from __future__ import annotations

from collections.abc import Iterable
from enum import Enum, auto
from typing import cast

from .messages import Message


class Kind(Enum):
    OTHER = auto()
    NO_EFFECT = auto()
    """The keys are read, and change nothing."""
    NOT_IMPLEMENTED = auto()
    """The run goes on without what the keys ask for."""
    FULL_FINE_TUNE = auto()
    MISSING_KEY = auto()
    MISSING_FILE = auto()
    MISSING_MODEL = auto()
    STAND_IN = auto()
    """An import has made up a value, which the user must replace."""
    SKIPPED_VIDEO = auto()
    ANIMATION = auto()
    """It is trained as a still."""
    EMPTY_CAPTION = auto()
    DATA_CHANGED = auto()
    """A run starts anew, and could go on from the file that its key names."""
    MEMORY_PLAN = auto()
    RUN_ENDING = auto()
    """How one run has ended. A job of several runs says that itself."""
    BETWEEN_STEPS = auto()
    """A progress detail that says what a run does while it takes no step."""


class Note(Message):
    """It is its own text, so an observer can show it like any other."""

    kind: Kind
    keys: tuple[str, ...]
    cause: str
    """The part of the text that says why, without the keys and without advice."""

    def __new__(cls, text: str, kind: Kind = Kind.OTHER, keys: Iterable[str] = (), cause: str = "") -> Note:
        note = cast(Note, super().__new__(cls, text))
        note.kind = kind
        note.keys = tuple(keys)
        note.cause = cause or text
        return note

    def prefixed(self, prefix: str) -> Note:
        return Note(prefix + self, self.kind, self.keys, self.cause)


def as_note(message: str) -> Note:
    return message if isinstance(message, Note) else Note(message)


def no_effect(keys: Iterable[str], reason: str) -> Note:
    keys = list(keys)
    return Note(f"No effect from {', '.join(keys)}: {reason}.", Kind.NO_EFFECT, keys, reason)


def with_advice(cause: str, advice: str, kind: Kind) -> Note:
    """`advice` is for the command line. The canvas shows the cause with its own."""
    return Note(cause + " " + advice, kind, cause=cause)
