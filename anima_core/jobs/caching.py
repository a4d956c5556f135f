"""Caching a dataset's latents and text."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from ..base.callbacks import QUIET, Observer
from ..base.encoders import ControlEncoder, ImageCodec, TextEncoder
from ..base.errors import require
from ..data.cache.building import CachedDataset, build_cache, cache_texts, with_controls, with_limits
from ..data.cache.controls import LLLiteControls, PairedImages
from ..data.cache.settings import WHOLE, CacheSettings, Share
from ..data.sources.dataset import Dataset
from ..data.sources.scan import scan
from ..data.sources.triggers import triggers_of
from ..families import likely_family, open_model
from ..families.contract import Family
from ..families.latent_space import Codec
from ..interop.sd_scripts.export import write_sd_scripts_cache
from ..interop.sd_scripts.reuse import SdScriptsLender
from ..methods.lora.files import open_adapter
from ..methods.lora.strengths import Strengths
from ..runtime.devices import pick_device
from ..runtime.memory import claimed
from ..training.checks import require_trainable, uses_start_images
from ..training.objectives.preservation import Preservation
from ..training.objectives.preserved_prompts import BUILT_IN, preserved_prompts
from ..training.run import ModelFiles, Run
from ..training.settings import TrainSettings
from ..weights.lazy import Weights
from . import upgrade
from .encoders import load_codec, load_control_encoder, load_text_encoder, needed


def cache_dataset(
    family: Family[Any],
    dataset: Dataset,
    encoder: TextEncoder,
    codec: ImageCodec,
    folder: Path,
    settings: CacheSettings,
    observer: Observer = QUIET,
    share: Share = WHOLE,
    control: ControlEncoder | None = None,
) -> CachedDataset:
    """Check the dataset against the family and cache it, with its token limits and sd-scripts' files."""
    require_trainable(family, dataset)
    require(
        settings.sd_scripts == "off" or family.has_sd_scripts_cache,
        "sd-scripts' cache files are for Anima. Set sd_scripts_cache to off.",
    )
    needs_start = control and control.from_first_frame and not family.may_take_start_image
    if needs_start and (stills := sum(item.frames == 1 for item in dataset.items)):
        observer.note(
            f"{stills} items have one frame. Each is its own start image, and teaches this model next to nothing."
        )
    limits = family.token_limits(settings.token_counts)
    lender = SdScriptsLender(dataset.items) if settings.sd_scripts == "reuse" else None
    space = family.latent_space
    data = build_cache(
        dataset, encoder, codec, folder, observer, settings, lender=lender, share=share, control=control, space=space
    )
    data = replace(data, family=family.name)
    if lender:
        observer.note(lender.report())
    if settings.sd_scripts == "write":
        write_sd_scripts_cache(dataset, encoder, codec, folder, observer=observer, settings=settings, share=share)
    return with_limits(data, limits, observer) if share == WHOLE else data


def cache_preserved(
    data: CachedDataset, settings: Preservation, encoder: TextEncoder, observer: Observer = QUIET
) -> CachedDataset:
    """Add the prompts that a run preserves to its cached dataset."""
    triggers = triggers_of(data.dataset)
    if not (triggers or settings.prompts):
        observer.note(
            "The dataset has no trigger_word, so the LoRA is always on, and nothing is preserved. If the captions have "
            "a trigger, set it as trigger_word. To hold certain prompts still, list them as preservation_prompts."
        )
        return replace(data, preserved=())
    style = likely_family(None, data.family).prompt_style(encoder)
    built_in = [style.rated(prompt) for prompt in BUILT_IN]
    prompts = preserved_prompts(triggers, settings.prompts, built_in, observer.note)
    return _with_preserved(data, prompts, encoder, observer)


def _with_preserved(
    data: CachedDataset, prompts: Sequence[str], encoder: TextEncoder, observer: Observer
) -> CachedDataset:
    data = _with_texts(data, prompts, encoder, "preserved", observer)
    return replace(data, preserved=tuple(path for _, path in data.extra_texts[-len(prompts) :]))


