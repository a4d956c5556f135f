"""One stretch of a run, from its state to its result or to a stop, with all that happens between the steps."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..base.callbacks import Observer
from ..base.errors import AnimaError, Cancelled, cleaning_up, first_line
from ..base.files import delete, sweep
from ..data.cache.building import CachedDataset
from ..families.contract import Family
from ..runtime.memory import release_frames
from ..runtime.upcasting import upcast
from ..weights.metadata import ASKED_KEY, PLANNED_KEY, VALIDATION_KEY
from .callbacks.previews import Previewer
from .callbacks.steering import FINISH, PREVIEW, SAVE, Steering
from .callbacks.trackers import Watcher
from .callbacks.validation import Validator
from .checkpoints.log import Record, ValidationRecord, read_log
from .checkpoints.output_paths import TO_GO_ON
from .checkpoints.results import Results
from .checkpoints.run_files import best_path, checkpoint_path
from .checkpoints.state import TrainingState, save_state
from .checkpoints.verdict import is_worse, validation_losses, verdict
from .distributed.context import SINGLE_PROCESS, DistributedContext, DistributedObserver
from .loop import Diverged, training_steps
from .memory.planner import Planner

_STATE_SECONDS, _TRAINING_PER_SAVING = 300, 20
_SMOOTHED_STEPS = 50


@dataclass(frozen=True)
class _Aside:
    """Shows the work between two steps on the training's own bar."""

    observer: Observer
    step: int
    total: int

    def progress(self, stage: str, done: int, total: int, detail: str = "") -> None:
        self.observer.progress("Training", self.step, self.total, f"{stage.lower()} {done}/{total}")

    def note(self, message: str) -> None:
        self.observer.note(message)

    def should_stop(self) -> bool:
        return self.observer.should_stop()


