"""Finding what a run has left on disk: its checkpoints and previews, in the order of their steps."""

from __future__ import annotations

import glob
import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ...weights.metadata import VALIDATION_KEY
from ...weights.tensor_file import SUFFIX
from .log import LOG_SUFFIX, read_log
from .run_files import metadata_of, preview_files, steps_in
from .run_record import RunRecord, number_of, parent_of, record_of, records_named
from .verdict import is_worse, validation_losses

_PART = re.compile(r"(?P<run>.+)-(?:step(?P<step>[0-9]{6,12})|(?P<epoch>[0-9]{6})|(?P<best>best))")


class Checkpoint(NamedTuple):
    path: Path
    step: int
    """0 where the file does not say."""
    label: str
    validation_loss: float | None = None
    is_best: bool = False


def result_of(path: Path) -> Path:
    """The result's path for any of a run's files, also sd-scripts'. A file with a log is itself a result."""
    match = _PART.fullmatch(path.stem)
    return path.with_stem(match["run"]) if match and not path.with_suffix(LOG_SUFFIX).exists() else path


def runs_named(folder: Path, name: str) -> list[Path]:
    """The result paths of the runs under this name, the most recently requested last."""
    logs = [run.log for run in records_named(folder, name) if run.log.exists()]
    stems = {log: log.name.removesuffix(LOG_SUFFIX) for log in folder.glob(f"*{LOG_SUFFIX}")}
    if not logs:  # a log that has lost its run file does not say its name, and is shown under any that fits
        fitting = (log for log, stem in stems.items() if number_of(stem, name))
        logs = [log for log in fitting if not any(folder.glob(f"{glob.escape(stems[log])}.run.*"))]
    return [folder / f"{stems[log]}{SUFFIX}" for log in sorted(logs, key=lambda log: log.stat().st_mtime_ns)]


def runs_in(folder: Path) -> list[Path]:
    """Like `runs_named`, for all names."""
    logs = sorted(folder.glob(f"*{LOG_SUFFIX}"), key=lambda log: log.stat().st_mtime_ns)
    return [folder / f"{log.name.removesuffix(LOG_SUFFIX)}{SUFFIX}" for log in logs]


def make_latest(run: RunRecord) -> None:
    """Mark a finished run as the most recently requested, by its log's modification time."""
    with suppress(OSError):
        if runs_named(run.result.parent, run.name)[-1:] != [run.result]:
            os.utime(run.log)


def _own_files(result: Path) -> list[Path]:
    return [path for path in sorted(result.parent.glob(f"*{SUFFIX}")) if result in (path, result_of(path))]


def _ancestry(result: Path) -> Iterator[tuple[Path, float]]:
    """The run and its ancestors, each with the last of its steps that led to `result`."""
    yield result, math.inf
    record, seen = record_of(result), {result}
    while record and (parent := parent_of(record)) and parent.result not in seen:
        yield parent.result, record.first_step or math.inf
        record, seen = parent, {*seen, parent.result}


def ancestors(result: Path) -> list[tuple[Path, float]]:
    """The runs that this one extends, nearest first, each with the last of its steps that led here."""
    return list(_ancestry(result))[1:]


def lineage(result: Path, identity: str | None = None) -> list[Path]:
    """This result, and then the results that it extends. `identity` is not needed for that."""
    return [run for run, _ in _ancestry(result)]


def _checkpoint(path: Path, result: Path, is_last: bool) -> Checkpoint:
    metadata, part = metadata_of(path), None if path == result else _PART.fullmatch(path.stem)
    step = int(part["step"]) if part and part["step"] else steps_in(metadata)
    label = f"epoch {int(part['epoch'])}" if part and part["epoch"] else f"step {step}" if step else path.stem
    try:
        loss = float(metadata[VALIDATION_KEY])
    except (KeyError, ValueError):
        loss = None
    return Checkpoint(path, step, label + ", final" * (is_last and not part), loss, bool(part and part["best"]))


def checkpoints_of_run(result: Path) -> list[Checkpoint]:
    """A run's checkpoints in the order of their steps. The result is last, if it exists."""
    found: list[Checkpoint] = []
    for run, last in _ancestry(result):
        own = [c for c in (_checkpoint(path, run, run == result) for path in _own_files(run)) if c.step <= last]
        first = min((c.step for c in found if not c.is_best), default=None)
        has_best = any(c.is_best for c in found)
        found += [c for c in own if (first is None or c.step < first) and not (c.is_best and has_best)]
    has_helped = not is_worse(validation_losses(read_log(result.with_suffix(LOG_SUFFIX))))
    best = {c.step for c in found if c.is_best and has_helped}
    by_step = {c.step or c.path: c for c in sorted(found, key=lambda c: (c.path == result, not c.is_best))}
    ordered = sorted(by_step.values(), key=lambda c: (c.path == result, c.step, c.path.name))
    return [
        c._replace(label=f"{c.label}, best", is_best=True) if c.step in best else c._replace(is_best=False)
        for c in ordered
    ]


def spread(checkpoints: list[Checkpoint], most: int) -> list[Checkpoint]:
    """Choose the last checkpoint, the best, and evenly spaced others."""
    count = len(checkpoints)
    if count <= most:
        return checkpoints
    chosen = [round((index + 1) * count / most) - 1 for index in range(most)]
    for best in (index for index, one in enumerate(checkpoints) if one.is_best and index not in chosen and most > 1):
        chosen[min(range(most - 1), key=lambda place: abs(chosen[place] - best))] = best
    return [checkpoints[index] for index in sorted(chosen)]


def previews_of_run(result: Path, identity: str | None = None) -> Iterator[tuple[int, int, Path]]:
    """A run's previews, each with its step and its prompt's index. A later duplicate replaces an earlier one."""
    for run, last in reversed(list(_ancestry(result))):
        own = (preview for preview in preview_files(run) if preview[0] <= last)
        yield from sorted(own, key=lambda preview: preview[2].stat().st_mtime_ns)
