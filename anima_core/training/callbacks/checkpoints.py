"""Saving checkpoints, the training state and the result."""

from __future__ import annotations

import time
from pathlib import Path

from ...base.errors import AnimaError, Cancelled, cleaning_up
from ...base.files import delete
from ...base.messages import say
from ...base.notes import Kind, Note
from ...evaluation.scoring.store import stored_report
from ...runs.files import checkpoint_path
from ...runtime.memory import release_frames
from ...weights.metadata import ASKED_KEY, PLANNED_KEY, VALIDATION_KEY
from ..checkpoints.output_paths import TO_GO_ON
from ..checkpoints.results import Results
from ..checkpoints.state import save_state
from ..distributed.context import SINGLE_PROCESS, DistributedContext
from ..trainer import Diverged, Trainer
from .base import SAVE, Callback

_STATE_SECONDS = 300
_TRAINING_PER_SAVING = 20


def _validation_metadata(trainer: Trainer) -> dict[str, str]:
    is_current = trainer.state.last_step == trainer.step and trainer.state.last_loss is not None
    return {VALIDATION_KEY: repr(trainer.state.last_loss)} if is_current else {}


class CheckpointCallback(Callback):
    def __init__(self, results: Results, draws_at_the_end: bool) -> None:
        self.results = results
        self.record = results.record
        self.settings = results.schedule.settings.saving
        self.draws_at_the_end = draws_at_the_end
        self.is_pruned = False
        self.saved_step = 0
        self.requested_step = -1
        self.saved_at = time.monotonic()
        self.save_seconds = 0.0

    def on_train_begin(self, trainer: Trainer) -> None:
        self.saved_step = trainer.step
        self._save_if_due(trainer, only_if_missing=True)  # a kill may have come before this step's checkpoint

    def on_step_end(self, trainer: Trainer) -> None:
        if trainer.step == trainer.last_good_step:  # the last checkpoint's weights work, so older ones may go
            self._prune(trainer, trainer.step - 1)
        self._save_if_due(trainer)

    def on_request(self, trainer: Trainer, request: str) -> Path | None:
        if request != SAVE:
            return None
        self.requested_step = trainer.step
        path = None
        with self.results.tolerating_failure(trainer, always_say=True):
            path = self._save_checkpoint(trainer, trainer.distributed)
            self._save_state(trainer, trainer.distributed)
        return path

    def on_train_end(self, trainer: Trainer) -> None:
        if self.settings.keep_state or self.draws_at_the_end:  # after a kill, the last images are drawn from it
            with self.results.tolerating_failure(trainer):
                self._save_state(trainer, trainer.distributed)
        early = {PLANNED_KEY: str(trainer.total_steps)} if trainer.stop_at else {}
        self.results.save_result(trainer, _validation_metadata(trainer) | early)

    def on_result_saved(self, trainer: Trainer) -> None:
        with cleaning_up("Deleting old checkpoints"):
            self._prune(trainer, trainer.step)
        if trainer.stop_at:
            further = " " + TO_GO_ON if self.settings.keep_state else ""
            message = say(
                "Finished early, at step {step} of {total_steps}.{further}",
                step=trainer.step,
                total_steps=trainer.total_steps,
                further=further,
            )
            trainer.observer.note(Note(message, Kind.RUN_ENDING))

    def discard_state(self) -> None:
        """For the main process, once the last images are drawn."""
        if not self.settings.keep_state:
            delete(self.record.state, self.record.owns)

    def on_exception(self, trainer: Trainer, error: BaseException) -> None:
        """Save a stopped run. Only a cancel or a divergence reaches all processes at the same point."""
        release_frames(error)
        trainer.zero_grad()
        is_collective = isinstance(error, Cancelled | Diverged)
        note = trainer.observer.note
        if not (trainer.distributed.is_main_process or is_collective) or not (
            trainer.updater.updates or self.saved_step
        ):
            return
        start = say("step {step}", step=self.saved_step) if self.saved_step else say("the beginning")
        outlook = say("Started again, it goes on from {start}.", start=start)
        if trainer.updater.is_mid_update or (trainer.engine.shards and not is_collective):
            note(
                say(
                    "Stopped in the middle of step {step}, where no state can be saved. {outlook}",
                    step=trainer.step + 1,
                    outlook=outlook,
                )
            )
            return
        distributed = trainer.distributed if is_collective else SINGLE_PROCESS
        try:
            if not isinstance(error, Diverged):
                self._save_state(trainer, distributed)
                outlook = say("Start the same run again to resume it from step {step}.", step=trainer.step)
            checkpoint = self._save_checkpoint(trainer, distributed, only_if_missing=True)
            note(
                say(
                    "Stopped early. {outlook} The weights so far are in {checkpoint}.",
                    outlook=outlook,
                    checkpoint=checkpoint,
                )
            )
        except (AnimaError, RuntimeError, MemoryError) as failure:
            note(say("Stopped early, and saving failed: {failure} {outlook}", failure=failure, outlook=outlook))

    def _save_if_due(self, trainer: Trainer, only_if_missing: bool = False) -> None:
        if trainer.may_be_diverging or trainer.step in (trainer.total_steps, trainer.stop_at):
            return
        if is_due := self.settings.is_due(trainer.step, trainer.schedule.per_epoch):
            with self.results.tolerating_failure(trainer):
                self._save_checkpoint(trainer, trainer.distributed, only_if_missing)
        minutes = self.settings.state_minutes
        interval = minutes * 60 if minutes else max(_STATE_SECONDS, _TRAINING_PER_SAVING * self.save_seconds)
        is_due = is_due or time.monotonic() - self.saved_at >= interval
        if trainer.step == trainer.last_good_step and trainer.distributed.any(is_due):
            with self.results.tolerating_failure(trainer):
                self._save_state(trainer, trainer.distributed)

    def _save_checkpoint(
        self, trainer: Trainer, distributed: DistributedContext, only_if_missing: bool = False
    ) -> Path:
        path = checkpoint_path(self.record.result, trainer.step)
        if not (only_if_missing and distributed.broadcast(lambda: self.record.owns(path))):
            requested = {ASKED_KEY: "true"} if self.requested_step == trainer.step else {}
            path = self.results.save(trainer, path, distributed, _validation_metadata(trainer) | requested)
        self.is_pruned = False
        return path

    def _save_state(self, trainer: Trainer, distributed: DistributedContext) -> None:
        if trainer.step == self.saved_step or not trainer.updater.updates:
            return
        started = time.monotonic()
        try:
            save_state(self.record, trainer.state_dict(), self.results.marks, distributed)
            self.saved_step = trainer.step
        finally:
            self.saved_at = time.monotonic()
            self.save_seconds = time.monotonic() - started

    def _prune(self, trainer: Trainer, up_to: int) -> None:
        if trainer.distributed.is_main_process and not self.is_pruned:
            report = stored_report(self.record.result, self.record.id)
            self.results.prune(up_to, spare=report.recommended if report else None)
        self.is_pruned = True
