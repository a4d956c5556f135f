"""One run on disk: its status, checkpoints, previews and scores."""

from __future__ import annotations

import glob
import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from ..base.callbacks import ignore
from ..base.errors import require
from ..base.messages import say
from ..evaluation.scoring.report import Report
from ..evaluation.scoring.store import stored_report
from ..weights.metadata import VALIDATION_KEY
from ..weights.tensor_file import SUFFIX
from .files import metadata_of, preview_files, steps_in
from .log import LOG_SUFFIX, read_log
from .record import FINISHED, STOPPED, TRAINING, RunRecord, ancestors_of, number_of, record_of, records_named
from .validation import is_worse, validation_losses

_PART = re.compile(
    r"(?P<run>.+)-(?:step(?P<step>[0-9]{6,12})(?P<strength>-x[0-9.]+)?|(?P<epoch>[0-9]{6})|(?P<best>best))"
)


class Checkpoint(NamedTuple):
    path: Path
    step: int
    """0 where the file does not say."""
    label: str
    validation_loss: float | None = None
    is_best: bool = False


def _checkpoint(path: Path, result: Path, is_last: bool) -> Checkpoint:
    metadata = metadata_of(path)
    part = None if path == result else _PART.fullmatch(path.stem)
    step = int(part["step"]) if part and part["step"] else steps_in(metadata)
    label = say("step {step}", step=step) if step else path.stem
    if part and part["epoch"]:
        label = say("epoch {epoch}", epoch=int(part["epoch"]))
    elif is_last and not part:
        label = say("{label}, final", label=label)
    try:
        loss = float(metadata[VALIDATION_KEY])
    except (KeyError, ValueError):
        loss = None
    return Checkpoint(path, step, label, loss, bool(part and part["best"]))


def result_of(path: Path) -> Path:
    """The result's path for any of a run's weights, also sd-scripts'. A file with a log is itself a result."""
    match = _PART.fullmatch(path.stem)
    return path.with_stem(match["run"]) if match and not path.with_suffix(LOG_SUFFIX).exists() else path


def source_name(weights: Path, step: int) -> str:
    """Name the run and the step that some weights are from."""
    run = result_of(weights).stem
    return f"{run}-step{step:06}" if step else run


