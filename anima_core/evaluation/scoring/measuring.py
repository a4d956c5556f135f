"""Turning the features of a checkpoint's images into its scores."""

from __future__ import annotations

from statistics import fmean

from torch import Tensor

from .embedding import Features
from .probes import CAPTION, SETTING, UNRELATED, Suite
from .report import Scores


def _rows(suite: Suite, kind: str, trigger: str = "") -> list[int]:
    return [row for row, probe in enumerate(suite.probes) if (probe.kind, probe.trigger) == (kind, trigger)]


def _mean(values: Tensor) -> float:
    return float(values.mean())


def measure(suite: Suite, references: Features, base: Features, drawn: Features) -> Scores:
    likeness, copying = {}, []
    for trigger in suite.triggers:
        own = references.at([row for row, one in enumerate(suite.references) if one.trigger == trigger])
        rows = _rows(suite, SETTING, trigger) + _rows(suite, CAPTION, trigger)
        likeness[trigger] = _mean(drawn.content[rows] @ own.content.T)
        copying.append(_mean((drawn.content[rows] @ references.content.T).amax(1)))
    rows = _rows(suite, UNRELATED)
    drift = max(1 - _mean((drawn.content[rows] * base.content[rows]).sum(1)), 0)
    mean = fmean(likeness.values())
    return Scores(mean, drift, fmean(copying), 1.0, mean - drift, likeness)
