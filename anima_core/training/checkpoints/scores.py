"""Finding the scores that belong to a run."""

from __future__ import annotations

from pathlib import Path

from ...evaluation.scoring.report import Report
from ...evaluation.scoring.store import stored_report
from .run_record import record_of


def run_id(result: Path) -> str:
    """It is empty for another trainer's run."""
    return record.id if (record := record_of(result)) else ""


def report_of(result: Path) -> Report | None:
    """Read the run's latest scores. Those of a deleted run that had its name are not its own."""
    return stored_report(result, run_id(result))
