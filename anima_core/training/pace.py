"""Noticing that steps have become much slower, as they do when Windows' driver spills a card's memory into RAM."""

from __future__ import annotations

import statistics
from collections import defaultdict, deque
from collections.abc import Callable, Hashable

_SLOWER, _STEPS_IN_A_ROW, _USUAL_STEPS, _LEAST_STEPS = 2.5, 3, 20, 3


class Pace:
    def __init__(self, note: Callable[[str], None]) -> None:
        self._note, self._slow, self._has_warned = note, 0, False
        self._usual: dict[Hashable, deque[float]] = defaultdict(lambda: deque(maxlen=_USUAL_STEPS))

    def record(self, kind: Hashable, seconds: float) -> None:
        """Only steps of one kind are compared."""
        earlier = self._usual[kind]
        if len(earlier) < _LEAST_STEPS:
            earlier.append(seconds)
            return
        usual = statistics.median(earlier)
        if seconds < _SLOWER * usual:
            earlier.append(seconds)
            self._slow = 0
            return
        self._slow += 1
        if self._slow == _STEPS_IN_A_ROW and not self._has_warned:
            self._has_warned = True
            self._note(
                f"Steps have slowed from {usual:.2g} s to {seconds:.2g} s. Another program may be using the card, or "
                "its memory may be spilling into RAM. Close that program, or stop the run and resume it with a memory "
                "limit. In NVIDIA's control panel, set CUDA - Sysmem Fallback Policy to Prefer No Sysmem Fallback."
            )
