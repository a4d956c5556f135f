"""A loss curve that takes the same room and time at any length."""

from __future__ import annotations

import math
from typing import NamedTuple

MAX_POINTS = 512
_SMOOTHED_SHARE = 1 / 40
_MIN_SMOOTHED = 3


class Point(NamedTuple):
    step: int
    loss: float
    """The mean of the steps since the point before."""
    smoothed: float


def _fading_sums(bins: list[tuple[int, float, int]], reach: float) -> list[tuple[float, float]]:
    """For each bin, the losses and the steps of those before it, which count for less the further away they are."""
    sums = []
    losses = 0.0
    steps = 0.0
    for _, total, count in bins:
        sums.append((losses, steps))
        kept = math.exp(-count / reach)
        losses = (losses + total) * kept
        steps = (steps + count) * kept
    return sums


class Curve:
    """Steps are averaged in bins, which are joined in pairs whenever there are too many."""

    def __init__(self) -> None:
        self._bins: list[tuple[int, float, int]] = []
        self._size = 1

    def add(self, step: int, loss: float) -> None:
        if not math.isfinite(loss):
            return
        bins = self._bins
        if bins and bins[-1][2] < self._size:
            bins[-1] = step, bins[-1][1] + loss, bins[-1][2] + 1
            return
        if len(bins) == MAX_POINTS:
            bins[:] = [(b[0], a[1] + b[1], a[2] + b[2]) for a, b in zip(bins[::2], bins[1::2], strict=True)]
            self._size *= 2
        bins.append((step, loss, 1))

    def points(self) -> list[Point]:
        """The smoothing weighs both sides of a point alike, so that it does not lag behind a fall."""
        bins = self._bins
        reach = max(sum(count for _, _, count in bins) * _SMOOTHED_SHARE, _MIN_SMOOTHED)
        before, after = _fading_sums(bins, reach), _fading_sums(bins[::-1], reach)[::-1]
        return [
            Point(step, total / count, (left[0] + total + right[0]) / (left[1] + count + right[1]))
            for (step, total, count), left, right in zip(bins, before, after, strict=True)
        ]
