"""Errors and warnings about a run's settings and dataset, before its first step."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from ..base.callbacks import ignore
from ..base.encoders import PIXELS
from ..base.errors import require, some_of
from ..data.cache.building import CachedDataset
from ..data.cache.entries import read_entry
from ..data.sources.dataset import Dataset
from ..families import known_families
from ..families.contract import Family
from ..methods.lllite.settings import EDGES
from ..pipeline.models import Models
from ..runtime.precision import compute_dtype
from ..runtime.quantizing import require_quantization
from .callbacks.preview_lora import open_preview_lora
from .callbacks.trackers import require_trackers
from .optim.kinds import KINDS
from .optim.trial import tried_kind
from .settings import SaveSettings, TrainSettings, ValidationSettings

MIN_PRODIGY_RATE = 0.1
EDGE_MAPS_CHECKED = 100


def require_libraries(settings: TrainSettings) -> None:
    KINDS[settings.optimizer.kind].load()
    require_trackers(settings.tracking)


def require_patience_counts(settings: TrainSettings) -> None:
    require(
        not settings.evaluation.patience or bool(settings.saving.every_steps or settings.saving.every_epochs),
        "evaluation_patience counts checkpoints, and this run saves none. Set save_every_n_steps or "
        "save_every_n_epochs, or connect Anima Save Settings.",
    )


def require_runnable(settings: TrainSettings, device: torch.device, processes: int = 1) -> None:
    """Check the settings against this machine."""
    require_libraries(settings)
    require_patience_counts(settings)
    require_device(settings, device, processes)


def require_fit(settings: TrainSettings, models: Models) -> None:
    """Check the settings against the model."""
    if not settings.text_encoder.is_in_use:  # otherwise its layers are not all there yet
        settings.method.require_fit(models.family, models.skeleton, settings.seed)
    open_preview_lora(settings.fast_sampling, models.family, models.skeleton, ignore)
    settings.memory.require_depth(len(models.family.blocks(models.skeleton)))


def require_device(settings: TrainSettings, device: torch.device, processes: int) -> None:
    memory = settings.memory
    require_quantization(memory.quantize, device)
    require(processes == 1 or not memory.retry, "retry_out_of_memory is for one process: others would be left waiting.")
    kind = tried_kind(settings, device)
    if memory.fused_backward:
        require(
            not kind.all_at_once,
            f"fused_backward_pass cannot work with {kind.title}, which looks at all layers together. "
            "Choose another optimizer.",
        )
        require(processes == 1, "fused_backward_pass is for one process. Several share the gradients among them.")
        require(
            compute_dtype(memory.precision, device) != torch.float16,
            "fused_backward_pass cannot repeat a step whose gradients overflow, which fp16 needs. Use bf16 or fp32.",
        )


def require_trainable(family: Family[Any], dataset: Dataset) -> None:
    require_stills_or_video(family, dataset)
    multiple = family.size_multiple
    space = family.latent_space
    uneven = sorted({item.frames for item in dataset.items if item.frames != space.whole_clip(item.frames)})
    require(
        not uneven,
        f"The {family.name} family needs clips of {space.time_factor}n + 1 frames, not {some_of(uneven)}. "
        "Change target_frames.",
    )
    odd = dict.fromkeys("{}x{}".format(*i.bucket) for i in dataset.items if any(side % multiple for side in i.bucket))
    require(
        not odd,
        f"The {family.name} family needs sides in multiples of {multiple}, and some buckets are not "
        f"({some_of(odd, 2)}). Set the resolution and bucket_reso_steps to multiples of {multiple}.",
    )


def require_stills_or_video(family: Family[Any], dataset: Dataset) -> None:
    videos = dict.fromkeys(item.path.name for item in dataset.items if item.frames > 1)
    require(
        bool(family.frame_rate) or not videos,
        f"The {family.name} family trains on still images, and the dataset has clips ({some_of(videos, 2)}). Use a "
        "video model, or set target_frames to 1 to train on single frames.",
    )


def uses_start_images(models: Models, settings: TrainSettings) -> bool:
    """Whether a run gives the model the start images or control images of the family's `control_encoder`."""
    is_asked = settings.start_frame.is_given
    require(
        models.family.may_take_start_image or not is_asked,
        "image_to_video is for a model that works with or without a start image, such as TI2V-5B. Turn it off.",
    )
    return is_asked or models.takes_control


