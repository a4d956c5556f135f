"""A run's log: one JSON object for each step, and one for each validation."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

LOG_SUFFIX = ".log.jsonl"
_MAX_LINE_BYTES = 1_000_000


class SampleLoss(NamedTuple):
    image: str
    """The start of its file's hash."""
    sigma: float
    loss: float


class StepRecord(NamedTuple):
    """Steps and epochs count from 1. A skipped step has no loss."""

    step: int
    epoch: int
    loss: float | None
    learning_rate: float
    grad_norm: float | None


class ValidationRecord(NamedTuple):
    step: int
    epoch: int
    validation_loss: float | None


def log_entries(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the entries, skipping damaged lines. The result does not depend on its log."""
    with suppress(OSError), path.open("rb") as file:
        while line := file.readline(_MAX_LINE_BYTES):
            with suppress(ValueError, KeyError, TypeError, RecursionError):
                if isinstance((entry := json.loads(line))["step"], int):
                    yield entry


def read_log(path: Path) -> list[dict[str, Any]]:
    return list(log_entries(path))


def samples_in(entry: Mapping[str, Any]) -> list[SampleLoss]:
    """Read an entry's samples, without those that are damaged."""
    samples = []
    with suppress(TypeError, ValueError, OverflowError):
        for image, sigma, loss in entry.get("samples", ()):
            if 0 <= sigma <= 1 and 0 <= loss < math.inf:
                samples.append(SampleLoss(str(image), float(sigma), float(loss)))
    return samples


def losses_in(entries: Iterable[dict[str, Any]]) -> list[float]:
    return [entry["loss"] for entry in entries if isinstance(entry.get("loss"), float)]


def read_losses(path: Path) -> list[float]:
    return losses_in(read_log(path))
