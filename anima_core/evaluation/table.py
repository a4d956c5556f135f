"""The table that compares runs: the settings that differ, the losses, and each run's best scores."""

from __future__ import annotations

import unicodedata
from pathlib import Path
from typing import Any, Literal

import pydantic

from .scoring.report import LIMITS
from .scoring.scores import CURVES

WAITING, TRAINING, FINISHED, DIVERGED, FAILED = "waiting", "training", "finished", "diverged", "failed"
_NUMBERS = dict.fromkeys(CURVES, ".3f") | {
    "recommended_step": "d",
    "steps": "d",
    "loss": ".4f",
    "validation_loss": ".4f",
}
_TITLES = {"steps": "trained", "validation_loss": "validation", "recommended_step": "best step"}


class RunRow(pydantic.BaseModel):
    name: str
    settings: dict[str, str]
    """Those that differ among the runs."""
    status: str = WAITING
    error: str = ""
    path: Path | None = None
    """The run's result."""
    steps: int | None = None
    loss: float | None = None
    """The mean over the last tenth of its steps."""
    validation_loss: float | None = None
    recommended: Path | None = None
    """The checkpoint that the scores are of."""
    recommended_step: int | None = None
    has_learned: bool | None = None
    likeness: float | None = None
    obedience: float | None = None
    drift: float | None = None
    copying: float | None = None
    overall: float | None = None

    @property
    def label(self) -> str:
        return ", ".join(f"{key}={value}" for key, value in self.settings.items()) or self.name

    @property
    def shown(self) -> Path | None:
        """The weights that stand for the run."""
        return self.recommended or self.path


def _width(text: str) -> int:
    """Count a terminal's columns."""
    return sum(1 + (unicodedata.east_asian_width(character) in "WF") for character in text)


class Table(pydantic.BaseModel):
    anima_comparison: Literal[1] = 1
    name: str
    runs: list[RunRow]
    notes: list[str] = []
    grid: Path | None = None
    text_file: Path | None = None
    saved_at: float = pydantic.Field(default=0, exclude=True)
    """When its file was written, if it was read from one."""

    @property
    def ranked(self) -> list[RunRow]:
        """The runs that have learned something, the best first."""
        return sorted((row for row in self.runs if row.has_learned), key=lambda row: -(row.overall or 0))

    @property
    def best(self) -> RunRow | None:
        return next(iter(self.ranked), None)

    @property
    def is_sound(self) -> bool:
        """Whether some run has finished, and none has failed. That one diverges is a finding."""
        statuses = {row.status for row in self.runs}
        return FINISHED in statuses and FAILED not in statuses

    @property
    def verdict(self) -> str:
        if ranked := self.ranked:
            best = ranked[0]
            text = "The best run" if self.is_sound else "Of those that finished, the best run"
            text += f" is {best.name}"
            if best.recommended_step:
                text += f" at step {best.recommended_step}"
            text += f", with an overall score of {best.overall:.3f}"
            for second in ranked[1:2]:
                text += f", ahead of {second.name} with {second.overall:.3f}"
            return f"{text}."
        if any(row.overall is not None for row in self.runs):
            return "No run is best, because none has learned the dataset. Try higher learning rates or more steps."
        if any(row.status not in (FINISHED, DIVERGED, FAILED) for row in self.runs):
            return ""
        if any(row.status == FINISHED for row in self.runs):
            return "No run is named the best, because there are no scores. A lower loss does not mean better images."
        return "No run has finished."

    def cells(self) -> list[list[str]]:
        """The headings, and then a row for each run. A column that no run has a value for is left out."""
        keys = list(dict.fromkeys(key for row in self.runs for key in row.settings))
        numbers = [name for name in _NUMBERS if any(getattr(row, name) is not None for row in self.runs)]

        def cells_of(row: RunRow) -> list[str]:
            values = ("-" if (v := getattr(row, name)) is None else format(v, _NUMBERS[name]) for name in numbers)
            status = "learned nothing" if row.has_learned is False else row.status
            settings = (row.settings.get(key, "-") for key in keys)
            return [row.name, "best" if row is self.best else status, *values, *settings]

        return [["run", "status", *(_TITLES.get(name, name) for name in numbers), *keys], *map(cells_of, self.runs)]

    def errors(self) -> list[str]:
        return [f"{row.label} {row.status}: {row.error}" for row in self.runs if row.error]

    def remarks(self) -> list[str]:
        is_scored = any(row.overall is not None for row in self.runs)
        best = f"Keep {self.best.recommended.name}." if self.best and self.best.recommended else ""
        lines = [f"{self.verdict} {best}".strip(), *self.errors(), *self.notes, LIMITS if is_scored else ""]
        return list(filter(None, lines))

    def as_text(self) -> str:
        rows = self.cells()
        widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
        padded = (
            (cell + " " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)) for row in rows
        )
        return "\n".join([*("  ".join(row).rstrip() for row in padded), "", *self.remarks()])

    def as_json(self) -> dict[str, Any]:
        best = self.best
        chosen = {"best": best and best.name, "recommended": best and str(best.recommended), "reason": self.verdict}
        return self.model_dump(mode="json") | chosen
