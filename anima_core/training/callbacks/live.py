"""A run as a screen shows it. The training thread writes, and any other thread reads and asks."""

from __future__ import annotations

import math
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from ...base.callbacks import TRAINING_STAGE
from ...base.errors import require, require_choice
from ...base.messages import say
from ...base.notes import Kind, as_note
from ...evaluation.scoring.report import Report
from ...runs.files import best_path
from ...runs.folder import RunFolder
from ...runs.log import read_log
from ...runs.record import FINISHED, PAUSED, STOPPED, TRAINING, record_of
from ...runs.validation import best_step, is_worse, verdict
from .base import PREVIEW, REQUESTS, Callback, RunStart, Tried
from .curve import MAX_POINTS, Curve

PAUSE = "pause"
TRY = "try"
PREPARING = "preparing"
_GAPS_FOR_SPEED = 50
_MAX_NOTES = 50


def _short(value: float) -> float:
    return float(f"{value:.5g}")


def _shown(report: Report) -> dict[str, Any]:
    """`Report.as_json`, with files' names in place of their paths."""
    checkpoints = [one.as_json() | {"path": one.path.name} for one in report.checkpoints]
    names = {"recommended": report.recommended.name, "sheet": report.sheet.name if report.sheet else None}
    return report.as_json() | names | {"checkpoints": checkpoints}


