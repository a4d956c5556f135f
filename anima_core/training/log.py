"""A run's log: one JSON object for each step."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import AnimaError
from .loop import StepRecord


@contextmanager
def step_log(path: Path) -> Iterator[Callable[[StepRecord], object]]:
    try:
        file = path.open("w", encoding="utf-8", buffering=1)
    except OSError as error:
        raise AnimaError(f"Cannot write {path}: {error.strerror}.") from error
    with file:
        yield lambda record: file.write(json.dumps(record._asdict()) + "\n")


def read_losses(path: Path) -> list[float]:
    """As much as can be read: the result does not depend on its log."""
    losses = []
    with suppress(OSError, ValueError, KeyError, TypeError), path.open(encoding="utf-8") as file:
        for line in file:
            if (loss := json.loads(line)["loss"]) is not None:
                losses.append(loss)
    return losses
