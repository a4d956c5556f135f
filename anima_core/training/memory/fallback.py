"""Finding the fast path that made a step fail, by repeating the step with one after another turned off."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ...base.errors import first_line
from ...runtime.memory import release_frames


class FastPath(NamedTuple):
    turn: Callable[[bool], None]
    give_up: Callable[[str], None]
    """Tells the user that it stays off, and why."""


class Fallback:
    """The search for one step. A fast path stays off, with a note, only if the step worked without it."""

    def __init__(self, next_path: Callable[[], FastPath | None]) -> None:
        """`next_path` gives the enabled fast path to try turning off next."""
        self._next_path = next_path
        self._off = list[FastPath]()
        self._reason = ""
        self.first_error: Exception | None = None

    def turn_off_next(self, error: Exception | None = None) -> bool:
        """Returns whether there was one left. Without an error, the step's values were not finite."""
        self.first_error = self.first_error or error
        if not (path := self._next_path()):
            return False
        self._reason = first_line(getattr(error, "inner_exception", error)) if error else "it gave NaN or infinity"
        if error:
            release_frames(error)
        try:
            path.turn(False)
        except RuntimeError:  # the whole device has failed, and the first error says why
            if self.first_error:
                return False
            raise
        self._off.append(path)
        return True

    def settle(self, has_worked: bool) -> None:
        """If the step worked, leave the last fast path off. Turn the others on again."""
        blamed = self._off.pop() if has_worked and self._off else None
        if blamed:
            blamed.give_up(self._reason)
        while self._off:
            self._off.pop().turn(True)