@dataclass
class Session:
    family: Family[Any]
    model: nn.Module
    dtype: torch.dtype
    data: CachedDataset
    results: Results
    validator: Validator
    previewer: Previewer | None
    standing: TrainingState
    losses: list[float]
    log: Callable[[Record], object] | None
    watchers: Sequence[Watcher]
    observer: DistributedObserver
    planner: Planner | None = None
    _complaints: set[str] = field(default_factory=set)
    steering: Steering | None = None
    ends_at: int | None = None
    """The step at which it is finished early."""

    def __post_init__(self) -> None:
        self.stepper, self.plan, self.team = self.results.stepper, self.results.plan, self.observer.team
        self.settings, self.total = self.plan.settings, self.plan.total_steps()
        self.state_path, self.is_own = self.results.record.state, self.results.record.owns
        self.saved_step, self.save_seconds, self.saved_at = self.stepper.steps, 0.0, time.monotonic()
        self.good_step, self.is_pruned = self.stepper.steps, False
        self.asked_step, self.previewed_step = -1, -1
        if self.standing.pictures != self.validator.key:
            self.standing = TrainingState(self.validator.key)

    def run(self) -> Path:
        start = self.stepper.steps
        steps: Any = training_steps(
            self.family, self.model, self.stepper, self.data, self.settings, self.observer, start, self.planner
        )
        try:
            self.observer.progress("Training", start, self.total)
            self._between_steps(is_first=True)
            with closing(steps):
                while self.stepper.steps != self.ends_at and (record := next(steps, None)):
                    if record.loss is not None:
                        self._after_good_step(record.loss)
                    self._record(record)
                    self.observer.progress("Training", record.step, self.total, self._status(record.loss is None))
                    self._between_steps()
                    self._meet_requests()
            if self.settings.saving.keep_state or self.previewer:  # the last previews are drawn again from it
                with self._not_fatal():
                    self._save_state(self.team)
            early = {PLANNED_KEY: str(self.total)} if self.ends_at else {}
            result = self.results.save_result(self.observer, self._validated() | early)
        except BaseException as error:
            with cleaning_up("Saving the stopped run"):
                self._keep(error)
            raise
        self._finish()
        return result

    def _after_good_step(self, loss: float) -> None:
        """Only now is it known that the last checkpoint's weights work, so only now may older ones go."""
        self.losses.append(loss)
        if self.team.is_main_process and not self.is_pruned:
            self.results.prune(self.stepper.steps - 1)
        self.good_step, self.is_pruned = self.stepper.steps, True

    def _status(self, is_skipped: bool) -> str:
        recent = self.losses[-_SMOOTHED_STEPS:]
        return "skipped: NaN" if is_skipped else f"loss {sum(recent) / len(recent):.4f}"

    def _record(self, record: Record) -> None:
        if self.log:
            self.log(record)
        values = {k: v for k, v in record._asdict().items() if k not in ("step", "epoch") and v is not None}
        for watcher in self.watchers:
            watcher.numbers(record.step, values)

    @contextmanager
    def _not_fatal(self) -> Iterator[None]:
        """A full disk may have room again by the morning, and a stopped run would have lost the night."""
        try:
            yield
        except AnimaError as error:
            if str(error) not in self._complaints:
                self._complaints.add(str(error))
                self.observer.note(f"Saving failed at step {self.stepper.steps}, and the run goes on. {error}")

    def _between_steps(self, is_first: bool = False) -> None:
        """A resumed run makes up here for what its stop cut short. The last step's files are `run`'s."""
        step, per_epoch, settings = self.stepper.steps, self.plan.per_epoch, self.settings
        if step > self.good_step + 1 and step < self.total:  # the weights may be ruined, and the files are not
            return
        is_checkpoint = step < self.total and settings.saving.is_due(step, per_epoch)
        if is_checkpoint or step in (0, self.total) or settings.validation.is_due(step, per_epoch):
            self._validate()
        if step in (self.total, self.ends_at):
            return
        if is_checkpoint:
            with self._not_fatal():
                self._checkpoint(self.team, is_first)
        minutes = settings.saving.state_minutes
        wait = minutes * 60 if minutes else max(_STATE_SECONDS, _TRAINING_PER_SAVING * self.save_seconds)
        if step == self.good_step and self.team.any(is_checkpoint or time.monotonic() - self.saved_at >= wait):
            with self._not_fatal():
                self._save_state(self.team)
        if settings.previews.is_due(step, per_epoch) or (step == 0 and settings.previews.at_start):
            self._preview(is_first and step > 0)

    def _meet_requests(self) -> None:
        """Only after a step that worked, so that nothing is saved of weights that may be ruined."""
        step, steering = self.stepper.steps, self.steering
        if not steering or step != self.good_step or step == self.total:
            return
        requests, met = (
            self.team.broadcast(steering.requests),
            steering.met if self.team.is_main_process else lambda *_: None,
        )
        if SAVE in requests:
            self._validate()
            self.asked_step, path = step, None
            self._complaints.clear()  # whoever asks must hear of a failure again
            with self._not_fatal():
                path = self._checkpoint(self.team)
                self._save_state(self.team)
            met(SAVE, path)
        if PREVIEW in requests:
            self._preview()
            met(PREVIEW, None)
        if FINISH in requests:
            self._validate()
            self.ends_at = step

    @contextmanager
    def _showing_result(self) -> Iterator[None]:
        self.results.trainable.begin(())
        with self.stepper.updater.showing_result():
            yield

    def _validate(self) -> None:
        step, standing = self.stepper.steps, self.standing
        if not self.validator.batches or standing.last_step >= step:
            return
        device, aside = self.stepper.parameters[0].device, _Aside(self.observer, step, self.total)
        with self._showing_result(), upcast(device, self.dtype):
            loss = self.validator.loss(self.family, self.model, self.stepper.engine, device, self.dtype, aside)
        if step and math.isfinite(loss) and (standing.best_loss is None or loss < standing.best_loss):
            with self._not_fatal():
                path = self.results.save(best_path(self.results.result), self.team, {VALIDATION_KEY: repr(loss)})
                standing.best_step, standing.best_loss, standing.best_file = step, loss, path.name
        standing.last_step, standing.last_loss = step, loss if math.isfinite(loss) else None
        self._record(ValidationRecord(step, self.plan.epoch_of(step), standing.last_loss))

    def _validated(self) -> dict[str, str]:
        is_current = self.standing.last_step == self.stepper.steps and self.standing.last_loss is not None
        return {VALIDATION_KEY: repr(self.standing.last_loss)} if is_current else {}

    def _checkpoint(self, team: DistributedContext, only_if_missing: bool = False) -> Path:
        path = checkpoint_path(self.results.result, self.stepper.steps)
        if not (only_if_missing and team.broadcast(lambda: self.is_own(path))):
            asked = {ASKED_KEY: "true"} if self.asked_step == self.stepper.steps else {}
            path = self.results.save(path, team, self._validated() | asked)
        self.is_pruned = False
        return path

    def _save_state(self, team: DistributedContext) -> None:
        if self.stepper.steps == self.saved_step or not self.stepper.updater.updates:
            return
        started, trainable = time.monotonic(), self.results.trainable
        named = dict(zip(trainable.rates, trainable.parameters(), strict=True))
        try:
            if team.is_main_process:
                sweep(self.state_path.parent)
            save_state(self.state_path, self.stepper, named, self.standing, self.results.marks, team, self.is_own)
            self.saved_step = self.stepper.steps
        finally:
            self.saved_at, self.save_seconds = time.monotonic(), time.monotonic() - started

    def _preview(self, only_if_missing: bool = False) -> None:
        previewer, step = self.previewer, self.stepper.steps
        if not previewer or self.previewed_step == step:
            return
        if only_if_missing and self.team.broadcast(lambda: all(map(Path.exists, previewer.paths(step)))):
            return
        self.previewed_step = step
        if self.team.is_main_process or self.stepper.engine.shards:
            with self._showing_result():
                aside = _Aside(self.observer.unsynced(), step, self.total)
                for index, path in previewer.draw(step, aside):
                    for watcher in self.watchers:
                        watcher.picture(step, index, path)

    def _finish(self) -> None:
        standing, steps = self.standing, self.stepper.steps
        skipped = steps - self.stepper.updater.updates
        if self.team.is_main_process and not self.is_pruned:
            with cleaning_up("Deleting old checkpoints"):
                self.results.prune(steps)
        if self.ends_at:
            further = f" {TO_GO_ON}" * self.settings.saving.keep_state
            self.observer.note(f"Finished early, at step {steps} of {self.total}.{further}")
        if skipped:
            self.observer.note(f"{skipped} of {steps} steps were skipped, because their loss was not finite.")
        if is_worse(losses := validation_losses(read_log(self.results.record.log))):
            self.observer.note(verdict(losses, ""))
        elif standing.best_loss is not None:
            self.observer.note(verdict({standing.best_step: standing.best_loss}, standing.best_file))
        try:
            self._preview()
        except Exception as error:  # the result is saved, and only a stop may keep it from being returned
            if isinstance(error, Cancelled):
                raise
            self.observer.note(f"The last preview was left out: {first_line(error)}.")
        if self.team.is_main_process and not self.settings.saving.keep_state:
            delete(self.state_path, self.is_own)

    def _keep(self, error: BaseException) -> None:
        """Save a stopped run, without hiding the reason for the stop."""
        release_frames(error)
        self.stepper.clear()
        step, is_agreed = self.stepper.steps, isinstance(error, Cancelled | Diverged)
        team = self.team if is_agreed else SINGLE_PROCESS
        if not (self.team.is_main_process or is_agreed) or not (self.stepper.updater.updates or self.saved_step):
            return
        fallback = (
            f"Started again, it goes on from {f'step {self.saved_step}' if self.saved_step else 'the beginning'}."
        )
        if self.stepper.is_torn or (self.stepper.engine.shards and not is_agreed):
            self.observer.note(f"Stopped in the middle of step {step + 1}, where no state can be saved. {fallback}")
            return
        try:
            if not isinstance(error, Diverged):
                self._save_state(team)
                fallback = f"Start the same run again to resume it from step {step}."
            checkpoint = self._checkpoint(team, only_if_missing=True)
            self.observer.note(f"Stopped early. {fallback} The weights so far are in {checkpoint}.")
        except (AnimaError, RuntimeError, MemoryError) as failure:
            self.observer.note(f"Stopped early, and saving failed: {failure} {fallback}")
