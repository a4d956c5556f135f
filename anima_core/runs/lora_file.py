"""A result's file, with what it is: its method, its triggers, its size, and what its scores say of it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from ..base.errors import AnimaError, require
from ..evaluation.scoring.report import Report, Scored
from ..evaluation.scoring.scores import unlearned
from ..methods.contract import Method, method_of
from ..weights.metadata import RESOLUTION_KEY, SOURCE_KEY
from ..weights.tensor_file import SUFFIX, open_weights
from .files import metadata_of, steps_in
from .folder import RunFolder
from .record import record_of
from .upgrade import upgraded_metadata
from .usage import Usage


class Verdict(NamedTuple):
    has_learned: bool = True
    text: str = ""
    """Why not, or else which checkpoint would be better."""


@dataclass(frozen=True)
class LoraFile:
    path: Path
    digest: str = ""
    """That of the weights that are meant. Empty takes whichever the file has."""

    @classmethod
    def recommended(cls, run: RunFolder) -> LoraFile:
        """The checkpoint that a run's scores recommend, or without scores its final weights."""
        if report := run.current_report():
            return cls(report.recommended, report.best.digest)
        if run.final.exists():
            return cls(run.final)
        last = run.require_checkpoints()[-1]
        raise AnimaError(f"{run.name} is not finished. Resume it, or name a checkpoint such as {last.path}.")

    @property
    def run(self) -> RunFolder:
        return RunFolder.of(self.path)

    @cached_property
    def metadata(self) -> dict[str, str]:
        return upgraded_metadata(metadata_of(self.path))

    @cached_property
    def method(self) -> type[Method]:
        return method_of(open_weights(self.path))

    @property
    def usage(self) -> Usage:
        return Usage.of(self.metadata)

    @property
    def size(self) -> tuple[int, int] | None:
        """The width and height that it was trained at."""
        match = re.fullmatch(r"([0-9]{2,4})x([0-9]{2,4})", self.metadata.get(RESOLUTION_KEY, ""))
        return (int(match[1]), int(match[2])) if match else None

    def require_likeness(self) -> None:
        kind = "a slider" if self.usage.slider else self.method.title
        require(
            self.method.learns_subject and not self.usage.slider,
            f"{self.run.name} is {kind}, which has no likeness to score. Compare its images by eye.",
        )

    def plain_name(self, folders: Sequence[Path] = ()) -> str:
        """The name that its run was given, without the run's number and the checkpoint's step."""
        result = self.run.result
        for folder in (*folders, self.path.parent):
            record = record_of(folder / result.name)
            if record and record.owns(self.path):
                return record.name.removesuffix(SUFFIX)
        return result.stem

    def verdict(self, folders: Sequence[Path] = ()) -> Verdict:
        """Look `digest` up in the scores of its own run, then of the runs beside it and in `folders`.

        A tool's result has the verdict of the weights that it was made from.
        """
        digests = self.digest, self.metadata.get(SOURCE_KEY)
        runs = [self.run]
        for folder in dict.fromkeys([self.path.parent, *folders]):
            runs += reversed(RunFolder.all_in(folder))
        for other in filter(None, (run.report() for run in dict.fromkeys(runs))):
            for scored in (*other.history, *other.rescaled):
                if scored.digest in digests:
                    return _verdict_on(scored, other)
        report = self.run.report()
        if not report or steps_in(self.metadata) > report.history[-1].step:
            return Verdict()
        if not report.has_learned:  # a checkpoint that scoring passed over shares its run's verdict
            return Verdict(False, report.reason)
        return Verdict(True, f"This file was not scored. Its run's scores recommend {report.recommended.name}.")


def _verdict_on(scored: Scored, report: Report) -> Verdict:
    if not report.has_learned:
        return Verdict(False, report.reason)
    better = f"Its run's scores recommend {report.recommended.name}."
    if len(unlearned(scored.scores, report.base)) == len(report.base.likeness_by_trigger):
        return Verdict(False, f"It looks no more like the dataset than the base model does. {better}")
    return Verdict(True, "" if scored.digest == report.best.digest else better)
