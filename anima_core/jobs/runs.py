"""Training a `Run` from files on disk, as `anima train` does. Only the models in use are kept in memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..base.callbacks import QUIET, Observer, stop_if_asked
from ..base.errors import Cancelled, cleaning_up, require
from ..data.cache.building import CachedDataset
from ..data.cache.controls import LLLiteControls
from ..data.cache.settings import Share
from ..evaluation.preview_prompts import encode_controls, shaped
from ..families.contract import Family
from ..families.latent_space import Codec
from ..methods.lora.files import open_adapter
from ..methods.lora.initial import initial_adapter
from ..methods.lora.strengths import Strengths
from ..runtime.devices import pick_device
from ..runtime.memory import claimed
from ..training.callbacks.base import Callback
from ..training.callbacks.evaluation import EvaluationKit, require_patience_counts
from ..training.callbacks.preview_lora import open_preview_lora
from ..training.callbacks.previews import PreviewKit, encode_prompts
from ..training.checks import require_device, require_libraries, uses_start_images
from ..training.distributed.context import SINGLE_PROCESS, DistributedContext, DistributedObserver
from ..training.distributed.torchrun import local_share
from ..training.run import Run
from ..training.settings import TrainSettings
from ..weights.lazy import Weights
from .caching import cache_with, load_encoders, open_run_model
from .encoders import release
from .evaluating import embedder_for, require_scorable, scorer_for
from .lora import with_adapter
from .training import Trained, train


def decoder_of(codec: Codec) -> Callable[[Tensor], Tensor]:
    """Make a preview decoder whose VAE is on the device only while it decodes."""
    device = next(codec.network.parameters()).device
    quiet = type(codec)(codec.network.cpu(), codec.chunk_size, QUIET, codec.history_in_ram)

    def decode(latents: Tensor) -> Tensor:
        try:
            quiet.network.to(device)
            return quiet.decode(latents)
        finally:
            with cleaning_up("Moving the VAE back to RAM"):
                quiet.network.cpu()

    return decode


def _prepared(
    run: Run,
    family: Family[Any],
    base: Weights,
    takes_control: bool,
    observer: Observer,
    distributed: DistributedContext,
) -> tuple[CachedDataset, dict[str, Any]]:
    """Cache the dataset and encode the prompts for previews and scoring. Returns those as arguments of `train`.

    The caching is split among all processes, and then again on each machine, which may have a disk of its own.
    """
    local, prompts = DistributedObserver(observer, distributed).unsynced(), run.settings.previews.prompts
    wanted, embedder, scorer = run.settings.evaluation, None, None
    if wanted.in_training:
        require_scorable(family, base)
        embedder = embedder_for(wanted, local)
    dataset, encoders = load_encoders(run, family, takes_control, local)
    if embedder:
        drawn_with = run.settings.memory.quantize, run.settings.fast_sampling
        scorer = scorer_for(family, base, dataset, wanted, embedder, encoders.text, encoders.codec, local, *drawn_with)
    control = LLLiteControls(run.settings.lllite) if run.settings.lllite else encoders.control
    controls = encode_controls(shaped(prompts, family, dataset, lambda note: None), dataset, control, local.note)
    more: dict[str, Any] = {}
    if run.settings.text_encoder.is_in_use:
        more["text_encoder"] = family.trainable_text_encoder(encoders.text)
    for share in (
        dict.fromkeys([Share(distributed.rank, distributed.world_size), local_share()])
        if distributed.world_size > 1
        else ()
    ):
        with suppress(Cancelled):
            cache_with(run, family, dataset, encoders, observer, share)
        stop_if_asked(DistributedObserver(observer, distributed))
    data, codec = cache_with(run, family, dataset, encoders, local), encoders.codec
    if not (prompts or scorer):
        return data, more
    texts = encode_prompts([*prompts, *(scorer.suite.prompts if scorer else ())], encoders.text)
    kit = PreviewKit(texts, decoder_of(codec), codec.least_decoding_memory, controls)
    return data, more | {"kit": kit if prompts else None, "evaluation": EvaluationKit(scorer, kit) if scorer else None}


def open_merged(run: Run, note: Callable[[str], None]) -> tuple[Family[Any], Weights, nn.Module]:
    """Like `open_run_model`, with the adapters that the run merges into its model."""
    family, base, skeleton = open_run_model(run.files)
    for path, strength in run.files.merged:
        base = with_adapter(family, base, open_adapter(path, family, skeleton), Strengths(strength), note)
    return family, base, skeleton


def require_runnable(settings: TrainSettings, device: torch.device, world_size: int) -> None:
    require_libraries(settings)
    require_patience_counts(settings)
    require_device(settings, device, world_size)


def require_fit(settings: TrainSettings, family: Family[Any], skeleton: nn.Module) -> None:
    """Check the adapter's layers and the memory plan against the model."""
    if settings.lora and not settings.text_encoder.is_in_use:  # otherwise its layers are not all there yet
        initial_adapter(family, skeleton, settings.lora, settings.seed, lambda message: None)
    require(bool(family.lllite_layers) or not settings.lllite, f"The {family.name} family has no ControlNet-LLLite.")
    open_preview_lora(settings.fast_sampling, family, skeleton, lambda message: None)
    settings.memory.require_depth(len(family.blocks(skeleton)))


def check_run(run: Run, world_size: int, note: Callable[[str], None]) -> tuple[Family[Any], Weights, nn.Module]:
    """Check a run's settings against the machine and the model, and return what `open_merged` does."""
    require_runnable(run.settings, pick_device(run.device), world_size)
    family, base, skeleton = open_merged(run, note)
    require_fit(run.settings, family, skeleton)
    return family, base, skeleton


def train_run(
    run: Run,
    observer: Observer = QUIET,
    distributed: DistributedContext = SINGLE_PROCESS,
    *,
    callbacks: Sequence[Callback] = (),
) -> Trained:
    """Cache and train a run. The settings and model files are checked before the slow caching."""
    device = pick_device(run.device)
    family, base, skeleton = check_run(run, distributed.world_size, DistributedObserver(observer, distributed).note)
    high_noise = None
    if other := run.files.high_noise_model:
        family.expert_boundary(skeleton)
        high_noise = open_merged(replace(run, files=replace(run.files, model=other)), lambda message: None)[1]
    with claimed(device, run.settings.memory.limit):
        data, prepared = _prepared(
            run, family, base, uses_start_images(family, skeleton, run.settings), observer, distributed
        )
    release()
    return train(
        family,
        base,
        data,
        run.settings,
        device,
        observer,
        run.files,
        distributed=distributed,
        callbacks=callbacks,
        high_noise=high_noise,
        **prepared,
    )
