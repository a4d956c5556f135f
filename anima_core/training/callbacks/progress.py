"""The training's progress bar."""

from __future__ import annotations

from dataclasses import dataclass
from statistics import fmean

from ...base.callbacks import TRAINING_STAGE, Observer
from ...base.errors import duration_of
from ...base.messages import Message, form_of, say
from ...base.notes import Kind, Note
from ..trainer import Trainer
from .base import Callback

_SMOOTHED_STEPS = 50


@dataclass
class ProgressCallback(Callback):
    losses: list[float]
    """Those of the whole run so far."""
    time_left: str = ""

    def on_time_left(self, seconds: float) -> None:
        self.time_left = f", {duration_of(seconds)} left in all"

    def on_train_begin(self, trainer: Trainer) -> None:
        trainer.observer.progress(TRAINING_STAGE, trainer.step, trainer.total_steps)

    def on_step_end(self, trainer: Trainer) -> None:
        status: str = Note(say("skipped: {why}", why="NaN"), Kind.BETWEEN_STEPS)
        if not trainer.last_result.skipped:
            self.losses.append(trainer.last_result.loss)
            status = f"loss {fmean(self.losses[-_SMOOTHED_STEPS:]):.4f}{self.time_left}"
        trainer.observer.progress(TRAINING_STAGE, trainer.step, trainer.total_steps, status)


class BetweenSteps(Callback):
    """An observer that shows validation and previews on the training's own bar."""

    def __init__(self, observer: Observer, trainer: Trainer) -> None:
        self.observer = observer
        self.step = trainer.step
        self.total = trainer.total_steps

    def progress(self, stage: str, done: int, total: int, detail: str = "") -> None:
        doing = Note(Message(stage.lower(), form_of(stage)) + f" {done}/{total}", Kind.BETWEEN_STEPS)
        self.observer.progress(TRAINING_STAGE, self.step, self.total, doing)

    def note(self, message: str) -> None:
        self.observer.note(message)

    def should_stop(self) -> bool:
        return self.observer.should_stop()
