"""Training on a cached dataset: finding what has been done of the run, and setting up the rest."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..base.callbacks import QUIET, Observer
from ..base.encoders import Tokenize
from ..base.errors import AnimaError, Cancelled, cleaning_up, require
from ..base.files import require_path_fits
from ..base.hashing import key_of
from ..data.cache.building import CachedDataset
from ..evaluation.preview_prompts import shaped
from ..families.contract import TEXT_ENCODER, Family
from ..interop.run_file import write_run_file
from ..runtime.experts import Experts
from ..runtime.memory import claimed, free_memory, has_own_memory, is_out_of_memory, release_frames
from ..runtime.precision import compute_dtype
from ..runtime.quantizing import OFF
from ..training.callbacks.base import Callback, CallbackList, RunStart, with_observer
from ..training.callbacks.checkpoints import CheckpointCallback
from ..training.callbacks.evaluation import EvaluationCallback, EvaluationKit, require_patience_counts
from ..training.callbacks.preview_lora import open_preview_lora
from ..training.callbacks.previews import PreviewCallback, PreviewKit
from ..training.callbacks.progress import ProgressCallback
from ..training.callbacks.trackers import tracking
from ..training.callbacks.validation import ValidationCallback
from ..training.checkpoints.disk import check_room
from ..training.checkpoints.log import LOG_SUFFIX, losses_in, read_log, read_losses, step_log
from ..training.checkpoints.output_paths import OutputPaths, claim_output_paths
from ..training.checkpoints.portable import portable_identity
from ..training.checkpoints.results import Results, form_of
from ..training.checkpoints.run_files import checkpoint_path
from ..training.checkpoints.state import load_state
from ..training.checks import data_for, note_settings, require_device, require_libraries
from ..training.distributed.context import SINGLE_PROCESS, DistributedContext, DistributedObserver
from ..training.identity import Identity, identify
from ..training.memory.planner import out_of_memory_error
from ..training.memory.survey import largest_batch
from ..training.objectives.base import Denoiser
from ..training.objectives.experts import ExpertSettings
from ..training.run import ModelFiles
from ..training.schedule import Schedule
from ..training.settings import TrainSettings
from ..training.setup import planned_trainer
from ..training.text_encoder import data_with_tokens, prompts_with_tokens
from ..training.trainer import Trainer
from ..weights.lazy import Weights
from ..weights.metadata import FORM_KEY, RECIPE_KEY, RUN_ID_KEY, RUN_KEY

_MAX_VRAM_SHARE = 0.8
"""What frozen weights may fill before there is a memory plan."""


@dataclass(frozen=True)
class Trained:
    path: Path
    losses: list[float]
    """Those of the whole run, also if it was resumed. Only the main process has the earlier ones."""
    reused: bool
    """The run had been finished before, so nothing was trained."""


def train(
    family: Family[Any],
    base: Weights,
    data: CachedDataset,
    settings: TrainSettings,
    device: torch.device,
    observer: Observer = QUIET,
    files: ModelFiles | None = None,
    *,
    kit: PreviewKit | None = None,
    distributed: DistributedContext = SINGLE_PROCESS,
    origin: Mapping[str, Any] | None = None,
    callbacks: Sequence[Callback] = (),
    evaluation: EvaluationKit | None = None,
    text_encoder: tuple[nn.Module, Tokenize] | None = None,
    high_noise: Weights | None = None,
) -> Trained:
    """Train a working copy of `base`, which has the module's own names, and write the result.

    It resumes from the run's state, if there is one, and saves that before any exception leaves. No other run's file is
    ever overwritten. `files` says where the models came from, for the run file beside the result. `origin` is JSON
    that the run's record keeps for the caller. `evaluation` is needed if `settings.evaluation.in_training`, and
    the result of `family.trainable_text_encoder` if `settings.text_encoder.is_in_use`. With `high_noise`, `base` is
    the low-noise expert.
    """
    require_libraries(settings)
    require_device(settings, device, distributed.world_size)
    require(kit is not None or not settings.previews.prompts, "Previews need their encoded prompts and a VAE.")
    require_patience_counts(settings)
    require(bool(evaluation) or not settings.evaluation.in_training, "Scoring needs its encoded prompts and a VAE.")
    callers = CallbackList(with_observer(observer, callbacks), distributed.is_main_process)
    require(bool(text_encoder) == settings.text_encoder.is_in_use, "Give the text encoder if, and only if, it trains.")
    network, tokenize = text_encoder or (None, None)
    settings = _with_boundary(settings, family, base, bool(high_noise), callers.note)
    data = data_for(family, family.skeleton(base), data, callers.note, settings)
    data = data_with_tokens(data, tokenize) if tokenize else data
    fast_lora = open_preview_lora(settings.fast_sampling, family, family.skeleton(base), callers.note)

    def completed(kit: PreviewKit) -> PreviewKit:
        texts = prompts_with_tokens(kit.texts, tokenize) if tokenize else kit.texts
        return replace(kit, texts=texts, fast_lora=fast_lora)

    scoring = evaluation if settings.evaluation.in_training else None
    kits = kit and completed(kit), dict(origin or {}), scoring and replace(scoring, drawing=completed(scoring.drawing))
    job = _Job(
        family, base, data, settings, device, distributed, callers, files or ModelFiles(), *kits, network, high_noise
    )
    try:
        with data.in_use(callers), torch.enable_grad(), claimed(device, settings.memory.limit):
            return job.run()
    except BaseException as error:
        failure = error
        if is_out_of_memory(error):
            failure = out_of_memory_error(settings, device, distributed, data.dataset.has_clips)
        if isinstance(failure, Exception) and not isinstance(failure, AnimaError | Cancelled):
            release_frames(error)
            raise
    # A traceback keeps its functions' closures, and with them the model. A stop or a user's error needs none.
    failure.__traceback__ = failure.__context__ = failure.__cause__ = None
    release_frames(failure)
    raise failure


def _with_boundary(
    settings: TrainSettings, family: Family[Any], base: Weights, has_experts: bool, note: Callable[[str], None]
) -> TrainSettings:
    """Set `timestep_boundary` if, and only if, there are two experts."""
    if has_experts:
        usual = family.expert_boundary(family.skeleton(base))
        return replace(settings, experts=ExpertSettings(settings.experts.boundary or usual))
    if settings.experts.boundary:
        note("No effect from timestep_boundary: there is no dit_high_noise.")
    return replace(settings, experts=ExpertSettings())


def loading_device(family: Family[Any], frozen: Weights, device: torch.device, world_size: int) -> torch.device | str:
    """Frozen weights wait in RAM for the memory plan, unless several processes would each hold them there."""
    if world_size == 1 or not (family.keeps_stored_weights and has_own_memory(device)):
        return "cpu"
    return device if frozen.least_bytes() < (free_memory(device) or 0) * _MAX_VRAM_SHARE else "cpu"


def load_model(
    family: Family[Any],
    base: Weights,
    settings: TrainSettings,
    dtype: torch.dtype,
    device: torch.device,
    world_size: int,
    observer: Observer,
) -> tuple[nn.Module, str]:
    """With its digest. Nothing else may keep its tensors, or those that go to the GPU would stay in RAM too."""
    kind = settings.memory.quantize
    if not settings.method.freezes_model:
        model = family.load(base, device if world_size == 1 else "cpu", observer)  # FSDP moves it on
        return model, Weights.of(model.state_dict()).digest(observer)
    weights = family.stored_for(base, dtype, device)
    where = loading_device(family, weights, device, world_size)
    load = partial(family.load_quantized, kind=kind, device=where, observer=observer)
    if not weights.packed:
        return weights.with_digest(load)
    model = load(weights)
    return model, (Weights.of(model.state_dict()) if kind == OFF else weights).digest(observer)


@dataclass(frozen=True)
class _Job:
    """It keeps no model, so that goes when `run` ends."""

    family: Family[Any]
    base: Weights
    data: CachedDataset
    settings: TrainSettings
    device: torch.device
    distributed: DistributedContext
    callers: CallbackList
    files: ModelFiles
    kit: PreviewKit | None
    origin: dict[str, Any]
    evaluation: EvaluationKit | None
    text_encoder: nn.Module | None
    high_noise: Weights | None

    def _load(self, dtype: torch.dtype, observer: Observer) -> tuple[Denoiser, str]:
        size = 1 if self.high_noise else self.distributed.world_size  # experts must be loaded into RAM
        load = partial(
            load_model, self.family, settings=self.settings, dtype=dtype, device=self.device, world_size=size
        )
        (model, digest), experts = load(self.base, observer=observer), None
        if self.high_noise and (boundary := self.settings.experts.boundary):
            other, other_digest = load(self.high_noise, observer=observer)
            require(
                other_digest != digest, "Both experts are the same model. Give the low-noise and the high-noise one."
            )
            experts, digest = Experts(model, other, boundary), key_of(digest, other_digest)
        return Denoiser(self.family, model, self.device, dtype, experts), digest

    def run(self) -> Trained:
        family, settings, data, distributed = self.family, self.settings, self.data, self.distributed
        observer, dtype = (
            DistributedObserver(self.callers, distributed),
            compute_dtype(settings.memory.precision, self.device),
        )
        schedule = Schedule(data.dataset.items, settings, distributed.world_size)
        denoiser, digest = self._load(dtype, observer.unsynced())
        model = denoiser.model
        identity = identify(digest, data, settings, dtype, distributed.world_size)
        first = distributed.broadcast(lambda: identity)
        require(first == identity, f"Its run is not the first process's: {identity.differences(first.recipe)}.")

        with ExitStack() as stack:
            local, size = observer.unsynced(), distributed.world_size
            portable = partial(portable_identity, self.files, data.dataset, data.settings, settings, size, local)
            claim = claim_output_paths(schedule, identity, form_of(settings.output), self.origin, local, portable)
            paths = distributed.broadcast(lambda: stack.enter_context(claim))
            if paths.message:
                observer.note(paths.message)
            if paths.is_finished:
                return Trained(paths.record.saved, read_losses(paths.record.log), reused=True)
            note_settings(settings, data.dataset, observer.note)
            if self.text_encoder:
                model.add_module(TEXT_ENCODER, self.text_encoder)
                stack.callback(cleaning_up("Moving the text encoder back to RAM")(self.text_encoder.cpu))
            prompts = shaped(settings.previews.prompts, family, data.dataset, observer.note)
            prompts = list(map(settings.fast_sampling.prompt, prompts))
            previews = PreviewCallback(prompts, self.kit, paths.record) if self.kit and prompts else None
            batch = largest_batch(data, settings, family.size_multiple)
            preview_bytes = self.kit.least_memory(family, model, prompts, dtype) if self.kit else 0
            if scoring := self.evaluation:
                scoring_bytes = scoring.drawing.least_memory(family, model, scoring.scorer.suite.prompts[:1], dtype)
                preview_bytes = max(preview_bytes, scoring_bytes)
            planning = planned_trainer(
                denoiser,
                settings,
                batch,
                observer,
                distributed,
                preview_bytes,
                self.callers.on_plan,
                schedule.total_steps(),
            )
            return self._fit(stack.enter_context(planning), schedule, identity, paths, previews, stack)

    def _fit(
        self,
        trainer: Trainer,
        schedule: Schedule,
        identity: Identity,
        paths: OutputPaths,
        previews: PreviewCallback | None,
        stack: ExitStack,
    ) -> Trained:
        record, settings, note, earlier = paths.record, self.settings, self.callers.note, []
        scoring = None
        if self.evaluation:
            scoring = EvaluationCallback(self.evaluation, record, self.callers, self.distributed.is_main_process)
            scoring.before_resuming(trainer)
        if paths.state:
            load_state(paths.state, trainer)
            entries = read_log(paths.state.with_suffix(LOG_SUFFIX))
            earlier = [e for e in entries if e["step"] <= (trainer.step if "loss" in e else trainer.state.last_step)]
        trainer.stop_at = paths.ends_at
        marks = {RUN_KEY: identity.key, FORM_KEY: form_of(settings.output), RECIPE_KEY: json.dumps(identity.recipe)}
        results = Results(record, self.data.dataset, schedule, self.base.name, marks | {RUN_ID_KEY: record.id})
        loggers: list[Callback] = []
        if self.distributed.is_main_process:
            self._prepare_folder(trainer, results, previews)
            loggers.append(stack.enter_context(step_log(record.log, schedule.epoch_of, earlier, note)))
            loggers.append(
                stack.enter_context(tracking(settings.tracking, record.result, identity, trainer.step, note))
            )
        prompts = previews.prompts if previews else []
        self.callers.on_run_start(
            RunStart(record.result, trainer.step, schedule.total_steps(), schedule.per_epoch, prompts, identity.key)
        )
        drawing = [callback for callback in (scoring, previews) if callback]
        progress, checkpoints = ProgressCallback(losses_in(earlier)), CheckpointCallback(results, bool(drawing))
        validation = ValidationCallback(self.data, results)
        if paths.validates_alike:
            trainer.state.pictures = validation.key
        between_steps = [progress, validation, checkpoints, *drawing]
        trainer.fit(self.data, [*loggers, *between_steps, self.callers])
        if self.distributed.is_main_process:
            checkpoints.discard_state()
        return Trained(record.saved, progress.losses, reused=False)

    def _prepare_folder(self, trainer: Trainer, results: Results, previews: PreviewCallback | None) -> None:
        """Check that the run's last files can be written, and write its run file."""
        record, last = results.record, results.schedule.total_steps()
        for path in (checkpoint_path(record.result, last), *(previews.paths(last) if previews else ())):
            require_path_fits(path)
        if not record.owns(record.saved):
            parameters = sum(parameter.numel() for parameter in trainer.parameters)
            check_room(results.schedule, trainer.step, results.size(trainer), parameters, self.callers.note)
        write_run_file(record.result, self.files, self.data, self.settings, self.family, write=record.write_text)
        if previews:
            previews.record_prompts(trainer.step)