@dataclass(frozen=True)
class RunFolder:
    """A run's files, whose names follow from its result's. Its record is read once, so make a new one to see changes.

    The result may not exist yet, and another trainer's run has no record.
    """

    result: Path

    @classmethod
    def of(cls, weights: Path) -> RunFolder:
        """The run that a result or a checkpoint belongs to."""
        return cls(result_of(weights))

    @classmethod
    def beside(cls, run_file: Path) -> RunFolder | None:
        """The run that wrote this run file or record. Its output_name may also be that of other runs."""
        match = re.fullmatch(r"(.+)\.run(\.[0-9]+)?\.(toml|json)", run_file.name)
        run = cls(run_file.absolute().with_name(f"{match[1]}{SUFFIX}")) if match else None
        return run if run and run.record else None

    @classmethod
    def all_in(cls, folder: Path) -> list[RunFolder]:
        """The runs that have a log, the most recently requested last."""
        logs = sorted(folder.glob(f"*{LOG_SUFFIX}"), key=lambda log: log.stat().st_mtime_ns)
        return [cls(folder / f"{log.name.removesuffix(LOG_SUFFIX)}{SUFFIX}") for log in logs]

    @classmethod
    def named(cls, folder: Path, name: str) -> list[RunFolder]:
        """Like `all_in`, for the runs that were started under this name."""
        runs = cls.all_in(folder)
        results = {record.result for record in records_named(folder, name)}
        if own := [run for run in runs if run.result in results]:
            return own
        # A log that has lost its run file does not say its name, and is shown under any that fits.
        fitting = (run for run in runs if number_of(run.name, name))
        return [run for run in fitting if not any(folder.glob(f"{glob.escape(run.name)}.run.*"))]

    @classmethod
    def latest(cls, folder: Path, name: str, note: Callable[[str], None] = ignore) -> RunFolder:
        runs = cls.named(folder.absolute(), name) or [cls(folder.absolute() / f"{name}{SUFFIX}")]
        if len(runs) > 1:
            note(
                f"Of the {len(runs)} runs named {name}, this is the latest: {runs[-1].name}. For another, name the "
                ".run.toml beside it."
            )
        return runs[-1]

    @property
    def name(self) -> str:
        """With its number, if the given name was taken."""
        return self.result.stem

    @cached_property
    def record(self) -> RunRecord | None:
        return record_of(self.result)

    @property
    def id(self) -> str:
        return self.record.id if self.record else ""

    @property
    def log(self) -> Path:
        return self.result.with_suffix(LOG_SUFFIX)

    @property
    def run_file(self) -> Path:
        return self.result.with_suffix(".run.toml")

    @property
    def dataset_file(self) -> Path:
        return self.result.with_suffix(".dataset.toml")

    @property
    def final(self) -> Path:
        """Where its last weights are saved. That is `result`, unless another file had taken the name."""
        return self.record.saved if self.record else self.result

    @property
    def status(self) -> str:
        """How it ended, for a run that is not training now."""
        record = self.record
        if not (record and record.identity):
            return FINISHED if self.result.exists() else STOPPED
        if record.is_finished:
            return FINISHED
        return STOPPED if record.status == TRAINING else record.status

    @property
    def is_finished(self) -> bool:
        return self.status == FINISHED

    def mark_latest(self) -> None:
        """Mark it as the most recently requested run of its name, by its log's modification time."""
        with suppress(OSError):
            if self.record and self.named(self.result.parent, self.record.name)[-1:] != [self]:
                os.utime(self.log)

    @cached_property
    def ancestors(self) -> list[tuple[Path, float]]:
        """The results of the runs that it extends, nearest first, each with the last of its steps that led here."""
        chain = [self.record, *ancestors_of(self.record)] if self.record else []
        return [(parent.result, child.first_step or math.inf) for child, parent in pairwise(chain)]

    @property
    def lineage(self) -> list[tuple[Path, float]]:
        """Its own result, and then its `ancestors`."""
        return [(self.result, math.inf), *self.ancestors]

    def checkpoints(self) -> list[Checkpoint]:
        """In the order of their steps, with those of its ancestors. The result is last, if it exists."""
        files = defaultdict[Path, list[Path]](list)
        for path in sorted(self.result.parent.glob(f"*{SUFFIX}")):
            if (part := _PART.fullmatch(path.stem)) and part["strength"]:
                continue
            files[path if path == self.result else result_of(path)].append(path)
        found: list[Checkpoint] = []
        for result, last in self.lineage:
            first = min((one.step for one in found if not one.is_best), default=math.inf)
            has_best = any(one.is_best for one in found)
            own = (_checkpoint(path, result, result == self.result) for path in files[result])
            found += [one for one in own if one.step <= last and one.step < first and not (one.is_best and has_best)]
        has_helped = not is_worse(validation_losses(read_log(self.log)))
        best = {one.step for one in found if one.is_best and has_helped}
        found.sort(key=lambda one: (one.path == self.result, not one.is_best))
        by_step = {one.step or one.path: one._replace(is_best=one.step in best) for one in found}
        ordered = sorted(by_step.values(), key=lambda one: (one.path == self.result, one.step, one.path.name))
        return [one._replace(label=f"{one.label}, best") if one.is_best else one for one in ordered]

    def require_checkpoints(self) -> list[Checkpoint]:
        found = self.checkpoints()
        require(bool(found), f"{self.name} has saved no weights in {self.result.parent} yet. Train it first.")
        return found

    def previews(self) -> Iterator[tuple[int, int, Path]]:
        """Its previews, each with its step and its prompt's index. A later duplicate replaces an earlier one."""
        for result, last in reversed(self.lineage):
            own = (preview for preview in preview_files(result) if preview[0] <= last)
            yield from sorted(own, key=lambda preview: preview[2].stat().st_mtime_ns)

    def preview_prompts(self) -> list[str]:
        """The texts of its latest previews."""
        return next(reversed(self.record.prompts.values()), []) if self.record else []

    def report(self) -> Report | None:
        """Its latest scores. Those of a deleted run that had its name are not its own."""
        return stored_report(self.result, self.id)

    def current_report(self) -> Report | None:
        """Its scores, unless it has finished since and its last step has none."""
        report = self.report()
        return report if report and report.history[-1].step >= steps_in(metadata_of(self.final)) else None


def spread(checkpoints: list[Checkpoint], most: int) -> list[Checkpoint]:
    """Choose the last checkpoint, the best, and evenly spaced others."""
    count = len(checkpoints)
    if count <= most:
        return checkpoints
    chosen = [round((index + 1) * count / most) - 1 for index in range(most)]
    for best in (index for index, one in enumerate(checkpoints) if one.is_best and index not in chosen and most > 1):
        chosen[min(range(most - 1), key=lambda place: abs(chosen[place] - best))] = best
    return [checkpoints[index] for index in sorted(chosen)]
