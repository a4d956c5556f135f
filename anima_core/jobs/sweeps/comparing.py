"""Comparing finished runs in one table and one grid."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from PIL import Image

from ...base.callbacks import NotingOnce, Observer, StepCounter, ignore, stop_if_asked
from ...base.errors import AnimaError, require
from ...base.values import AUTO
from ...data.sources.dataset import Dataset
from ...data.sources.triggers import replace_trigger, triggers_of
from ...evaluation.runs_grid import RunsGrid
from ...evaluation.scoring.probes import CAPTION, SETTING, UNRELATED, suite_for
from ...evaluation.scoring.report import Report
from ...evaluation.scoring.scores import CURVES
from ...evaluation.settings import EvaluationSettings, FastSampling
from ...evaluation.table import FINISHED, RunRow, Table
from ...evaluation.table_files import write_grid, write_json, write_text
from ...interop.tries import MAX_RUNS
from ...pipeline.pipeline import Pipeline
from ...pipeline.prompts import Prompt
from ...pipeline.shaping import shaped
from ...runs.files import metadata_of, steps_in
from ...runs.folder import RunFolder
from ...runs.log import losses_in, read_log
from ...runs.validation import validation_losses
from ..evaluating import evaluate
from .differences import differences

MAX_PROMPTS = 12
_BUILT_IN_ROWS = {SETTING: 2, CAPTION: 1, UNRELATED: 2}


class ComparedRun(NamedTuple):
    row: RunRow
    dataset: Dataset | None
    pipeline: Pipeline
    """With its base model."""
    fast: FastSampling = FastSampling()
    """For scoring."""


def finished_row(run: RunFolder, settings: Mapping[str, str]) -> RunRow:
    """Fill in what a run's own files say."""
    entries = read_log(run.log)
    losses = losses_in(entries)
    validated = validation_losses(entries)
    settings = dict(settings)
    rates = [entry["learning_rate"] for entry in entries if isinstance(entry.get("learning_rate"), float)]
    if rates and settings.get("learning_rate", "").lower() == AUTO:
        settings["learning_rate"] = f"{AUTO} ({max(rates):.2g})"
    return RunRow(
        name=run.name,
        settings=settings,
        status=FINISHED,
        path=run.final,
        steps=steps_in(metadata_of(run.final)) or None,
        loss=fmean(losses[-math.ceil(len(losses) / 10) :]) if losses else None,
        validation_loss=validated[max(validated)] if validated else None,
    )


def finished_rows(runs: Sequence[RunFolder]) -> list[RunRow]:
    """Check that these are different, finished runs, and find the settings in which they differ."""
    for index, run in enumerate(runs):
        require(run.is_finished, f"{run.name} has not finished. Train it to the end first.")
        require(run.final.is_file(), f"The result of {run.name} has been moved or deleted: there is no {run.final}.")
        require(not any(run.final.samefile(other.final) for other in runs[:index]), f"{run.name} is named twice.")
    require(len(runs) > 1, "Name two runs or more.")
    require(len(runs) <= MAX_RUNS, f"That is {len(runs)} runs, and the limit is {MAX_RUNS}.")
    return list(map(finished_row, runs, differences(runs)))


def _words(dataset: Dataset | None) -> list[str]:
    return [trigger.word for trigger in triggers_of(dataset)] if dataset else []


def enter_scores(row: RunRow, report: Report) -> None:
    row.recommended = report.recommended
    row.recommended_step = report.best.step or None
    row.has_learned = report.has_learned
    for name in CURVES:
        setattr(row, name, getattr(report.best.scores, name))


