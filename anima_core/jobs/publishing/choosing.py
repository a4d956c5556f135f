"""Which of a run's files to publish, what its scores say of it, and what it is called in public."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ...base.errors import AnimaError, require
from ...evaluation.scoring.report import Report, unlearned
from ...training.checkpoints.run_files import metadata_of, steps_in
from ...training.checkpoints.run_record import record_of
from ...training.checkpoints.saved import checkpoints_of_run, result_of, runs_in
from ...training.checkpoints.scores import report_of
from ...weights.tensor_file import SUFFIX


class LoraFile(NamedTuple):
    path: Path
    digest: str = ""
    """That of the weights that are meant. Empty takes whichever the file has."""


def current_report(result: Path) -> Report | None:
    """Read a run's scores, unless it has finished since and its last step has none."""
    report = report_of(result)
    if report and report.history[-1].step >= steps_in(metadata_of(result)):
        return report
    return None


def recommended_file(result: Path) -> LoraFile:
    """Find the checkpoint that a run's scores recommend, or without scores its final weights."""
    if report := current_report(result):
        return LoraFile(report.recommended, report.best.digest)
    record = record_of(result)
    final = record.saved if record else result
    if final.exists():
        return LoraFile(final)
    found = checkpoints_of_run(result)
    require(bool(found), f"{result.stem} has saved no weights in {result.parent} yet. Train it first.")
    raise AnimaError(f"{result.stem} is not finished. Resume it, or name a checkpoint such as {found[-1].path}.")


def _reports(lora: Path, folders: Sequence[Path]) -> Iterator[Report]:
    """The scores of the file's own run first. Those of any other may know its weights under another name."""
    results = [result_of(lora)]
    for folder in dict.fromkeys([lora.parent, *folders]):
        results += reversed(runs_in(folder))
    return filter(None, map(report_of, dict.fromkeys(results)))


class Verdict(NamedTuple):
    has_learned: bool = True
    text: str = ""
    """Why not, or else which checkpoint would be better."""


def verdict_on(lora: Path, digest: str, folders: Sequence[Path]) -> Verdict:
    """Look the weights up in the scores of the runs beside the file and in `folders`."""
    for report in _reports(lora, folders):
        for scored in (one for one in report.history if one.digest == digest):
            if not report.has_learned:
                return Verdict(False, report.reason)
            better = f"Its run's scores recommend {report.recommended.name}."
            if len(unlearned(scored.scores, report.base)) == len(report.base.likeness_by_trigger):
                return Verdict(False, f"It looks no more like the dataset than the base model does. {better}")
            return Verdict(True, "" if digest == report.best.digest else better)
    return _verdict_on_unscored(lora)


def _verdict_on_unscored(lora: Path) -> Verdict:
    """A checkpoint that scoring passed over shares its run's verdict. One from after the last scores has none."""
    report = report_of(result_of(lora))
    if not report or steps_in(metadata_of(lora)) > report.history[-1].step:
        return Verdict()
    if not report.has_learned:
        return Verdict(False, report.reason)
    return Verdict(True, f"This file was not scored. Its run's scores recommend {report.recommended.name}.")


def plain_name(lora: Path, folders: Sequence[Path]) -> str:
    """Find the name that a file's run was given, without the run's number and the checkpoint's step."""
    result = result_of(lora)
    for folder in (*folders, lora.parent):
        record = record_of(folder / result.name)
        if record and record.owns(lora):
            return record.name.removesuffix(SUFFIX)
    return result.stem
