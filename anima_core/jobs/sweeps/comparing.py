"""Comparing finished runs in one table and one grid. The caller supplies the sampling, since it holds the models."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, Protocol

from PIL import Image
from torch import Tensor

from ...base.callbacks import Observer, stop_if_asked
from ...base.errors import AnimaError, require
from ...base.values import AUTO
from ...data.media.clips import USUAL_FRAMES
from ...data.sources.dataset import Dataset
from ...data.sources.triggers import replace_trigger, triggers_of
from ...evaluation.preview_prompts import shaped
from ...evaluation.prompts import Prompt
from ...evaluation.runs_grid import RunsGrid
from ...evaluation.scoring.probes import CAPTION, SETTING, UNRELATED, suite_for
from ...evaluation.scoring.report import CURVES, Report
from ...evaluation.settings import EvaluationSettings
from ...evaluation.table import FINISHED, RunRow, Table
from ...evaluation.table_files import write_grid, write_json, write_text
from ...families.contract import Family
from ...interop.tries import MAX_RUNS
from ...training.checkpoints.log import LOG_SUFFIX, losses_in, read_log
from ...training.checkpoints.run_files import metadata_of, steps_in
from ...training.checkpoints.verdict import validation_losses
from ...training.run import Run
from ..comparing import fitted_prompts
from ..evaluating import embedder_for
from .differences import differences

MAX_PROMPTS = 12
_BUILT_IN_ROWS = {SETTING: 2, CAPTION: 1, UNRELATED: 2}


class ComparedRun(NamedTuple):
    row: RunRow
    dataset: Dataset | None
    run: Run | None = None
    """For a `Studio` that loads the models from files."""


class NotingOnce:
    """An observer for work that is repeated for each run, and would repeat its notes."""

    def __init__(self, observer: Observer) -> None:
        self.progress, self.should_stop, self._observer = observer.progress, observer.should_stop, observer
        self._said: set[str] = set()

    def note(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self._observer.note(message)


class Studio(Protocol):
    def score(self, compared: ComparedRun, dataset: Dataset, settings: EvaluationSettings) -> Report:
        """Score the run's checkpoints against this dataset, which may be another run's."""

    def draw(
        self, compared: ComparedRun, weights: Path | None, prompts: Sequence[Prompt], dataset: Dataset | None
    ) -> Iterator[Tensor]:
        """Give each prompt's `[3, frames, H, W]` pixels, for these weights or else for the run's base model."""


def finished_row(result: Path, settings: Mapping[str, str]) -> RunRow:
    """Fill in what a run's own files say."""
    entries = read_log(result.with_suffix(LOG_SUFFIX))
    losses, validated, settings = losses_in(entries), validation_losses(entries), dict(settings)
    rates = [entry["learning_rate"] for entry in entries if isinstance(entry.get("learning_rate"), float)]
    if rates and settings.get("learning_rate", "").lower() == AUTO:
        settings["learning_rate"] = f"{AUTO} ({max(rates):.2g})"
    return RunRow(
        name=result.stem,
        settings=settings,
        status=FINISHED,
        path=result,
        steps=steps_in(metadata_of(result)) or None,
        loss=fmean(losses[-math.ceil(len(losses) / 10) :]) if losses else None,
        validation_loss=validated[max(validated)] if validated else None,
    )


def finished_rows(results: Sequence[Path]) -> list[RunRow]:
    """Check that these are the results of different runs, and find the settings in which they differ."""
    for index, result in enumerate(results):
        require(result.is_file(), f"{result.stem} has not finished: there is no {result}. Train it to the end first.")
        require(not any(map(result.samefile, results[:index])), f"{result.stem} is named twice.")
    require(len(results) > 1, "Name two runs or more.")
    require(len(results) <= MAX_RUNS, f"That is {len(results)} runs, and the limit is {MAX_RUNS}.")
    return list(map(finished_row, results, differences(results)))


def _words(dataset: Dataset | None) -> list[str]:
    return [trigger.word for trigger in triggers_of(dataset)] if dataset else []


def _enter_scores(row: RunRow, report: Report) -> None:
    row.recommended, row.recommended_step = report.recommended, report.best.step or None
    row.has_learned = report.has_learned
    for name in CURVES:
        setattr(row, name, getattr(report.best.scores, name))