class LiveRun(Callback):
    """A callback that collects what a panel shows. `changed` is called from whichever thread made the change."""

    def __init__(self, changed: Callable[[], None] = lambda: None, clock: Callable[[], float] = time.monotonic) -> None:
        self._changed = changed
        self._clock = clock
        self._lock = threading.RLock()
        self.state = PREPARING
        self.outset = RunStart(Path(), 0, 0, 0, ())
        self._curve = Curve()
        self._validation = dict[int, float]()
        self._previews: dict[int, dict[int, Path]] = {}
        self._prompts: dict[int, list[str]] = {}
        self._drawn = 0
        self._step = 0
        self._plan = ""
        self._doing = ""
        self._rate: float | None = None
        self.report: Report | None = None
        """The checkpoints' latest scores."""
        self._notes: deque[str] = deque(maxlen=_MAX_NOTES)
        self._gaps: deque[float] = deque(maxlen=_GAPS_FOR_SPEED)
        self._seconds_left: float | None = None
        self._stage = ""
        self._last_step_at: float | None = None
        self._asked = set[str]()
        self._taken = set[str]()
        self._to_try = "", 0
        self._tries = 0
        self.tried: Tried | None = None
        self._continuable = ""

    @property
    def is_running(self) -> bool:
        return self.state in (PREPARING, TRAINING)

    def recall(self, run: RunFolder, last_step: float = math.inf) -> None:
        """Show this run alone, with its progress from its record, its log and its previews on disk."""
        entries = [entry for entry in read_log(run.log) if entry["step"] <= last_step]
        previews = list(run.previews())
        records = {result.stem: record_of(result) for result, _ in run.lineage}
        report = run.report()
        with self._lock:
            self.report = report
            self._curve = Curve()
            self._validation = {}
            self._previews = {}
            self._step = 0
            self._last_step_at = None
            for entry in entries:
                self._add(entry["step"], entry)
            for step, index, path in previews:
                if entries and step <= self._step:  # others are left from a run that was killed
                    self._previews.setdefault(step, {})[index] = path
                    drawer = records.get(path.name.rpartition("-step")[0])
                    self._prompts[step] = drawer.prompts_at(step) if drawer else []
            self._drawn += 1
            self.outset = self.outset._replace(result=run.result)
            if record := run.record:
                self.outset = self.outset._replace(total=record.planned_steps, steps_per_epoch=record.steps_per_epoch)

    def recall_ended(self, run: RunFolder) -> None:
        """Load a run that is not training here. A resumable one is shown at the step that it would resume from."""
        record = run.record
        status = run.status
        if not (record and record.identity):
            self.recall(run)
        elif status in (PAUSED, STOPPED):
            self.recall(run, last_step=record.resumes_at())
            if (reached := record.last_step()) > self._step:
                self.note(
                    say(
                        "It had reached step {reached}, and goes on from step {step}, where it last saved.",
                        reached=reached,
                        step=self._step,
                    )
                )
        else:
            self.recall(run)
            if status == FINISHED:
                self._note_ending(run)
        self.end(status)

    def _note_ending(self, run: RunFolder) -> None:
        if self._step < self.outset.total:
            self.note(say("Finished early, at step {step} of {total}.", step=self._step, total=self.outset.total))
        best = next((path.name for result, _ in run.lineage if (path := best_path(result)).exists()), "")
        if text := verdict(self._validation, best):
            self.note(text)
        if not run.final.exists():
            self.note(say("{name} has been moved or deleted.", name=run.final.name))

    def _add(self, step: int, values: Mapping[str, Any]) -> None:
        self._step, self._rate = max(self._step, step), values.get("learning_rate", self._rate)
        if isinstance(values.get("loss"), float):
            self._curve.add(step, values["loss"])
        if isinstance(values.get("validation_loss"), float):
            self._validation[step] = values["validation_loss"]

    def progress(self, stage: str, done: int, total: int, detail: str = "") -> None:
        if stage != TRAINING_STAGE:
            self._doing = stage + f" {done}/{total}"
        else:
            self._doing = detail if as_note(detail).kind is Kind.BETWEEN_STEPS else ""
        self._changed()

    def note(self, message: str) -> None:
        with self._lock:
            note = as_note(message)
            if note.kind is Kind.DATA_CHANGED:
                (self._continuable,) = note.keys
                self._notes.append(note.cause)
            elif note.kind is not Kind.MEMORY_PLAN:  # `on_plan` has that
                self._notes.append(message)
        self._changed()

    def should_stop(self) -> bool:
        return PAUSE in self._asked

    def on_log(self, step: int, values: Mapping[str, float]) -> None:
        with self._lock:
            self._add(step, values)
            if "learning_rate" in values:
                before = self._last_step_at
                self._last_step_at = self._clock()
                if before is not None:
                    self._gaps.append(self._last_step_at - before)
        self._changed()

    def on_preview(self, step: int, index: int, path: Path) -> None:
        with self._lock:
            self._previews.setdefault(step, {})[index] = path
            self._prompts[step] = [prompt.prompt for prompt in self.outset.prompts]
            self._drawn += 1
        self._changed()

    def on_scores(self, step: int, report: Report) -> None:
        self.report = report
        self._changed()

    def on_plan(self, description: str) -> None:
        self._plan = description

    def on_stage(self, stage: str) -> None:
        """Between its runs, a job can only be paused."""
        with self._lock:
            self._stage = stage
            self._doing = ""
            self.state = PREPARING
            self._asked &= {PAUSE}
            self._taken.clear()
        self._changed()

    def on_time_left(self, seconds: float) -> None:
        self._seconds_left = seconds

    def on_run_start(self, start: RunStart) -> None:
        self.recall(RunFolder(start.result))
        with self._lock:
            self.state = TRAINING
            self.outset = start
            self._step = start.step
        self._changed()

    def requests(self) -> Collection[str]:
        with self._lock:
            new = (self._asked - self._taken) & set(REQUESTS)
            self._taken |= new
            return new

    def on_request_done(self, request: str, path: Path | None) -> None:
        with self._lock:
            self._asked.discard(request)
            self._taken.discard(request)
            if path:
                self._notes.append(say("Saved {name}.", name=path.name))
        self._changed()

    def ask(self, request: str) -> None:
        """Make a request. Asking again before it is done counts once."""
        require_choice("The request", request, (*REQUESTS, PAUSE))
        with self._lock:
            require(self.is_running, say("This run is not training now. Press Run to start it."))
            require(request == PAUSE or self.state == TRAINING, say("This run has not reached its first step yet."))
            require(request != PREVIEW or bool(self.outset.prompts), say("This run has no prompts for previews."))
            self._asked.add(request)
        self._changed()

    def ask_to_try(self, prompt: str, seed: int) -> None:
        require(bool(prompt.strip()), say("Type a prompt to try."))
        with self._lock:
            require(self.state == TRAINING, say("A prompt can be tried only while the run takes its steps."))
            self._to_try = prompt.strip(), seed
            self._asked.add(TRY)
        self._changed()

    def prompt_to_try(self) -> tuple[str, int] | None:
        return self._to_try if TRY in self._asked else None

    def on_tried(self, tried: Tried) -> None:
        with self._lock:
            self.tried = tried
            self._tries += 1
            if tried[:2] == self._to_try:
                self._asked.discard(TRY)
        self._changed()

    def _tried_view(self) -> dict[str, Any] | None:
        tried = self.tried
        return tried._asdict() | {"images": len(tried.images), "number": self._tries} if tried else None

    def end(self, state: str) -> None:
        with self._lock:
            self.state = state
            self._doing = ""
            self._asked.clear()
        self._changed()

    def previews(self) -> dict[int, dict[int, Path]]:
        """The previews' files by step, and then by the prompt's index."""
        with self._lock:
            return {step: dict(sorted(self._previews[step].items())) for step in sorted(self._previews)}

    def prompts_at(self, step: int) -> list[str]:
        """The prompts of this step's previews, as far as they are known."""
        return self._prompts.get(step, [])

    def summary(self) -> dict[str, Any]:
        """Its row in a list of runs."""
        view = self.snapshot()
        validation = min((loss for step, loss in view["validation"] if step), default=None)
        scores = {"loss": view["loss"][-1][2] if view["loss"] else None, "validation": validation}
        return {key: view[key] for key in ("name", "state", "step", "total", "is_worse")} | scores

    def _pace(self) -> dict[str, float | None]:
        """The speed leaves out what happens between steps."""
        is_training = self.state == TRAINING
        return {
            "seconds_per_step": statistics.median(self._gaps) if is_training and self._gaps else None,
            "seconds_left": self._seconds_left if is_training else None,
        }

    def snapshot(self) -> dict[str, Any]:
        """All that a panel shows, as JSON of a bounded size. `drawn` changes whenever `previews` does."""
        with self._lock:
            outset = self.outset
            validation = list(self._validation.items())
            lowest = best_step(self._validation)
            is_harmful = is_worse(self._validation)
            best = (lowest, self._validation[lowest]) if lowest else None
            shown = {*validation[:: len(validation) // MAX_POINTS + 1], *validation[-1:], *filter(None, [best])}
            return {
                "state": self.state,
                "name": outset.result.stem,
                "step": self._step,
                "total": outset.total,
                "steps_per_epoch": outset.steps_per_epoch,
                "learning_rate": self._rate,
                **self._pace(),
                "stage": self._stage,
                "doing": self._doing,
                "plan": self._plan,
                "loss": [[step, _short(loss), _short(smoothed)] for step, loss, smoothed in self._curve.points()],
                "validation": [[step, _short(loss)] for step, loss in sorted(shown)],
                "best_step": None if is_harmful else lowest,
                "is_worse": is_harmful and self.state == FINISHED,
                "scores": _shown(self.report) if self.report else None,
                "prompts": [prompt.prompt for prompt in outset.prompts],
                "drawn": self._drawn,
                "tried": self._tried_view(),
                "continuable": self._continuable,
                "asked": sorted(self._asked),
                "notes": list(self._notes),
            }
