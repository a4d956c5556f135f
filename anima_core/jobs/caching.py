"""Caching a dataset's latents and text."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from ..base.callbacks import QUIET, Observer
from ..base.encoders import ControlEncoder, TextEncoder
from ..base.errors import require
from ..base.messages import say
from ..data.cache.building import CachedDataset, build_cache, cache_texts, with_controls, with_limits
from ..data.cache.controls import PairedImages
from ..data.cache.settings import WHOLE, CacheSettings, Share
from ..data.sources.dataset import Dataset
from ..data.sources.finding import Permit
from ..data.sources.scan import scan
from ..data.sources.triggers import triggers_of
from ..families import likely_family
from ..families.contract import Family
from ..interop.sd_scripts.export import write_sd_scripts_cache
from ..interop.sd_scripts.reuse import SdScriptsLender
from ..pipeline.file_models import FileModels
from ..pipeline.model_files import ModelFiles
from ..pipeline.models import Models
from ..training.checks import require_cached_for, require_trainable, uses_start_images
from ..training.objectives.preservation import Preservation
from ..training.objectives.preserved_prompts import preserved_prompts, usual_prompts
from ..training.run import Run
from ..training.settings import TrainSettings
from . import upgrade


def cache_dataset(
    dataset: Dataset,
    models: Models,
    folder: Path,
    settings: CacheSettings,
    observer: Observer = QUIET,
    share: Share = WHOLE,
    control: ControlEncoder | None = None,
) -> CachedDataset:
    """Check the dataset against the family and cache it, with its token limits and sd-scripts' files."""
    family = models.family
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
    codec = models.codec()
    encoder = models.text_encoder()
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
    data: CachedDataset, settings: Preservation, models: Models, observer: Observer = QUIET
) -> CachedDataset:
    """Add the prompts that a run preserves to its cached dataset."""
    triggers = triggers_of(data.dataset)
    if not (triggers or settings.prompts):
        observer.note(
            say(
                "The dataset has no trigger_word, so the LoRA is always on, and nothing is preserved. If the "
                "captions have a trigger, set it as trigger_word. To hold certain prompts still, list them as "
                "preservation_prompts."
            )
        )
        return replace(data, preserved=())
    prompts = preserved_prompts(triggers, settings.prompts, usual_prompts(triggers, models.profile), observer.note)
    return _with_preserved(data, prompts, models.text_encoder(), observer)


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


def _with_run_controls(
    data: CachedDataset, settings: TrainSettings, models: Models, observer: Observer
) -> CachedDataset:
    """Give the items the controls that this run uses, and no others."""
    has_starts = uses_start_images(models, settings)
    own = PairedImages(models.codec()) if settings.slider.pairs else settings.method.control_encoder
    if own:
        require(not has_starts, "This model starts from an image, and can take no further control.")
        require(not data.dataset.has_clips, "Control images and a slider's pairs are for still images, not clips.")
        return with_controls(data, own, observer)
    if has_starts:
        return data if data.has_controls else with_controls(data, models.control_encoder(), observer)
    require(
        not any(source.control_folder for source in data.dataset.sources),
        "This model takes no control images. Remove control_directory, or train an LLLite or a slider from them.",
    )
    if models.files.image_encoder:
        observer.note(f"No effect from {models.files.image_encoder.name}: this model takes no start image.")
    elif data.has_controls:
        observer.note("This model takes no start image, so the cached ones are not used.")
    return data.without_controls()


def cache_for_run(
    data: CachedDataset, settings: TrainSettings, models: Models, observer: Observer = QUIET
) -> CachedDataset:
    """Add what these settings need besides the dataset: further prompts, control images or a slider's pairs."""
    require_cached_for(models.family, data)
    data = _with_run_controls(replace(data, preserved=None, extra_texts=()), settings, models, observer)
    if settings.slider.uses_prompts:
        return _with_texts(data, list(chain(*settings.slider.triples())), models.text_encoder(), "slider", observer)
    earlier = upgrade.data_of_earlier_run(data, settings, observer.note)
    if not settings.preservation.is_in_use:
        return earlier or data
    if not earlier:
        return cache_preserved(data, settings.preservation, models, observer)
    encoder = models.text_encoder()
    prompts = upgrade.earlier_preserved_prompts(earlier.dataset, settings.preservation.prompts)
    return upgrade.with_retired_prompts(_with_preserved(earlier, prompts, encoder, observer), observer.note)


def scan_run(run: Run, family: Family[Any], observer: Observer, permit: Permit | None = None) -> Dataset:
    dataset = scan(upgrade.sources_of(run), observer, run.cache_folder, permit, family.latent_space.time_factor)
    dataset.require_items()
    require_trainable(family, dataset)
    return dataset


def cache(run: Run, models: Models, dataset: Dataset, observer: Observer, share: Share = WHOLE) -> CachedDataset:
    """Cache a run's dataset, with its start images. `cache_for_run` adds the rest."""
    control = models.control_encoder() if uses_start_images(models, run.settings) else None
    return cache_dataset(dataset, models, run.cache_folder, run.caching, observer, share, control)


def open_models(run: Run, observer: Observer = QUIET) -> FileModels:
    return FileModels(run.files, run.device, observer, run.vae_options)


class _EncodersOnly(FileModels):
    """For a machine that lacks the diffusion model's file. The run file's keys stand in for it."""

    def __init__(self, run: Run, observer: Observer) -> None:
        self._family = likely_family(None, run.family)
        super().__init__(run.files, run.device, observer, run.vae_options)
        self.profile = self.family.profile()

    def _open(self, files: ModelFiles) -> Family[Any]:
        return self._family

    @property
    def takes_control(self) -> bool:
        return self.files.image_encoder is not None or str(self.files.task).startswith("i2v")


def cache_run(run: Run, observer: Observer = QUIET, share: Share = WHOLE) -> CachedDataset:
    """Cache all that a run needs, from the files that it names. The diffusion model's may be missing."""
    models = (
        open_models(run, observer) if run.files.model and run.files.model.exists() else _EncodersOnly(run, observer)
    )
    dataset = scan_run(run, models.family, observer)
    with models.encoding(run.settings.memory.limit):
        data = cache(run, models, dataset, observer, share)
        return cache_for_run(data, run.settings, models, observer) if share == WHOLE else data