@dataclass
class RunComparison:
    """The first run's dataset gives all runs their prompts and seeds. Only the trigger word is each run's own."""

    name: str
    compared_runs: Sequence[ComparedRun]
    family: Family[Any]
    evaluation: EvaluationSettings
    prompts: Sequence[Prompt]
    """The grid's. Without any, it shows some of those that are scored."""
    studio: Studio
    observer: Observer
    cell_size: int = 512

    def __post_init__(self) -> None:
        self.table = Table(name=self.name, runs=[compared.row for compared in self.compared_runs])
        self.frames: list[Image.Image] = []
        """The grid, with one image for each frame of its clips."""
        self._finished = [compared for compared in self.compared_runs if compared.row.path]
        self._dataset = next((compared.dataset for compared in self.compared_runs if compared.dataset), None)

    def _note(self, message: str) -> None:
        if message not in self.table.notes:
            self.table.notes.append(message)

    @contextmanager
    def _or_without(self, missing: str) -> Iterator[None]:
        """The runs took hours, so what cannot be had costs a note, and not the rest."""
        try:
            yield
        except AnimaError as error:
            self._note(f"{missing} {' '.join(str(error).split())}")

    def _own_triggers(self, compared: ComparedRun) -> dict[str, str]:
        """Map the first run's trigger words to this one's, where they differ."""
        first, own = _words(self._dataset), _words(compared.dataset)
        return {} if set(first) == set(own) else {a: b for a, b in zip(first, own, strict=False) if a != b}

    def _score(self) -> None:
        if not (dataset := self._dataset):
            raise AnimaError("They need the dataset that the runs were trained on.")
        embedder_for(self.evaluation, self.observer)
        size = (
            suite_for(self.family, self.family.prompts, dataset, self.evaluation, lambda message: None).prompts[0].width
        )
        for compared in self._finished:
            stop_if_asked(self.observer)
            own = compared.dataset if self._own_triggers(compared) else None
            if own:
                self._note("Runs with another trigger word are prompted with it, and scored against their own dataset.")
            elif compared.dataset and {i.digest for i in compared.dataset.items} != {i.digest for i in dataset.items}:
                self._note("The runs have different images. All are scored against the first run's.")
            with self._or_without("A run has no scores."):
                _enter_scores(
                    compared.row, self.studio.score(compared, own or dataset, replace(self.evaluation, size=size))
                )

    def _grid_prompts(self) -> list[Prompt]:
        dataset, prompts = self._dataset, list(self.prompts)
        if len(prompts) > MAX_PROMPTS:
            self._note(f"The grid shows the first {MAX_PROMPTS} of the {len(prompts)} prompts.")
        if not dataset:
            require(bool(prompts), "It needs prompts, or the dataset that the runs were trained on.")
            return fitted_prompts(self.family, prompts[:MAX_PROMPTS], USUAL_FRAMES, True, self._note)
        if not prompts:
            rows: dict[tuple[str, str], list[Prompt]] = {}
            for kind, trigger, prompt in suite_for(
                self.family, self.family.prompts, dataset, self.evaluation, lambda message: None
            ).probes:
                rows.setdefault((kind, trigger), []).append(prompt)
            prompts = [prompt for (kind, _), own in rows.items() for prompt in own[: _BUILT_IN_ROWS.get(kind, 1)]]
            if dataset.has_clips:  # scoring draws square stills
                prompts = [replace(prompt, width=0, height=0, frame_count=0) for prompt in prompts]
        return shaped(prompts[:MAX_PROMPTS], self.family, dataset, self._note)

    def _draw(self, stem: Path) -> None:
        prompts = self._grid_prompts()
        grid = RunsGrid(self.table, prompts, len(self._finished), self.cell_size)
        columns = [(self._finished[0], None), *((compared, compared.row.shown) for compared in self._finished)]
        for done, (compared, weights) in enumerate(columns):
            self.observer.progress("Drawing the grid", done, len(columns))
            own = list(prompts)
            for first, word in self._own_triggers(compared).items() if weights else ():
                own = [replace(prompt, prompt=replace_trigger(prompt.prompt, first, word)) for prompt in own]
            with self._or_without(f"The grid lacks {compared.row.label if weights else 'the base model'}."):
                grid.add(compared.row if weights else None, self.studio.draw(compared, weights, own, self._dataset))
        self.observer.progress("Drawing the grid", len(columns), len(columns))
        self.frames = grid.frames()
        with self._or_without("The grid is not saved."):
            self.table.grid = write_grid(stem, *grid.encoded(self.frames, self.family.frame_rate))

    def run(self, stem: Path) -> Table:
        """Score, draw and save. `stem` is the files' path without their suffixes."""
        steps: dict[str, Callable[[], None]] = {"no scores": self._score, "no grid": lambda: self._draw(stem)}
        for missing, step in steps.items() if self._finished else ():
            with self._or_without(f"This comparison has {missing}."):
                step()
        with self._or_without("The table is not saved."):
            self.table.text_file = write_text(stem, self.table)
            write_json(stem, self.table)
        return self.table
