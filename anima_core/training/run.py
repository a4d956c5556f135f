"""A whole run: its identity, its files, and what is kept when it stops early."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..data.cache import CachedDataset, CachedItem
from ..errors import AnimaError
from ..families.contract import Family
from ..formats.files import unused
from ..formats.metadata import RUN_KEY, STEPS_KEY, run_metadata
from ..formats.run_file import ModelFiles, write_run_file
from ..formats.tensor_file import SUFFIX, open_weights, write_weights
from ..formats.weights import Weights
from ..hashing import key_of
from ..protocols import QUIET, Observer
from ..runtime.precision import compute_dtype, storage_dtype
from .log import read_losses, step_log
from .loop import Plan, StepRecord, make_stepper, training_steps
from .settings import TrainSettings
from .trainees import Trainee, trainee_for

LOG_SUFFIX = ".log.jsonl"
_FORM_KEY = "anima_form"


@dataclass(frozen=True)
class Trained:
    path: Path
    losses: list[float]
    reused: bool
    """The run had been finished before, so nothing was trained."""


def _item_identity(cached: CachedItem) -> list[object]:
    """What an item does not use is left out, so that a new feature changes no earlier run's identity."""
    source = cached.item.source
    variants = [[path.stem for path in paths] for paths in (cached.other_latents, cached.other_texts, cached.masks)]
    extras = [*variants, source.dropout_every_n_epochs, float(source.loss_weight) - 1]
    plain = [cached.latents.stem, cached.text.stem, cached.item.repeats, source.caption_dropout, source.batch_size]
    return [*plain, extras] if any(extras) else [*plain]


def run_identity(base_digest: str, data: CachedDataset, settings: TrainSettings, dtype: torch.dtype) -> str:
    """The base weights, the data and the settings that change the result; not the length, saving or memory."""
    items = [_item_identity(cached) for cached in data.items] + [list(limit) for limit in data.limits]
    parts = (settings.lora, settings.optimizer, settings.noise)
    recipe = [{key: repr(float(v) if type(v) is int else v) for key, v in asdict(p).items()} for p in parts if p]
    return key_of(base_digest, items, recipe, settings.batch_size, settings.accumulation, settings.seed, str(dtype))


def _finished(folder: Path, name: str, marks: dict[str, str]) -> Path | None:
    pattern = re.compile(re.escape(name) + r"(_\d+)?")
    for path in sorted(folder.glob(f"*{SUFFIX}")):
        with suppress(AnimaError):
            if pattern.fullmatch(path.stem) and marks.items() <= open_weights(path).metadata.items():
                return path
    return None


def _keep(save: Callable[[], Path], step: int, observer: Observer) -> None:
    """Save a stopped run without hiding the reason for the stop."""
    try:
        observer.note(f"Stopped early. The weights after step {step} are in {save()}.")
    except (AnimaError, RuntimeError) as error:
        observer.note(f"Stopped early, and the weights could not be saved: {error}")


def train(
    family: Family[Any],
    base: Weights,
    data: CachedDataset,
    settings: TrainSettings,
    device: torch.device,
    observer: Observer = QUIET,
    files: ModelFiles | None = None,
) -> Trained:
    """Train a working copy of `base`, which has the module's own names, and write the result.

    No file is ever overwritten. `files` says where the models came from, for the run file beside the result.
    """
    with data.in_use(observer):
        return _train(family, base, data, settings, device, observer, files or ModelFiles())


def _train(
    family: Family[Any],
    base: Weights,
    data: CachedDataset,
    settings: TrainSettings,
    device: torch.device,
    observer: Observer,
    files: ModelFiles,
) -> Trained:
    output, dtype = settings.output, compute_dtype(settings.memory.precision, device)
    total = Plan(data.dataset.items, settings).total_steps()
    model: nn.Module = family.load(base.cast(storage_dtype(dtype) if settings.lora else None), device, observer)
    marks = {
        RUN_KEY: run_identity(Weights.of(model.state_dict()).digest(observer), data, settings, dtype),
        _FORM_KEY: f"{output.key_style} {output.precision}",
    }
    if path := _finished(output.folder, output.name, marks | {STEPS_KEY: str(total)}):
        observer.note(f"This run is already finished: {path}")
        return Trained(path, read_losses(path.with_suffix(LOG_SUFFIX)), reused=True)

    path = unused(output.folder, output.name, SUFFIX)
    if path.stem != output.name:
        observer.note(f"{output.name}{SUFFIX} is another run's result, so this one will be {path.name}.")
    for warning in data.dataset.warnings():
        observer.note(warning)
    if idle := settings.noise.idle_settings():
        observer.note(f"With this timestep sampling and weighting, there is no effect from: {', '.join(idle)}.")
    write_run_file(path, files, data, settings)

    def save(trainee: Trainee, name: str, at: StepRecord) -> Path:
        weights, own_metadata = trainee.export(output)
        metadata = run_metadata(
            name=name,
            base_name=base.name,
            depth=len(family.blocks(model)),
            images=sum(item.repeats for item in data.dataset.items),
            resolution=data.dataset.sources[0].buckets.resolution,
            steps=at.step,
            epoch=at.epoch,
        )
        target = unused(output.folder, name, SUFFIX)
        write_weights(target, weights, metadata | own_metadata | marks)
        return target

    losses: list[float] = []
    with torch.enable_grad(), trainee_for(family, model, settings) as trainee:
        stepper = make_stepper(family, model, trainee.parameters(), settings, dtype)
        steps: Any = training_steps(family, model, stepper, data, settings, observer)
        observer.progress("Training", 0, total)
        try:
            with closing(steps), step_log(path.with_suffix(LOG_SUFFIX)) as log:
                for record in steps:
                    if record.loss is not None:
                        last_good = record
                        losses.append(record.loss)
                    log(record)
                    recent = losses[-50:]
                    detail = f"loss {sum(recent) / len(recent):.4f}" if record.loss is not None else "skipped: NaN"
                    observer.progress("Training", record.step, total, detail)
        except BaseException as error:
            if losses:
                _keep(
                    lambda: save(trainee, f"{path.stem}-step{last_good.step:06}", last_good), last_good.step, observer
                )
            if isinstance(error, torch.OutOfMemoryError):
                raise AnimaError(
                    f"The device {device} ran out of memory. Turn on gradient checkpointing, or lower the batch size "
                    "or the resolution."
                ) from None
            raise
        if len(losses) < total:
            observer.note(f"{total - len(losses)} of {total} steps were skipped, because their loss was not finite.")
        return Trained(save(trainee, path.stem, record), losses, reused=False)
