"""A run as a screen shows it. The training thread writes, and any other thread reads and asks."""

from __future__ import annotations

import math
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from ...base.errors import require, require_choice
from ...evaluation.scoring.report import Report
from ..checkpoints.log import LOG_SUFFIX, read_log
from ..checkpoints.run_files import best_path
from ..checkpoints.run_record import FAILED, FINISHED, PAUSED, STOPPED, TRAINING, record_of
from ..checkpoints.saved import lineage, previews_of_run
from ..checkpoints.scores import report_of
from ..checkpoints.verdict import best_step, is_worse, verdict
from ..memory.planner import HEADING
from .base import PREVIEW, REQUESTS, Callback, RunStart
from .curve import MAX_POINTS, Curve

PAUSE = "pause"
PREPARING = "preparing"
_GAPS_FOR_SPEED, _GAPS_FOR_TIME_LEFT, _MAX_NOTES = 50, 1000, 50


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
        self._changed, self._clock, self._lock = changed, clock, threading.RLock()
        self.state, self.outset = PREPARING, RunStart(Path(), 0, 0, 0, ())
        self._curve, self._validation = Curve(), dict[int, float]()
        self._previews: dict[int, dict[int, Path]] = {}
        self._prompts: dict[int, list[str]] = {}
        self._drawn, self._step, self._plan, self._doing = 0, 0, "", ""
        self._rate: float | None = None
        self.report: Report | None = None
        """The checkpoints' latest scores."""
        self._notes: deque[str] = deque(maxlen=_MAX_NOTES)
        self._gaps: deque[float] = deque(maxlen=_GAPS_FOR_TIME_LEFT)
        self._last_step_at: float | None = None
        self._asked, self._taken = set[str](), set[str]()

    @property
    def is_running(self) -> bool:
        return self.state in (PREPARING, TRAINING)

    def recall(self, result: Path, identity: str | None = None, last_step: float = math.inf) -> None:
        """Load the run's progress from its record, its log and its previews on disk."""
        entries = [entry for entry in read_log(result.with_suffix(LOG_SUFFIX)) if entry["step"] <= last_step]
        previews, records = list(previews_of_run(result, identity)), {r.stem: record_of(r) for r in lineage(result)}
        report = report_of(result)
        with self._lock:
            self.report = report
            for entry in entries:
                self._add(entry["step"], entry)
            for step, index, path in previews:
                if entries and step <= self._step:  # others are left from a run that was killed
                    self._previews.setdefault(step, {})[index] = path
                    drawer = records.get(path.name.rpartition("-step")[0])
                    self._prompts[step] = drawer.prompts_at(step) if drawer else []
            self._drawn += 1
            self.outset = self.outset._replace(result=result)
            if record := records[result.stem]:
                self.outset = self.outset._replace(total=record.planned_steps, steps_per_epoch=record.steps_per_epoch)

    def recall_ended(self, result: Path) -> None:
        """Load a run that is not training here. A resumable one is shown at the step that it would resume from."""
        record = record_of(result)
        if not (record and record.identity):
            self.recall(result)
            return self.end(FINISHED if result.exists() else STOPPED)
        state = FINISHED if record.owns(record.saved) else STOPPED if record.status == TRAINING else record.status
        self.recall(result, last_step=record.resumes_at() if state in (PAUSED, STOPPED) else math.inf)
        notes = []
        if state == FINISHED:
            best = next((path.name for path in map(best_path, lineage(result)) if path.exists()), "")
            notes += [f"Finished early, at step {self._step} of {self.outset.total}."] * (
                self._step < self.outset.total
            )
            notes += [verdict(self._validation, best)]
            notes += [f"{record.saved.name} has been moved or deleted."] * (not record.saved.exists())
        elif state != FAILED and (reached := record.last_step()) > self._step:
            notes += [f"It had reached step {reached}, and goes on from step {self._step}, where it last saved."]
        self._notes.extend(filter(None, notes))
        return self.end(state)

    def _add(self, step: int, values: Mapping[str, Any]) -> None:
        self._step, self._rate = max(self._step, step), values.get("learning_rate", self._rate)
        if isinstance(values.get("loss"), float):
            self._curve.add(step, values["loss"])
        if isinstance(values.get("validation_loss"), float):
            self._validation[step] = values["validation_loss"]

    def progress(self, stage: str, done: int, total: int, detail: str = "") -> None:
        is_a_step = stage == "Training" and (not detail or detail.startswith("loss"))
        self._doing = "" if is_a_step else detail if stage == "Training" else f"{stage} {done}/{total}"
        self._changed()

    def note(self, message: str) -> None:
        with self._lock:
            if message != f"{HEADING}{self._plan}":
                self._notes.append(message)
        self._changed()

    def should_stop(self) -> bool:
        return PAUSE in self._asked

    def on_log(self, step: int, values: Mapping[str, float]) -> None:
        with self._lock:
            self._add(step, values)
            if "learning_rate" in values:
                before, self._last_step_at = self._last_step_at, self._clock()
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

    def on_run_start(self, start: RunStart) -> None:
        self.recall(start.result, identity=start.identity)
        with self._lock:
            self.state, self.outset, self._step = TRAINING, start, start.step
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
                self._notes.append(f"Saved {path.name}.")
        self._changed()

    def ask(self, request: str) -> None:
        """Make a request. Asking again before it is done counts once."""
        require_choice("The request", request, (*REQUESTS, PAUSE))
        with self._lock:
            require(self.is_running, "This run is not training now. Press Run to start it.")
            require(request == PAUSE or self.state == TRAINING, "This run has not reached its first step yet.")
            require(request != PREVIEW or bool(self.outset.prompts), "This run has no prompts for previews.")
            self._asked.add(request)
        self._changed()

    def end(self, state: str) -> None:
        with self._lock:
            self.state, self._doing = state, ""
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
        """The speed leaves out what happens between steps, and the time left includes it."""
        if self.state != TRAINING or not self._gaps:
            return {"seconds_per_step": None, "seconds_left": None}
        return {
            "seconds_per_step": statistics.median(islice(reversed(self._gaps), _GAPS_FOR_SPEED)),
            "seconds_left": statistics.fmean(self._gaps) * (self.outset.total - self._step),
        }

    def snapshot(self) -> dict[str, Any]:
        """All that a panel shows, as JSON of a bounded size. `drawn` changes whenever `previews` does."""
        with self._lock:
            outset, validation = self.outset, list(self._validation.items())
            lowest, is_harmful = best_step(self._validation), is_worse(self._validation)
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
                "doing": self._doing,
                "plan": self._plan,
                "loss": [[step, _short(loss), _short(smoothed)] for step, loss, smoothed in self._curve.points()],
                "validation": [[step, _short(loss)] for step, loss in sorted(shown)],
                "best_step": None if is_harmful else lowest,
                "is_worse": is_harmful and self.state == FINISHED,
                "scores": _shown(self.report) if self.report else None,
                "prompts": [prompt.prompt for prompt in outset.prompts],
                "drawn": self._drawn,
                "asked": sorted(self._asked),
                "notes": list(self._notes),
            }
