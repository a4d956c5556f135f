"""Whole jobs from files on disk, as the command line runs them. Each holds only the models that it needs."""

from __future__ import annotations

import gc
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .adapters.lora import attached
from .data.cache import CachedDataset, build_cache, with_limits
from .data.cache_settings import WHOLE, CacheSettings, Share
from .data.dataset import Dataset
from .data.scan import scan
from .errors import AnimaError
from .families import FAMILIES, open_model
from .families.contract import Family
from .formats.lora_keys import read_lora
from .formats.run_file import ModelFiles, Run
from .formats.sd_scripts.export import write_sd_scripts_cache
from .formats.sd_scripts.reuse import SdScriptsLender
from .formats.tensor_file import open_weights
from .protocols import QUIET, ImageCodec, Observer, TextEncoder
from .runtime.precision import compute_dtype, free_device_memory, pick_device, storage_dtype
from .sampling.euler import SampleSettings
from .sampling.generate import empty_latents, generate
from .training.run import Trained, train
from .vae.codec import WanCodec
from .vae.loading import load_vae, vae_dtype


def _needed(path: Path | None, key: str) -> Path:
    if path is None:
        raise AnimaError(f"The run file needs {key}.")
    return path


def _release() -> None:
    gc.collect()
    free_device_memory()


def load_codec(
    path: Path, device: torch.device, chunk_size: int = 0, observer: Observer = QUIET, no_half: bool = False
) -> WanCodec:
    dtype = torch.float32 if no_half else vae_dtype(device)
    return WanCodec(load_vae(open_weights(path), device, dtype, observer), chunk_size, observer)


def cache_dataset(
    family: Family[Any],
    dataset: Dataset,
    encoder: TextEncoder,
    codec: ImageCodec,
    folder: Path,
    settings: CacheSettings,
    observer: Observer = QUIET,
    share: Share = WHOLE,
) -> CachedDataset:
    """`build_cache`, with all that the settings ask for around it."""
    limits = family.token_limits(settings.token_counts)
    lender = SdScriptsLender(dataset.items) if settings.sd_scripts == "reuse" else None
    data = build_cache(dataset, encoder, codec, folder, observer, settings, lender=lender, share=share)
    if lender:
        observer.note(lender.report())
    if settings.sd_scripts == "write":
        write_sd_scripts_cache(dataset, encoder, codec, folder, family.name, observer, settings, share)
    return with_limits(data, limits, observer) if share == WHOLE else data


def cache_run(run: Run, observer: Observer = QUIET, share: Share = WHOLE) -> CachedDataset:
    """The diffusion model's file is only used to tell the family, and need not be there."""
    files, device = run.files, pick_device(run.device)
    family = open_model(files.model, files.llm_adapter)[0] if files.model and files.model.exists() else FAMILIES[0]
    dataset = scan(run.sources, observer, run.cache_folder)
    dataset.require_items()
    codec = load_codec(_needed(files.vae, "vae"), device, run.vae_chunk_size, observer, run.caching.no_half_vae)
    encoder = family.load_text_encoder(_needed(files.text_encoder, "qwen3"), device, files.tokenizers, observer)
    return cache_dataset(family, dataset, encoder, codec, run.cache_folder, run.caching, observer, share)


def train_run(run: Run, observer: Observer = QUIET) -> Trained:
    family, base = open_model(_needed(run.files.model, "pretrained_model_name_or_path"), run.files.llm_adapter)
    family.skeleton(base)  # a wrong file should fail now, and not after the caching
    data = cache_run(run, observer)
    _release()
    return train(family, base, data, run.settings, pick_device(run.device), observer, run.files)


def sample_files(
    files: ModelFiles,
    prompts: list[str],
    negative: str,
    size: tuple[int, int],
    settings: SampleSettings,
    *,
    lora: Path | None = None,
    precision: str = "auto",
    device: str = "auto",
    observer: Observer = QUIET,
) -> tuple[Tensor, Tensor]:
    """One picture for each prompt: the normalised latents, and their pixels."""
    where = pick_device(device)
    dtype = compute_dtype(precision, where)
    family, base = open_model(_needed(files.model, "a model"), files.llm_adapter)
    start = empty_latents(family, *size, len(prompts))
    skeleton = family.skeleton(base)
    factors = read_lora(open_weights(lora), family, skeleton) if lora else {}
    codec = load_codec(_needed(files.vae, "a VAE"), where, observer=observer)

    encoder = family.load_text_encoder(_needed(files.text_encoder, "a text encoder"), where, files.tokenizers, observer)
    *positive, unwanted = encoder.encode([*prompts, negative], literal=False)
    del encoder
    _release()

    model = family.load(base.cast(storage_dtype(dtype)), where, observer)
    with attached(model, factors):
        latents = generate(family, model, positive, [unwanted], start, settings, dtype, observer)
    del model
    _release()
    return latents, torch.cat([codec.decode(item[None]) for item in latents])
