"""Scoring checkpoints during training. It never changes the weights, and its failure never ends the run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from PIL import Image
from torch import Tensor

from ...base.callbacks import Observer
from ...base.errors import AnimaError, Cancelled, first_line
from ...base.messages import say
from ...base.notes import Kind, Note
from ...data.media.images import to_image
from ...evaluation.scoring.report import has_stalled
from ...evaluation.scoring.scorer import Scoreboard, Scorer
from ...evaluation.scoring.store import BASE
from ...pipeline.prompts import Prompt
from ...runs.files import checkpoint_path
from ...runs.folder import RunFolder
from ...runs.record import RunRecord
from ...runtime.memory import free_device_memory, is_out_of_memory, release_frames
from ...weights.tensor_file import open_weights
from ..distributed.context import SINGLE_PROCESS, DistributedObserver
from ..trainer import Trainer
from .base import PREVIEW, SAVE, Callback
from .forecast import Meter, times_due
from .previews import PreviewCallback, PreviewKit
from .progress import BetweenSteps


@dataclass(frozen=True)
class EvaluationKit:
    """What scoring needs during training: `drawing` has the prompts of `scorer.suite`."""

    scorer: Scorer
    drawing: PreviewKit


class EvaluationCallback(Callback):
    """Scores each checkpoint once it is saved, and finishes the run when likeness has stalled.

    The main process does all the work, unless the model is sharded: then all processes sample together.
    """

    def __init__(
        self, kit: EvaluationKit, record: RunRecord, observer: Observer, is_main_process: bool, meter: Meter
    ) -> None:
        self.kit = kit
        self.record = record
        self.observer = observer
        self.meter = meter
        self.previews: PreviewCallback | None = None
        """Saves the first round's images, in a run without previews of its own."""
        self._failures: set[str] = set()
        ancestors = RunFolder(record.result).ancestors if is_main_process else []
        self.board = Scoreboard.open(kit.scorer, record.result, record.id, ancestors)

    def as_previews(self) -> PreviewCallback:
        suite = self.kit.scorer.suite
        kit = replace(self.kit.drawing, prompts=suite.prompts[: suite.size(1)])
        self.previews = PreviewCallback(kit, self.record, self.meter)
        return self.previews

    def work_left(self, trainer: Trainer) -> int:
        suite = self.kit.scorer.suite
        images = suite.size(trainer.settings.evaluation.screening_images)
        return times_due(trainer.settings.saving, trainer) * images * suite.prompts[0].work

    def before_resuming(self, trainer: Trainer) -> None:
        """Draw a full fine-tune's base images now, as its weights are gone once it has trained or loaded a state."""
        if not trainer.settings.method.has_strength:
            with self._tolerating_failure(say("The base model")):
                self._draw(trainer, BASE, DistributedObserver(self.observer, trainer.distributed).unsynced())

    def on_train_begin(self, trainer: Trainer) -> None:
        self.board.store.forget_after(trainer.step)  # a run that was killed may go on with other settings
        if trainer.settings.method.has_strength:
            with self._tolerating_failure(say("The base model")), trainer.evaluating(), _without_adapter(trainer):
                self._draw(trainer, BASE, self._between_steps(trainer))
        self.on_step_end(trainer)

    def on_step_end(self, trainer: Trainer) -> None:
        step = trainer.step
        if (
            self._is_due(trainer, step)
            and not trainer.may_be_diverging
            and step not in (trainer.total_steps, trainer.stop_at)
        ):
            self._score(trainer, checkpoint_path(self.record.result, step))
            if trainer.distributed.broadcast(lambda: self._should_finish(trainer)):
                trainer.stop_at = step

    def on_request(self, trainer: Trainer, request: str) -> None:
        if request == SAVE:
            self._score(trainer, checkpoint_path(self.record.result, trainer.step))
        elif request == PREVIEW and self.previews:
            self.previews.on_request(trainer, request)

    def on_result_saved(self, trainer: Trainer) -> None:
        with self._tolerating_failure(say("The result")):
            self._score(trainer, self.record.saved)
        if report := self.board.store.report():
            self.observer.note(Note(report.reason, Kind.RUN_ENDING))

    def _between_steps(self, trainer: Trainer) -> Observer:
        return BetweenSteps(DistributedObserver(self.observer, trainer.distributed).unsynced(), trainer)

    def _is_due(self, trainer: Trainer, step: int) -> bool:
        return trainer.settings.saving.is_due(step, trainer.schedule.per_epoch)

    def _should_finish(self, trainer: Trainer) -> bool:
        """Only routine checkpoints count, so that neither Save now nor a pause moves the end."""
        store = self.board.store
        patience = trainer.settings.evaluation.patience
        history = [one for one in store.history if self._is_due(trainer, one.step)]
        if not (patience and store.base and history and history[-1].step == trainer.step):
            return False
        own = sum(one.step > self.record.first_step for one in history)  # an extended run gets its patience anew
        if own < patience or not has_stalled(store.base, [one.scores for one in history], patience):
            return False
        self.observer.note(f"Likeness has not risen since step {history[-patience - 1].step} (evaluation_patience).")
        return True

    @contextmanager
    def _tolerating_failure(self, what: str) -> Iterator[None]:
        try:
            yield
        except (Cancelled, _ShardsOutOfStep):
            raise
        except Exception as error:
            failure = str(error) if isinstance(error, AnimaError) else f"{first_line(error)}."
            failure = say("It ran out of memory; lower evaluation_size.") if is_out_of_memory(error) else failure
            release_frames(error)
            if failure not in self._failures:
                self._failures.add(failure)
                self.observer.note(
                    say("{what} was not scored, and the run goes on. {failure}", what=what, failure=failure)
                )
        finally:
            free_device_memory()

    def _score(self, trainer: Trainer, path: Path) -> None:
        if not (trainer.distributed.is_main_process or trainer.engine.shards):
            return
        observer = self._between_steps(trainer)
        digest = ""
        what = say("Step {step}", step=trainer.step)
        with self._tolerating_failure(what):
            has_base = trainer.settings.method.has_strength or not self.board.missing(BASE)
            if trainer.distributed.is_main_process and self.record.owns(path) and has_base:
                digest = open_weights(path).digest(observer)
        if not (digest := (trainer.distributed if trainer.engine.shards else SINGLE_PROCESS).broadcast(lambda: digest)):
            return
        with self._tolerating_failure(what), trainer.evaluating():
            if trainer.settings.method.has_strength:
                with _without_adapter(trainer):
                    self._draw(trainer, BASE, observer)
            self._draw(trainer, digest, observer)
            if trainer.distributed.is_main_process:
                self.board.score(trainer.step, path, digest, observer)
                if report := self.board.publish(observer):
                    trainer.callbacks.on_scores(trainer.step, report)

    def _draw(self, trainer: Trainer, digest: str, observer: Observer) -> None:
        """Draw the images of the weights that the model has now, unless they are stored."""
        is_sharded = trainer.engine.shards
        if not (trainer.distributed.is_main_process or is_sharded):
            return
        rounds = None if digest == BASE else trainer.settings.evaluation.screening_images
        drawing = trainer.distributed if is_sharded else SINGLE_PROCESS
        prompts = drawing.broadcast(lambda: [probe.prompt for probe in self.board.missing(digest, rounds)])
        with self.meter.timing(sum(prompt.work for prompt in prompts)):
            latents = self._sampled(trainer, prompts, observer)
            if is_sharded:  # the other processes must not wait for a decoding that may fail
                latents = iter(list(latents))
            if prompts and trainer.distributed.is_main_process:
                step = 0 if digest == BASE else trainer.step
                self.board.add_images(digest, self._decoded(trainer, step, prompts, latents), observer)

    def _sampled(self, trainer: Trainer, prompts: Sequence[Prompt], observer: Observer) -> Iterator[Tensor]:
        for done, prompt in enumerate(prompts):
            observer.progress(say("Scoring"), done, len(prompts))
            try:
                latents = self.kit.drawing.sample(trainer, prompt, _Muted(observer))
            except (RuntimeError, MemoryError) as error:
                if trainer.engine.shards:
                    raise _ShardsOutOfStep(f"Scoring failed in a sharded model: {first_line(error)}.") from error
                raise
            if isinstance(latents, AnimaError):
                raise latents
            yield latents

    def _decoded(
        self, trainer: Trainer, step: int, prompts: Sequence[Prompt], latents: Iterator[Tensor]
    ) -> Iterator[Image.Image]:
        for prompt, one in zip(prompts, latents, strict=True):
            pixels = self.kit.drawing.decoder(one)
            if self.previews and prompt in self.previews.kit.prompts:
                self.previews.keep(trainer, step, self.previews.kit.prompts.index(prompt), pixels)
            yield to_image(pixels)


class _ShardsOutOfStep(AnimaError):
    """One process has left a forward pass that the others wait in, so the run cannot go on."""


class _Muted(Callback):
    """An observer that shows no progress of its own."""

    def __init__(self, observer: Observer) -> None:
        self.observer = observer

    def should_stop(self) -> bool:
        return self.observer.should_stop()


@contextmanager
def _without_adapter(trainer: Trainer) -> Iterator[None]:
    trainer.denoiser.set_strength(0)
    try:
        yield
    finally:
        trainer.denoiser.set_strength(1)
