"""A loss curve that takes the same room and time at any length."""

from __future__ import annotations

import math
from typing import NamedTuple

MOST_POINTS = 512
_SMOOTHED_SHARE, _LEAST_SMOOTHED = 1 / 25, 5


class Point(NamedTuple):
    step: int
    loss: float
    """The mean of the steps since the point before."""
    smoothed: float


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
        if len(bins) == MOST_POINTS:
            bins[:] = [(b[0], a[1] + b[1], a[2] + b[2]) for a, b in zip(bins[::2], bins[1::2], strict=True)]
            self._size *= 2
        bins.append((step, loss, 1))

    def points(self) -> list[Point]:
        """The smoothing is a moving average that forgets over a share of the curve, and is unbiased at its start."""
        window = max(sum(count for _, _, count in self._bins) * _SMOOTHED_SHARE, _LEAST_SMOOTHED)
        points, weighted, weight = [], 0.0, 0.0
        for step, total, count in self._bins:
            kept = math.exp(-count / window)
            weighted, weight = weighted * kept + total, weight * kept + count
            points.append(Point(step, total / count, weighted / weight))
        return points
