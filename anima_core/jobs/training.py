"""A whole run: finding what has been done of it, and setting up the rest."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..base.callbacks import QUIET, Observer
from ..base.errors import AnimaError, Cancelled, require
from ..base.files import require_path_fits, sweep
from ..base.locks import locked
from ..data.cache.building import CachedDataset
from ..data.sources.outputs import PREVIEW_FOLDER
from ..evaluation.preview_prompts import shaped
from ..families.contract import Family
from ..interop.run_file import write_run_file
from ..runtime.memory import claimed, free_memory, has_own_memory, is_out_of_memory, release_frames
from ..runtime.precision import compute_dtype
from ..runtime.quantizing import OFF
from ..training.callbacks.previews import Previewer, PreviewKit
from ..training.callbacks.steering import RunStart, Steering
from ..training.callbacks.trackers import Watcher, tracking
from ..training.callbacks.validation import Validator
from ..training.checkpoints.disk import check_room
from ..training.checkpoints.log import LOG_SUFFIX, losses_in, read_log, read_losses, step_log
from ..training.checkpoints.output_paths import OutputPaths, find_output_paths
from ..training.checkpoints.results import Results, form_of
from ..training.checkpoints.run_files import checkpoint_path
from ..training.checkpoints.saved import make_latest
from ..training.checkpoints.state import TrainingState, load_state
from ..training.checks import data_for, note_settings, require_device, require_libraries
from ..training.distributed.context import SINGLE_PROCESS, DistributedContext, DistributedObserver
from ..training.distributed.engines import Engine, Replicas, Shards
from ..training.identity import Identity, identify
from ..training.loop import trainee_stepper
from ..training.memory.planner import Planner, retries
from ..training.memory.survey import largest_batch
from ..training.run import ModelFiles
from ..training.schedule import Schedule
from ..training.session import Session
from ..training.settings import TrainSettings
from ..training.trainable import TrainableParameters, trainable_for
from ..weights.lazy import Weights
from ..weights.metadata import FORM_KEY, RECIPE_KEY, RUN_ID_KEY, RUN_KEY

_ROOMY = 0.8
"""The share of a GPU that frozen weights may fill before there is a plan."""


@dataclass(frozen=True)
class Trained:
    path: Path
    losses: list[float]
    """Those of the whole run, also if it was resumed. Only the first of several processes has the earlier ones."""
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
    watchers: Sequence[Watcher] = (),
    team: DistributedContext = SINGLE_PROCESS,
    steering: Steering | None = None,
    origin: Mapping[str, Any] | None = None,
) -> Trained:
    """Train a working copy of `base`, which has the module's own names, and write the result.

    It goes on from the run's state, if there is one, and saves that before any exception leaves. No other run's file is
    ever overwritten. `files` says where the models came from, for the run file beside the result. `origin` is JSON
    that the run's record keeps for the caller.
    """
    require_libraries(settings)
    require_device(settings, device, team.world_size)
    require(kit is not None or not settings.previews.prompts, "Previews need their encoded prompts and a VAE.")
    shared = DistributedObserver(observer, team)
    data = data_for(family, family.skeleton(base), data, shared.note)
    run = _Run(family, base, data, settings, device, shared, files or ModelFiles(), kit, watchers, steering, origin)
    try:
        with data.in_use(observer), torch.enable_grad(), claimed(device, settings.memory.limit):
            return run.train()
    except BaseException as error:
        failure = _out_of_memory(settings, device, team, data.dataset.has_clips) if is_out_of_memory(error) else error
        if isinstance(failure, Exception) and not isinstance(failure, AnimaError | Cancelled):
            release_frames(error)
            raise
    # A traceback keeps its functions' closures, and with them the model. A stop or a user's error needs none.
    failure.__traceback__ = failure.__context__ = failure.__cause__ = None
    release_frames(failure)
    raise failure


def _out_of_memory(
    settings: TrainSettings, device: torch.device, team: DistributedContext, has_clips: bool
) -> AnimaError:
    memory, remedy = settings.memory, "Free some"
    if memory.gradient_checkpointing is False or memory.checkpointed_blocks is not None:
        remedy = "Leave gradient checkpointing to the planner"
    elif memory.streamed_blocks is not None and settings.lora and has_own_memory(device):
        remedy = "Leave blocks_to_swap to the planner"
    elif not (memory.gradient_checkpointing or retries(memory, team)):
        remedy = "Turn on gradient checkpointing"
    lighter = "" if settings.lora else ", or choose bf16 weights, Adafactor and the fused backward pass"
    return AnimaError(
        f"The device {device} ran out of memory. {remedy}, and the run resumes. Or start a smaller one: lower the "
        f"batch size{', the number of frames' * has_clips} or the resolution{lighter}."
    )


@dataclass(frozen=True)
class _Run:
    """It keeps no tensors, so they all go when a call ends."""

    family: Family[Any]
    base: Weights
    data: CachedDataset
    settings: TrainSettings
    device: torch.device
    observer: DistributedObserver
    files: ModelFiles
    kit: PreviewKit | None
    watchers: Sequence[Watcher]
    steering: Steering | None
    origin: Mapping[str, Any] | None

    @property
    def dtype(self) -> torch.dtype:
        return compute_dtype(self.settings.memory.precision, self.device)

    def _first_home(self, frozen: Weights) -> torch.device | str:
        """RAM, from where the plan moves it. Several processes would each hold it there, so theirs go straight on."""
        if self.observer.team.world_size == 1 or not (self.family.keeps_stored_weights and has_own_memory(self.device)):
            return "cpu"
        return self.device if frozen.least_bytes() < (free_memory(self.device) or 0) * _ROOMY else "cpu"

    def _loaded(self, observer: Observer) -> tuple[nn.Module, str]:
        """With its digest. Nothing else may keep its tensors, or those that go to the device would stay in RAM too."""
        family, kind, alone = self.family, self.settings.memory.quantize, self.observer.team.world_size == 1
        if not self.settings.lora:
            model = family.load(self.base, self.device if alone else "cpu", observer)  # an engine moves it from there
            return model, Weights.of(model.state_dict()).digest(observer)
        weights = family.stored_for(self.base, self.dtype, self.device)
        model = family.load_quantized(weights, kind, self._first_home(weights), observer)
        return model, (Weights.of(model.state_dict()) if kind == OFF else weights).digest(observer)

    def train(self) -> Trained:
        settings, team, alone = self.settings, self.observer.team, self.observer.unsynced()
        plan = Schedule(self.data.dataset.items, settings, team.world_size)
        model, digest = self._loaded(alone)
        identity = identify(digest, self.data, settings, self.dtype, team.world_size)
        broadcast = team.broadcast(lambda: identity)
        require(broadcast == identity, f"Its run is not the first process's: {identity.differences(broadcast.recipe)}.")

        with ExitStack() as stack:
            place = team.broadcast(lambda: self._claim(plan, identity, stack))
            if place.message:
                self.observer.note(place.message)
            if place.is_finished:
                return Trained(place.record.saved, read_losses(place.record.log), reused=True)
            if team.is_main_process:
                stack.enter_context(place.record.keeping_status())
            note_settings(settings, self.data.dataset, self.observer.note)
            trainable = stack.enter_context(trainable_for(self.family, model, settings, alone))
            session = self._session(model, trainable, plan, identity, place, stack)
            return Trained(session.run(), session.losses, reused=False)

    def _claim(self, plan: Schedule, identity: Identity, stack: ExitStack) -> OutputPaths:
        """The name stays locked for the run, and the folder until the record is there: `a` may want `a_2`'s place."""
        output, observer = self.settings.output, self.observer.unsynced()
        name_lock = locked(output.folder / f".{output.name}.lock", observer, f"training under the name {output.name}")
        if not stack.enter_context(name_lock):
            observer.note(
                f"{output.folder} cannot be locked. Start no second run under the name {output.name} while this one "
                "trains, or they would write the same files."
            )
        with locked(output.folder / ".runs.claim", observer, "starting a run"):
            for folder in (output.folder, output.folder / PREVIEW_FOLDER):
                sweep(folder)
            place = find_output_paths(output.folder, output.name, identity, form_of(output), plan.total_steps())
            record, origin = place.record, dict(self.origin or {})
            if not place.is_finished:
                record.steps_per_epoch, record.origin = plan.per_epoch, origin
                record.save()
                return place
            make_latest(record)
            if origin and origin != record.origin and record.is_own_record(record.path):
                with suppress(AnimaError):  # a finished run serves from a full disk too
                    replace(record, origin=origin).save()
        return place

    def _engine(self, model: nn.Module, trainable: TrainableParameters) -> Engine:
        processes = self.observer.team.world_size
        if processes == 1:
            return Engine()
        if self.settings.lora:
            return Replicas(trainable.parameters())
        return Shards(model, self.family.blocks(model), self.device, processes)

    def _session(
        self,
        model: nn.Module,
        trainable: TrainableParameters,
        plan: Schedule,
        identity: Identity,
        place: OutputPaths,
        stack: ExitStack,
    ) -> Session:
        family, settings, dataset, team, note = (
            self.family,
            self.settings,
            self.data.dataset,
            self.observer.team,
            self.observer.note,
        )
        prompts = shaped(settings.previews.prompts, family, dataset, note)
        steering = self.steering if team.is_main_process else None
        shown = steering.planned if steering else lambda description: None
        planner = Planner(family, model, settings, self.device, self.dtype, team, note, shown)
        batch = largest_batch(self.data, settings, family.size_multiple)
        trainable.begin(batch.seeds)
        for_previews = self.kit.least_memory(family, model, prompts, self.dtype) if self.kit else 0
        stack.enter_context(planner.planned(batch, for_previews))
        engine = self._engine(model, trainable)
        stepper = trainee_stepper(family, model, trainable, settings, self.dtype, engine, team, note)
        standing, earlier = TrainingState(), []
        if place.state:
            standing = load_state(place.state, stepper, dict(zip(trainable.rates, trainable.parameters(), strict=True)))
            entries = read_log(place.state.with_suffix(LOG_SUFFIX))
            earlier = [e for e in entries if e["step"] <= (stepper.steps if "loss" in e else standing.last_step)]

        record = place.record
        marks = {RUN_KEY: identity.key, FORM_KEY: form_of(settings.output), RECIPE_KEY: json.dumps(identity.recipe)}
        marks |= {RUN_ID_KEY: record.id}
        results = Results(record, trainable, stepper, dataset, plan, self.base.name, len(family.blocks(model)), marks)
        previewer = None
        if self.kit and prompts:
            previewer = Previewer(
                family, model, engine, self.dtype, prompts, self.kit, place.result, team.is_main_process, record.id
            )
        log, watchers = None, []
        if team.is_main_process:
            last = plan.total_steps()
            for path in (checkpoint_path(place.result, last), *(previewer.paths(last) if previewer else ())):
                require_path_fits(path)
            if not record.owns(record.saved):
                parameters = sum(parameter.numel() for parameter in trainable.parameters())
                check_room(plan, stepper.steps, results.result_bytes, parameters, note)
            write_run_file(place.result, self.files, self.data, settings, family, write=record.write_text)
            if previewer:
                is_drawn = stepper.steps and all(map(Path.exists, previewer.paths(stepper.steps)))
                record.draws([prompt.prompt for prompt in prompts], stepper.steps + bool(is_drawn))
            log = stack.enter_context(step_log(record.log, earlier, note))
            trackers = stack.enter_context(tracking(settings.tracking, place.result, identity, stepper.steps, note))
            watchers = [trackers, *self.watchers]
        if steering:
            steering.begun(
                RunStart(place.result, stepper.steps, plan.total_steps(), plan.per_epoch, prompts, identity.key)
            )
        validator, losses = Validator(self.data, settings, team), losses_in(earlier)
        return Session(
            family,
            model,
            self.dtype,
            self.data,
            results,
            validator,
            previewer,
            standing,
            losses,
            log,
            watchers,
            self.observer,
            planner,
            steering=self.steering,
            ends_at=place.ends_at,
        )
