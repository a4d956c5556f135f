"""The one protocol by which a run reports, is steered, and does its work between steps."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from PIL import Image

from ...base.callbacks import Observer
from ...evaluation.scoring.report import Report
from ...pipeline.prompts import Prompt
from ...runs.log import SampleLoss

if TYPE_CHECKING:
    from ..trainer import Trainer

SAVE, PREVIEW, FINISH = REQUESTS = "save", "preview", "finish"


class RunStart(NamedTuple):
    """Where training starts or resumes. The log beside the result has the steps before it."""

    result: Path
    step: int
    total: int
    steps_per_epoch: int
    prompts: Sequence[Prompt]


class Tried(NamedTuple):
    prompt: str
    seed: int
    step: int
    images: Sequence[Image.Image]
    """The base model's, which a fine-tune lacks, and then the run's. None if drawing has failed."""


class Callback:
    """Override what you need. It is also an `Observer`, which is the part that caching and sampling use.

    `should_stop` and the methods that take the trainer are called in every process, the others only in the main one.
    """

    def progress(self, stage: str, done: int, total: int, detail: str = "") -> None: ...

    def note(self, message: str) -> None:
        """A message that the user should not miss."""

    def should_stop(self) -> bool:
        """True makes the run save its state and raise `Cancelled`."""
        return False

    def on_plan(self, description: str) -> None:
        """The memory plan, and again whenever it changes."""

    def on_stage(self, stage: str) -> None:
        """A job of several runs has reached one of its stages."""

    def on_run_start(self, start: RunStart) -> None: ...

    def work_after(self) -> int:
        """The `Prompt.work` of the images that the caller draws after the run, which the time left then includes."""
        return 0

    def on_time_left(self, seconds: float) -> None:
        """An estimate of the steps and of all drawing that are still to come."""

    def on_sample_losses(self, step: int, losses: Sequence[SampleLoss]) -> None:
        """The main process's samples, just before the step's `on_log`. A skipped step has none."""

    def on_log(self, step: int, values: Mapping[str, float]) -> None:
        """Some of `loss`, `learning_rate`, `grad_norm` and `validation_loss`. A skipped step has no loss."""

    def on_preview(self, step: int, index: int, path: Path) -> None:
        """The PNG or MP4 of the prompt with this index."""

    def on_scores(self, step: int, report: Report) -> None:
        """This step's checkpoint has been scored. The report has the earlier ones too."""

    def requests(self) -> Collection[str]:
        """Any of `REQUESTS` that are new. They are carried out before the next step."""
        return ()

    def on_request_done(self, request: str, path: Path | None) -> None:
        """`path` is the checkpoint, if one was written."""

    def prompt_to_try(self) -> tuple[str, int] | None:
        """A prompt and a seed, to be drawn with the present weights before the next step. One process only."""
        return None

    def on_tried(self, tried: Tried) -> None: ...

    def on_train_begin(self, trainer: Trainer) -> None: ...

    def on_step_end(self, trainer: Trainer) -> None: ...

    def on_request(self, trainer: Trainer, request: str) -> Path | None:
        """Carry out a request. Returns the file that it has written, if any."""
        return None

    def on_train_end(self, trainer: Trainer) -> None: ...

    def on_result_saved(self, trainer: Trainer) -> None: ...

    def on_exception(self, trainer: Trainer, error: BaseException) -> None: ...


class _ObserverCallback(Callback):
    def __init__(self, observer: Observer) -> None:
        self.observer = observer

    def progress(self, stage: str, done: int, total: int, detail: str = "") -> None:
        self.observer.progress(stage, done, total, detail)

    def note(self, message: str) -> None:
        self.observer.note(message)

    def should_stop(self) -> bool:
        return self.observer.should_stop()


def with_observer(observer: Observer, callbacks: Iterable[Callback]) -> list[Callback]:
    """An observer that is a `Callback` gets every call, and only once."""
    first = observer if isinstance(observer, Callback) else _ObserverCallback(observer)
    return [first, *(callback for callback in callbacks if callback is not first)]


class CallbackList(Callback):
    """Calls each callback in order."""

    def __init__(self, callbacks: Iterable[Callback] = (), is_main_process: bool = True) -> None:
        self.callbacks = list(callbacks)
        self._reporting = self.callbacks if is_main_process else []

    def _report(self, name: str, *args: Any) -> list[Any]:
        return [getattr(callback, name)(*args) for callback in self._reporting]

    def _run(self, name: str, *args: Any) -> list[Any]:
        return [getattr(callback, name)(*args) for callback in self.callbacks]

    def progress(self, stage: str, done: int, total: int, detail: str = "") -> None:
        self._report("progress", stage, done, total, detail)

    def note(self, message: str) -> None:
        self._report("note", message)

    def should_stop(self) -> bool:
        return any(self._run("should_stop"))

    def on_plan(self, description: str) -> None:
        self._report("on_plan", description)

    def on_stage(self, stage: str) -> None:
        self._report("on_stage", stage)

    def on_run_start(self, start: RunStart) -> None:
        self._report("on_run_start", start)

    def work_after(self) -> int:
        return sum(self._report("work_after"))

    def on_time_left(self, seconds: float) -> None:
        self._report("on_time_left", seconds)

    def on_sample_losses(self, step: int, losses: Sequence[SampleLoss]) -> None:
        self._report("on_sample_losses", step, losses)

    def on_log(self, step: int, values: Mapping[str, float]) -> None:
        self._report("on_log", step, values)

    def on_preview(self, step: int, index: int, path: Path) -> None:
        self._report("on_preview", step, index, path)

    def on_scores(self, step: int, report: Report) -> None:
        self._report("on_scores", step, report)

    def requests(self) -> Collection[str]:
        return {request for own in self._report("requests") for request in own}

    def on_request_done(self, request: str, path: Path | None) -> None:
        self._report("on_request_done", request, path)

    def prompt_to_try(self) -> tuple[str, int] | None:
        return next(filter(None, self._report("prompt_to_try")), None)

    def on_tried(self, tried: Tried) -> None:
        self._report("on_tried", tried)

    def on_train_begin(self, trainer: Trainer) -> None:
        self._run("on_train_begin", trainer)

    def on_step_end(self, trainer: Trainer) -> None:
        self._run("on_step_end", trainer)

    def on_request(self, trainer: Trainer, request: str) -> Path | None:
        return next(filter(None, self._run("on_request", trainer, request)), None)

    def on_train_end(self, trainer: Trainer) -> None:
        self._run("on_train_end", trainer)

    def on_result_saved(self, trainer: Trainer) -> None:
        self._run("on_result_saved", trainer)

    def on_exception(self, trainer: Trainer, error: BaseException) -> None:
        self._run("on_exception", trainer, error)