def _note_blank_edge_maps(data: CachedDataset, note: Callable[[str], None]) -> None:
    sample = data.items[:: math.ceil(len(data.items) / EDGE_MAPS_CHECKED)]
    if blank := [one.item.path.name for one in sample if not read_entry(one.controls[0])[PIXELS].any()]:
        note(
            f"No edges were found in {len(blank)} of the {len(sample)} images that were checked ({some_of(blank)}), so "
            "those teach no control. Lower lllite_edge_low and lllite_edge_high, or the node's edge_low and edge_high."
        )


def require_cached_for(family: Family[Any], data: CachedDataset) -> None:
    """Refuse a cache that was made for another kind of model."""
    cached_by = next((known for known in known_families() if known.name == data.family), family)
    require(
        family.reads_texts_of(cached_by),
        f"The dataset was cached with the {data.family} family's text encoder, and the model is of the {family.name} "
        "family. Load the text encoder that belongs to the model.",
    )
    require(
        family.latent_space == cached_by.latent_space,
        f"The dataset was cached with the {data.family} family's VAE. Load the one that belongs to the model.",
    )
    require_trainable(family, data.dataset)


def _unused_keep_settings(saving: SaveSettings) -> list[str]:
    pairs = {
        "save_last_n_steps": (saving.keep_steps, saving.every_steps),
        "save_last_n_epochs": (saving.keep_epochs, saving.every_epochs),
    }
    return [name for name, (keep, every) in pairs.items() if keep and not every]


def note_settings(settings: TrainSettings, data: CachedDataset, note: Callable[[str], None]) -> None:
    dataset = data.dataset
    if settings.lllite and settings.lllite.source == EDGES:
        _note_blank_edge_maps(data, note)
    for warning in () if settings.slider.uses_prompts else dataset.warnings():
        note(warning)
    optimizer = settings.optimizer
    previews = settings.previews
    title = KINDS[optimizer.kind].title + (" at relative_step=True" if optimizer.sets_own_rate else "")
    idle = {
        "this timestep sampling, weighting and loss": settings.noise.idle_settings(),
        f"{title} and this schedule": optimizer.idle_settings(),
        "this kind of adapter": settings.lora.idle_settings() if settings.lora else [],
        "a preservation_weight of 0": [f"preservation_{name}" for name in settings.preservation.idle_settings()],
        "a frozen text encoder": ["text_encoder_lr"] * len(settings.text_encoder.idle_settings()),
        "no slider_positive": [f"slider_{name}" for name in settings.slider.idle_settings()],
        "no edge maps": [f"lllite_{name}" for name in settings.lllite.idle_settings()] if settings.lllite else [],
        "no such checkpoints": _unused_keep_settings(settings.saving),
    }
    for cause, names in idle.items():
        if names:
            note(f"With {cause}, there is no effect from: {', '.join(names)}.")
    for text in optimizer.notes():
        note(text)
    if optimizer.estimates_rate and optimizer.learning_rate < MIN_PRODIGY_RATE:
        note(
            f"{title} multiplies its estimate by the learning rate, which should be 1, not {optimizer.learning_rate:g}."
        )
    if settings.validation != ValidationSettings() and not any(item.held_out for item in dataset.items):
        note("No image is held out, so there is no validation loss. Set the dataset's validation_split.")
    if settings.noise.smaller_at_high_noise and len({source.buckets.resolution for source in dataset.sources}) == 1:
        note("smaller_at_high_noise has no effect, because the dataset has no extra_resolutions.")
    if (previews.every_steps or previews.every_epochs) and not previews.prompts:
        note("There are no previews, because there are no prompts for them (sample_prompts).")
