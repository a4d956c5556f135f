"""Training a run: checking it, caching what is missing, and encoding the prompts that it draws."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from ..base.callbacks import QUIET, Observer, ignore, stop_if_asked
from ..base.encoders import Control
from ..base.errors import AnimaError, Cancelled
from ..data.cache.building import CachedDataset
from ..data.cache.settings import Share
from ..data.sources.dataset import Dataset
from ..data.sources.triggers import triggers_of
from ..pipeline.controls import ControlKey, encode_controls
from ..pipeline.denoiser import EncodedPrompts
from ..pipeline.models import Models
from ..pipeline.prompts import Prompt, with_trigger
from ..pipeline.shaping import shaped
from ..runtime.memory import is_out_of_memory, release_frames
from ..training.callbacks.base import Callback, CallbackList, with_observer
from ..training.callbacks.evaluation import EvaluationKit
from ..training.callbacks.preview_lora import open_preview_lora
from ..training.callbacks.previews import PreviewKit
from ..training.checks import require_fit, require_runnable, uses_start_images
from ..training.distributed.context import SINGLE_PROCESS, DistributedContext, DistributedObserver
from ..training.distributed.torchrun import local_share
from ..training.loading import with_boundary
from ..training.memory.planner import out_of_memory_error
from ..training.run import Run
from ..training.settings import TrainSettings
from ..training.text_encoder import data_with_tokens, prompts_with_tokens
from .caching import cache, cache_for_run, open_models, scan_run
from .evaluating import scorer_for
from .fitting import Fit, Trained


def train_run(
    run: Run,
    observer: Observer = QUIET,
    distributed: DistributedContext = SINGLE_PROCESS,
    *,
    callbacks: Sequence[Callback] = (),
) -> Trained:
    """Train a run with the models from the files that it names."""
    models = open_models(run, DistributedObserver(observer, distributed).unsynced())
    return train(run, models, observer, distributed=distributed, callbacks=callbacks)


def train(
    run: Run,
    models: Models,
    observer: Observer = QUIET,
    *,
    data: CachedDataset | Dataset | None = None,
    distributed: DistributedContext = SINGLE_PROCESS,
    callbacks: Sequence[Callback] = (),
    origin: Mapping[str, Any] | None = None,
    resume: str = "",
) -> Trained:
    """Train a working copy of the diffusion model, and write the result. No other run's file is ever overwritten.

    It resumes from the run's state, if there is one, and saves that before any exception leaves. `data` is the run's
    dataset, if that is scanned or cached already. `origin` is JSON that the run's record keeps for the caller.
    `resume` names a stopped run to go on from even if the dataset has changed since.
    """
    callers = CallbackList(with_observer(observer, callbacks), distributed.is_main_process)
    settings = with_boundary(run.settings, models, callers.note)
    require_runnable(settings, models.device, distributed.world_size)
    require_fit(settings, models)
    try:
        with models.encoding(settings.memory.limit):
            fit = _prepare(replace(run, settings=settings), models, data, callers, distributed)
        data = fit.data
        with models.denoising(settings.memory.limit, callers.note), data.in_use(callers), torch.enable_grad():
            return fit.run(dict(origin or {}), resume)
    except BaseException as error:
        failure = error
        if isinstance(data, CachedDataset) and is_out_of_memory(error):
            failure = out_of_memory_error(settings, models.device, distributed, data.dataset.has_clips)
        if isinstance(failure, Exception) and not isinstance(failure, AnimaError | Cancelled):
            release_frames(error)
            raise
    # A traceback keeps its functions' closures, and with them the model. A stop or a user's error needs none.
    failure.__traceback__ = failure.__context__ = failure.__cause__ = None
    release_frames(failure)
    try:
        raise failure
    finally:
        del failure  # or it and this frame would keep each other, and the models, alive


def _prepare(
    run: Run,
    models: Models,
    data: CachedDataset | Dataset | None,
    callers: CallbackList,
    distributed: DistributedContext,
) -> Fit:
    """Do all that needs the encoders. What may fail at once comes before the slow caching."""
    settings = run.settings
    local = DistributedObserver(callers, distributed).unsynced()
    data = data or scan_run(run, models.family, local)
    dataset = data if isinstance(data, Dataset) else data.dataset
    network, tokenize = models.trainable_text_encoder() if settings.text_encoder.is_in_use else (None, None)
    fast_lora = open_preview_lora(settings.fast_sampling, models.family, models.skeleton, local.note)

    def kit_for(prompts: Sequence[Prompt], controls: Mapping[ControlKey, Control]) -> PreviewKit:
        texts = models.encode_prompts(prompts)
        encoded = EncodedPrompts(prompts_with_tokens(texts, tokenize) if tokenize else texts, controls)
        return PreviewKit(prompts, encoded, models.decoder, fast_lora)

    def kit_to_try(text: str, seed: int) -> PreviewKit:
        prompts = [settings.fast_sampling.prompt(_to_try(text, seed, dataset, models))]
        with models.encoding_between_steps():
            return kit_for(prompts, _preview_controls(prompts, dataset, settings, models, ignore))

    scoring = None
    if settings.evaluation.in_training:
        scorer = scorer_for(
            models, dataset, settings.evaluation, settings.fast_sampling, settings.memory.quantize, local
        )
        scoring = EvaluationKit(scorer, kit_for(scorer.suite.prompts, {}))
    previews = None
    if prompts := shaped(settings.previews.prompts, models.family, dataset, local.note):
        prompts = [settings.fast_sampling.prompt(prompt) for prompt in prompts]
        previews = kit_for(prompts, _preview_controls(prompts, dataset, settings, models, local.note))
    if isinstance(data, Dataset):
        _cache_shares(run, models, dataset, DistributedObserver(callers, distributed))
        data = cache(run, models, dataset, local)
    data = cache_for_run(data, settings, models, local)
    if tokenize:
        data = data_with_tokens(data, tokenize)
    return Fit(settings, models, data, distributed, callers, previews, scoring, kit_to_try, network)


def _to_try(text: str, seed: int, dataset: Dataset, models: Models) -> Prompt:
    """Give a typed prompt the model's usual settings, its safety tag and its negative."""
    profile = models.profile
    usual = models.family.sampler.usual
    text = with_trigger(text, next((trigger.word for trigger in triggers_of(dataset)), ""))
    prompt = Prompt(profile.style.rated(text), profile.style.negative_for(text), seed=seed, frame_count=1)
    prompt = replace(prompt, sample_steps=usual.steps, scale=profile.cfg or usual.cfg, flow_shift=usual.shift)
    return shaped([prompt], models.family, dataset, ignore)[0]


def _preview_controls(
    prompts: Sequence[Prompt], dataset: Dataset, settings: TrainSettings, models: Models, note: Callable[[str], None]
) -> dict[ControlKey, Control]:
    encoder = models.control_encoder() if uses_start_images(models, settings) else settings.method.control_encoder
    if encoder:
        return encode_controls(prompts, dataset, encoder, note)
    if any(prompt.image_path for prompt in prompts):
        note("No effect from the previews' start images: this model takes none.")
    return {}


def _cache_shares(run: Run, models: Models, dataset: Dataset, observer: DistributedObserver) -> None:
    """Split the caching among all processes, and then again on each machine, which may have a disk of its own."""
    distributed = observer.distributed
    if distributed.world_size == 1:
        return
    for share in dict.fromkeys([Share(distributed.rank, distributed.world_size), local_share()]):
        with suppress(Cancelled):
            cache(run, models, dataset, observer.observer, share)
        stop_if_asked(observer)