@dataclass
class RunComparison:
    """The first run's dataset gives all runs their prompts and seeds. Only the trigger word is each run's own."""

    name: str
    compared_runs: Sequence[ComparedRun]
    evaluation: EvaluationSettings
    prompts: Sequence[Prompt]
    """The grid's. Without any, it shows some of those that are scored."""
    observer: Observer
    cell_size: int = 512

    def __post_init__(self) -> None:
        self.observer = NotingOnce(self.observer)
        self.models = self.compared_runs[0].pipeline.models
        self.family = self.models.family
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
        first = _words(self._dataset)
        own = _words(compared.dataset)
        return {} if set(first) == set(own) else {a: b for a, b in zip(first, own, strict=False) if a != b}

    def _score(self) -> None:
        if not (dataset := self._dataset):
            raise AnimaError("They need the dataset that the runs were trained on.")
        size = suite_for(self.family, self.models.profile, dataset, self.evaluation, ignore).prompts[0].width
        settings = replace(self.evaluation, size=size)
        for compared in self._finished:
            stop_if_asked(self.observer)
            own = compared.dataset if self._own_triggers(compared) else None
            if own:
                self._note("Runs with another trigger word are prompted with it, and scored against their own dataset.")
            elif compared.dataset and {i.digest for i in compared.dataset.items} != {i.digest for i in dataset.items}:
                self._note("The runs have different images. All are scored against the first run's.")
            with self._or_without("A run has no scores."):
                assert compared.row.path
                run = RunFolder(compared.row.path.with_stem(compared.row.name))
                report, _ = evaluate(run, compared.pipeline, own or dataset, settings, compared.fast, self.observer)
                enter_scores(compared.row, report)

    def _grid_prompts(self) -> list[Prompt]:
        dataset = self._dataset
        prompts = list(self.prompts)
        if len(prompts) > MAX_PROMPTS:
            self._note(f"The grid shows the first {MAX_PROMPTS} of the {len(prompts)} prompts.")
        if not prompts:
            if not dataset:
                raise AnimaError("It needs prompts, or the dataset that the runs were trained on.")
            rows: dict[tuple[str, str], list[Prompt]] = {}
            for probe in suite_for(self.family, self.models.profile, dataset, self.evaluation, ignore).probes:
                rows.setdefault((probe.kind, probe.trigger), []).append(probe.prompt)
            prompts = [prompt for (kind, _), own in rows.items() for prompt in own[: _BUILT_IN_ROWS.get(kind, 1)]]
            if dataset.has_clips:  # scoring draws square stills
                prompts = [replace(prompt, width=0, height=0, frame_count=0) for prompt in prompts]
        return shaped(prompts[:MAX_PROMPTS], self.family, dataset, self._note)

    def _draw(self, stem: Path) -> None:
        prompts = self._grid_prompts()
        grid = RunsGrid(self.table, prompts, len(self._finished), self.cell_size)
        columns = [(self._finished[0], None), *((compared, compared.row.shown) for compared in self._finished)]
        counter = StepCounter(self.observer, "Drawing the grid", len(columns) * sum(p.sample_steps for p in prompts))
        for compared, weights in columns:
            pipeline = replace(compared.pipeline, default_image=self._dataset)
            own = prompts
            if weights:
                pipeline = pipeline.with_result(weights)
                for first, word in self._own_triggers(compared).items():
                    own = [replace(prompt, prompt=replace_trigger(prompt.prompt, first, word)) for prompt in own]
            with self._or_without(f"The grid lacks {compared.row.name if weights else 'the base model'}."):
                grid.add(compared.row if weights else None, pipeline.draw(own, counter))
        self.frames = grid.frames()
        with self._or_without("The grid is not saved."):
            self.table.grid = write_grid(stem, *grid.encoded(self.frames, self.family.frame_rate))

    def run(self, stem: Path) -> Table:
        """Score, draw and save. `stem` is the files' path without their suffixes."""
        if self._finished:
            with self._or_without("This comparison has no scores."):
                self._score()
            with self._or_without("This comparison has no grid."):
                self._draw(stem)
        with self._or_without("The table is not saved."):
            self.table.text_file = write_text(stem, self.table)
            write_json(stem, self.table)
        return self.table