def _with_texts(
    data: CachedDataset, texts: Sequence[str], encoder: TextEncoder, purpose: str, observer: Observer
) -> CachedDataset:
    added = zip(texts, cache_texts(data, texts, encoder, purpose, observer), strict=True)
    return replace(data, extra_texts=(*data.extra_texts, *added))


def cache_for_run(
    data: CachedDataset,
    settings: TrainSettings,
    encoder: Callable[[], TextEncoder],
    codec: ImageCodec,
    observer: Observer = QUIET,
) -> CachedDataset:
    """Add what these settings need besides the dataset: further prompts, control images or a slider's pairs."""
    if settings.slider.uses_prompts:
        return _with_texts(data, list(chain(*settings.slider.triples())), encoder(), "slider", observer)
    if settings.slider.pairs:
        data = with_controls(data, PairedImages(codec), observer)
    elif settings.lllite:
        data = with_controls(data, LLLiteControls(settings.lllite), observer)
    earlier = upgrade.data_of_earlier_run(data, settings, observer.note)
    if not settings.preservation.is_in_use:
        return earlier or data
    if not earlier:
        return cache_preserved(data, settings.preservation, encoder(), observer)
    prompts = upgrade.earlier_preserved_prompts(earlier.dataset, settings.preservation.prompts)
    return upgrade.with_retired_prompts(_with_preserved(earlier, prompts, encoder(), observer), observer.note)


class Encoders(NamedTuple):
    text: TextEncoder
    codec: Codec
    control: ControlEncoder | None


def load_encoders(run: Run, family: Family[Any], takes_control: bool, observer: Observer) -> tuple[Dataset, Encoders]:
    files, device, space = run.files, pick_device(run.device), family.latent_space
    dataset = scan(run.sources, observer, run.cache_folder, frame_step=space.time_factor)
    dataset.require_items()
    require_trainable(family, dataset)
    no_half, in_ram = run.caching.no_half_vae, run.vae_history_in_ram
    codec = load_codec(needed(files.vae, "vae"), device, run.vae_chunk_size, observer, no_half, in_ram, space)
    control = load_control_encoder(family, files, takes_control, codec, device, observer)
    adapters = [(open_adapter(path, family), Strengths(strength)) for path, strength in files.merged]
    return dataset, Encoders(load_text_encoder(family, files, adapters, device, observer), codec, control)


def cache_with(
    run: Run, family: Family[Any], dataset: Dataset, encoders: Encoders, observer: Observer, share: Share = WHOLE
) -> CachedDataset:
    text, codec, control = encoders
    data = cache_dataset(family, dataset, text, codec, run.cache_folder, run.caching, observer, share, control)
    return cache_for_run(data, run.settings, lambda: text, codec, observer) if share == WHOLE else data


def open_run_model(files: ModelFiles) -> tuple[Family[Any], Weights, nn.Module]:
    """Open a run's model and check its `task`. Returns the family, the weights and a meta-device module."""
    family, base = open_model(needed(files.model, "pretrained_model_name_or_path, or dit"), files.llm_adapter)
    skeleton = family.skeleton(base)
    if files.task:
        family.require_task(skeleton, files.task)
    family.require_image_encoder(skeleton, files.image_encoder is not None)
    return family, base, skeleton


def cache_run(run: Run, observer: Observer = QUIET, share: Share = WHOLE) -> CachedDataset:
    """Cache a run's dataset. The model's file only identifies the family; without it, the run file's keys do."""
    if run.files.model and run.files.model.exists():
        family, _, skeleton = open_run_model(run.files)
        takes_control = uses_start_images(family, skeleton, run.settings)
    else:
        family = likely_family(None, run.family)
        takes_control = run.files.image_encoder is not None or str(run.files.task).startswith("i2v")
        takes_control |= run.settings.start_frame.is_given
    with claimed(pick_device(run.device), run.settings.memory.limit):
        return cache_with(run, family, *load_encoders(run, family, takes_control, observer), observer, share)
