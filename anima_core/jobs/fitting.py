"""The part of training that has the diffusion model: finding what has been done of the run, and doing the rest."""

from __future__ import annotations

import json
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from ..base.errors import cleaning_up, require
from ..base.files import require_path_fits
from ..data.cache.building import CachedDataset
from ..families.contract import TEXT_ENCODER
from ..interop.run_file import write_run
from ..pipeline.models import Models
from ..runs.files import checkpoint_path
from ..runs.log import LOG_SUFFIX, losses_in, read_log, read_losses
from ..training.callbacks.base import Callback, CallbackList, RunStart
from ..training.callbacks.checkpoints import CheckpointCallback
from ..training.callbacks.evaluation import EvaluationCallback, EvaluationKit
from ..training.callbacks.forecast import ForecastCallback, Meter
from ..training.callbacks.log import step_log
from ..training.callbacks.previews import PreviewCallback, PreviewKit
from ..training.callbacks.progress import ProgressCallback
from ..training.callbacks.trackers import tracking
from ..training.callbacks.trial import TrialCallback
from ..training.callbacks.validation import ValidationCallback
from ..training.checkpoints.disk import check_room
from ..training.checkpoints.output_paths import OutputPaths, claim_output_paths
from ..training.checkpoints.portable import portable_identity
from ..training.checkpoints.results import Results, form_of
from ..training.checkpoints.state import load_state
from ..training.checks import note_settings
from ..training.distributed.context import DistributedContext, DistributedObserver
from ..training.identity import Identity, identify
from ..training.loading import load_denoiser
from ..training.memory.survey import largest_batch
from ..training.run import Run
from ..training.schedule import Schedule
from ..training.settings import TrainSettings
from ..training.setup import planned_trainer
from ..training.trainer import Trainer
from ..weights.metadata import FORM_KEY, RECIPE_KEY, RUN_ID_KEY, RUN_KEY


@dataclass(frozen=True)
class Trained:
    path: Path
    losses: list[float]
    """Those of the whole run, also if it was resumed. Only the main process has the earlier ones."""
    reused: bool
    """The run had been finished before, so nothing was trained."""


@dataclass(frozen=True)
class Fit:
    """It keeps no diffusion model, so that goes when `run` ends."""

    settings: TrainSettings
    models: Models
    data: CachedDataset
    distributed: DistributedContext
    callers: CallbackList
    previews: PreviewKit | None
    scoring: EvaluationKit | None
    kit_to_try: Callable[[str, int], PreviewKit]
    text_encoder: nn.Module | None

    def run(self, origin: dict[str, Any], resume: str) -> Trained:
        settings = self.settings
        data = self.data
        distributed = self.distributed
        observer = DistributedObserver(self.callers, distributed)
        local = observer.unsynced()
        processes = distributed.world_size
        schedule = Schedule(data.dataset.items, settings, processes)
        denoiser, digest = load_denoiser(self.models, settings, local, processes)
        identity = identify(digest, data, settings, denoiser.dtype, processes)
        first = distributed.broadcast(lambda: identity)
        require(first == identity, f"Its run is not the first process's: {identity.differences(first.recipe)}.")

        with ExitStack() as stack:
            files = self.models.files
            portable = partial(portable_identity, files, data.dataset, data.settings, settings, processes, local)
            claim = claim_output_paths(schedule, identity, form_of(settings.output), origin, local, portable, resume)
            paths = distributed.broadcast(lambda: stack.enter_context(claim))
            if paths.message:
                observer.note(paths.message)
            if paths.is_finished:
                return Trained(paths.record.saved, read_losses(paths.record.log), reused=True)
            note_settings(settings, data, observer.note)
            if self.text_encoder:
                denoiser.model.add_module(TEXT_ENCODER, self.text_encoder)
                stack.callback(cleaning_up("Moving the text encoder back to RAM")(self.text_encoder.cpu))
            batch = largest_batch(data, settings, denoiser.family.size_multiple)
            kits = filter(None, (self.previews, self.scoring.drawing if self.scoring else None))
            preview_bytes = max((kit.least_memory(denoiser) for kit in kits), default=0)
            steps = schedule.total_steps()
            planning = planned_trainer(
                denoiser, settings, batch, observer, distributed, preview_bytes, self.callers.on_plan, steps
            )
            return self._fit(stack.enter_context(planning), schedule, identity, paths, stack)

    def _fit(
        self, trainer: Trainer, schedule: Schedule, identity: Identity, paths: OutputPaths, stack: ExitStack
    ) -> Trained:
        record = paths.record
        note = self.callers.note
        is_main_process = self.distributed.is_main_process
        meter = Meter()
        previews = PreviewCallback(self.previews, record, meter) if self.previews else None
        shown = previews
        scoring = None
        if self.scoring:
            scoring = EvaluationCallback(self.scoring, record, self.callers, is_main_process, meter)
            shown = previews or scoring.as_previews()
            scoring.before_resuming(trainer)
        earlier = []
        if paths.state:
            load_state(paths.state, trainer)
            entries = read_log(paths.state.with_suffix(LOG_SUFFIX))
            earlier = [e for e in entries if e["step"] <= (trainer.step if "loss" in e else trainer.state.last_step)]
        trainer.stop_at = paths.ends_at
        marks = {
            RUN_KEY: identity.key,
            FORM_KEY: form_of(self.settings.output),
            RECIPE_KEY: json.dumps(identity.recipe),
            RUN_ID_KEY: record.id,
        }
        results = Results(record, self.data.dataset, schedule, self.models.name, marks)
        loggers: list[Callback] = []
        if is_main_process:
            self._prepare_folder(trainer, results, shown)
            loggers.append(stack.enter_context(step_log(record.log, schedule.epoch_of, earlier, note)))
            trackers = tracking(self.settings.tracking, record.result, identity, trainer.step, note)
            loggers.append(stack.enter_context(trackers))
        prompts = shown.kit.prompts if shown else []
        start = RunStart(record.result, trainer.step, schedule.total_steps(), schedule.per_epoch, prompts)
        self.callers.on_run_start(start)
        drawing = [callback for callback in (scoring, previews) if callback]
        progress = ProgressCallback(losses_in(earlier))
        checkpoints = CheckpointCallback(results, bool(drawing))
        validation = ValidationCallback(self.data, results)
        if paths.validates_alike:
            trainer.state.dataset_hash = validation.key
        forecast = ForecastCallback(self.data, meter, drawing, self.callers.work_after())
        trials = [TrialCallback(self.kit_to_try, meter)] if self.distributed.world_size == 1 else []
        trainer.fit(self.data, [*loggers, progress, validation, checkpoints, *drawing, *trials, forecast, self.callers])
        if is_main_process:
            checkpoints.discard_state()
        return Trained(record.saved, progress.losses, reused=False)

    def _prepare_folder(self, trainer: Trainer, results: Results, previews: PreviewCallback | None) -> None:
        """Check that the run's last files can be written, and write its run file."""
        record = results.record
        last = results.schedule.total_steps()
        for path in (checkpoint_path(record.result, last), *(previews.paths(last) if previews else ())):
            require_path_fits(path)
        if not record.owns(record.saved):
            parameters = sum(parameter.numel() for parameter in trainer.parameters)
            check_room(results.schedule, trainer.step, results.size(trainer), parameters, self.callers.note)
        run = Run.on_cache(self.data, self.models.files, self.settings)
        write_run(record.result, run, family=self.models.family, write=record.write_text)
        if previews:
            previews.record_prompts(trainer.step)
