"""Sending a run's numbers and previews to TensorBoard and to Weights & Biases."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ...base.callbacks import QUIET
from ...base.errors import AnimaError
from ...base.hashing import key_of
from ...base.installing import install_command
from ...data.media.clips import Timing
from ...data.media.video_files import examine_video, is_video, read_frames
from ...evaluation.scoring.report import Report
from ...evaluation.scoring.scores import CURVES
from ..identity import Identity
from ..settings import TRACKERS, TrackerSettings
from .base import Callback

_MODULES = {"tensorboard": "torch.utils.tensorboard", "wandb": "wandb"}
_FRAMES_SHOWN = 5
_ANONYMOUS = {"host": "anima", "disable_git": True, "x_disable_meta": True, "x_save_requirements": False}
"""W&B would upload the command line, the folders, the machine's name and the packages with their paths."""


def _library(name: str) -> Any:
    try:
        return importlib.import_module(_MODULES[name])
    except ImportError as error:
        raise AnimaError(f"Logging to {name} needs its package ({error}). Run: {install_command(name)}") from error


def require_trackers(settings: TrackerSettings) -> None:
    for name in TRACKERS[settings.trackers]:
        _library(name)


class _TensorBoard:
    def __init__(self, folder: Path, first_step: int) -> None:
        self.writer = _library("tensorboard").SummaryWriter(str(folder), purge_step=first_step, flush_secs=30)

    def on_log(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self.writer.add_scalar(name, value, step)

    def on_preview(self, step: int, index: int, path: Path) -> None:
        """TensorBoard plays videos only through a further package, so it gets some frames side by side."""
        if is_video(path):
            count = examine_video(path, QUIET).frames
            wanted = {n * (count - 1) // (_FRAMES_SHOWN - 1) for n in range(_FRAMES_SHOWN)}
            pixels = np.hstack([np.array(frame) for frame in read_frames(path, Timing(0, 0, 0), wanted, QUIET)])
        else:
            with Image.open(path) as image:
                pixels = np.array(image)
        self.writer.add_image(f"preview/{index + 1}", pixels, step, dataformats="HWC")

    def close(self, failed: bool) -> None:
        self.writer.close()


class _WeightsAndBiases:
    """The step is a value and not W&B's own counter, which cannot go back to where a killed run resumes."""

    def __init__(self, folder: Path, name: str, identity: Identity, settings: TrackerSettings) -> None:
        self.wandb = _library("wandb")
        folder.mkdir(parents=True, exist_ok=True)
        self.run = self.wandb.init(
            project=settings.project,
            name=settings.run_name or name,
            id=key_of(identity.key, name)[:16],
            resume="allow",
            dir=str(folder),
            config=dict(identity.recipe),
            mode="offline" if settings.offline else None,
            save_code=False,
            settings=self.wandb.Settings(console="off", login_timeout=30, **_ANONYMOUS),
        )
        self.run.define_metric("*", step_metric="step")

    def on_log(self, step: int, values: Mapping[str, float]) -> None:
        self.run.log({**values, "step": step})

    def on_preview(self, step: int, index: int, path: Path) -> None:
        media = self.wandb.Video(str(path), format="mp4") if is_video(path) else self.wandb.Image(str(path))
        self.run.log({f"preview/{index + 1}": media, "step": step})

    def close(self, failed: bool) -> None:
        self.run.finish(exit_code=int(failed))


class Trackers(Callback):
    """One callback for them all. A tracker that fails is dropped with a note, since the run matters more."""

    def __init__(self, note: Callable[[str], None]) -> None:
        self.warn = note
        self.open: dict[str, _TensorBoard | _WeightsAndBiases] = {}

    def each(self, call: Callable[[Any], None]) -> None:
        for name, tracker in list(self.open.items()):
            try:
                call(tracker)
            except Exception as error:
                del self.open[name]
                self.warn(f"Logging to {name} has failed, and the run goes on without it: {error}")

    def on_log(self, step: int, values: Mapping[str, float]) -> None:
        self.each(lambda tracker: tracker.on_log(step, values))

    def on_preview(self, step: int, index: int, path: Path) -> None:
        self.each(lambda tracker: tracker.on_preview(step, index, path))

    def on_scores(self, step: int, report: Report) -> None:
        for scores in (one.scores for one in report.history if one.step == step):
            by_trigger = scores.likeness_by_trigger if len(scores.likeness_by_trigger) > 1 else {}
            values = {f"evaluation/{name}": getattr(scores, name) for name in CURVES}
            self.on_log(step, values | {f"likeness/{word}": value for word, value in by_trigger.items()})


@contextmanager
def tracking(
    settings: TrackerSettings, result: Path, identity: Identity, start: int, note: Callable[[str], None]
) -> Iterator[Callback]:
    """Open the trackers. A resumed run continues the same TensorBoard folder and W&B run."""
    folder = settings.folder or result.parent / "logs"
    name = settings.prefix + result.stem
    trackers = Trackers(note)
    failed = True
    try:
        for kind in TRACKERS[settings.trackers]:
            try:
                if kind == "tensorboard":
                    trackers.open[kind] = _TensorBoard(folder / name, start + 1 if start else 0)
                else:
                    trackers.open[kind] = _WeightsAndBiases(folder, name, identity, settings)
            except Exception as error:
                hint = " Run `wandb login`, or log offline." if kind == "wandb" else ""
                raise AnimaError(f"Logging to {kind} cannot start: {str(error).rstrip('.')}.{hint}") from error
        yield trackers
        failed = False
    finally:
        trackers.each(lambda tracker: tracker.close(failed))
