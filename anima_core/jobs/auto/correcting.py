"""Training until the scores are content: again at another rate, or further while likeness rises.

Each decision follows from stored scores alone, so a job that is started again retraces them, and trains only the rest.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ...base.messages import say
from ...evaluation.scoring.report import Report, Scored
from ...evaluation.scoring.scores import Round, overall_of
from ...families.profile import Profile
from ...runs.files import metadata_of, steps_in
from ...runs.folder import RunFolder
from ...training.callbacks.base import Callback
from ...training.range_test import rate_range
from ...training.settings import TrainSettings
from ...training.trainer import Diverged, Trainer

MAX_RESTARTS = 2
EXTENSION = 0.5
"""The share of its steps by which a run may go on."""
_LEAST_STEPS = 60
"""A shorter run is a trial, whose scores say nothing about its rate."""
_FIRST_CHECKPOINTS = 2
_RUINED = 0.25
_OVERTRAINED = 0.45
_UNTOUCHED = 0.8
"""Shares that a checkpoint's faults leave of its gain."""
_SLOW = 0.15
_RISING = 0.03
"""Gains in likeness."""
_MUCH_LOWER = 1 / 10
_LOWER = 1 / 4
_HIGHER = 6

Train = Callable[[TrainSettings, Callback], RunFolder]


def may_correct(settings: TrainSettings) -> bool:
    return settings.steps >= _LEAST_STEPS and bool(settings.saving.every_steps)


def _routine(report: Report, settings: TrainSettings) -> list[Scored]:
    """Neither Save now nor a pause changes a decision."""
    every = settings.saving.every_steps or settings.steps
    return [one for one in report.history if one.step % every == 0 or one.step == settings.steps]


def _screened(one: Scored, settings: TrainSettings) -> Sequence[Round]:
    """The rounds that it had during training."""
    return one.scores.rounds[: settings.evaluation.screening_images]


@dataclass
class _Watch(Callback):
    """Finishes a run as soon as its scores call for another rate."""

    settings: TrainSettings
    highest: float
    may_lower: bool
    may_raise: bool
    rate: float = 0
    _report: Report | None = None

    def next_rate(self, report: Report | None) -> float | None:
        history = _routine(report, self.settings) if report else []
        half = next((n for n, one in enumerate(history, 1) if 2 * one.step >= self.settings.steps), None)
        early = [Round.mean(_screened(one, self.settings)) for one in history[:half]]
        kept = min((one.kept for one in early[:_FIRST_CHECKPOINTS]), default=1)
        if self.may_lower and kept < _OVERTRAINED:
            return self.rate * (_MUCH_LOWER if kept < _RUINED else _LOWER)
        is_slow = bool(half) and all(one.gain < _SLOW and one.kept > _UNTOUCHED for one in early)
        if self.may_raise and is_slow and 1.5 * self.rate <= self.highest:
            return min(self.rate * _HIGHER, self.highest)
        return None

    def on_scores(self, step: int, report: Report) -> None:
        self._report = report

    def on_train_begin(self, trainer: Trainer) -> None:
        self.rate = trainer.updater.settings.learning_rate
        self.on_step_end(trainer)

    def on_step_end(self, trainer: Trainer) -> None:
        if trainer.step < trainer.total_steps and self.next_rate(self._report):
            trainer.stop_at = trainer.step
        self._report = None


def _is_rising(report: Report, settings: TrainSettings) -> bool:
    """Whether the last checkpoint has the highest likeness by a margin, and is about as good as any."""
    *earlier, last = (_screened(one, settings) for one in _routine(report, settings))
    gains = [Round.mean(rounds).gain for rounds in earlier]
    if len(gains) < 2 or Round.mean(last).gain < max(*gains, gains[-2] + _RISING):
        return False
    return overall_of(last) >= 0.9 * max(map(overall_of, earlier))


def _best_overall(run: RunFolder, settings: TrainSettings) -> float:
    report = run.report()
    return max(overall_of(_screened(one, settings)) for one in report.history) if report else -1


def train_and_correct(
    settings: TrainSettings, profile: Profile, train: Train, note: Callable[[str], None]
) -> RunFolder:
    """Return the run with the best checkpoint."""
    if not may_correct(settings):
        return train(settings, Callback())
    allowed = rate_range(settings, profile)
    has_own_rate = settings.optimizer.estimates_rate or settings.optimizer.sets_own_rate
    may_lower = may_raise = not has_own_rate
    runs = []
    for restarts in range(MAX_RESTARTS + 1):
        is_last = restarts == MAX_RESTARTS
        watch = _Watch(settings, allowed[1] if allowed else 1, may_lower and not is_last, may_raise and not is_last)
        try:
            run = train(settings, watch)
            watch.rate = float(metadata_of(run.final).get("ss_learning_rate", watch.rate))
            rate = watch.next_rate(run.report())
            runs.append(run)
        except Diverged:
            if not watch.may_lower:
                raise
            rate = watch.rate * _MUCH_LOWER
        if not rate:
            break
        may_lower = rate < watch.rate
        may_raise = not may_lower
        rate = float(f"{rate:.2g}")
        fault = (
            say("it is overtrained from the start") if may_lower else say("it has learned little by half of its steps")
        )
        note(
            say(
                "At a learning rate of {rate:g}, {fault}. It starts again at {new_rate:g}.",
                rate=watch.rate,
                fault=fault,
                new_rate=rate,
            )
        )
        settings = replace(settings, optimizer=replace(settings.optimizer, auto_rate=False, learning_rate=rate))
    report = run.report()
    if report and steps_in(metadata_of(run.final)) == settings.steps and _is_rising(report, settings):
        longer = replace(settings, steps=settings.steps + round(settings.steps * EXTENSION))
        note(
            say(
                "Likeness is still rising at step {steps}, so it goes on to step {longer}.",
                steps=settings.steps,
                longer=longer.steps,
            )
        )
        runs[-1] = train(longer, Callback())
    return max(reversed(runs), key=lambda one: _best_overall(one, settings))
