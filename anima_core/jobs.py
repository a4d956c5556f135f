"""Whole jobs from files on disk, as the command line runs them. Each holds only the models that it needs."""

from __future__ import annotations

import gc
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .adapters.editing import merged
from .adapters.lora import Lora, attached
from .adapters.strengths import Strengths
from .adapters.updates import Adapter, Factors, times
from .data.cache import CachedDataset, build_cache, with_limits
from .data.cache_settings import WHOLE, CacheSettings, Share
from .data.dataset import Dataset
from .data.scan import scan
from .errors import AnimaError, Cancelled
from .families import FAMILIES, open_model
from .families.contract import Family
from .formats.lora_files import fitted, open_adapter
from .formats.lora_keys import AdapterFile
from .formats.run_file import ModelFiles, Run
from .formats.sd_scripts.export import write_sd_scripts_cache
from .formats.sd_scripts.reuse import SdScriptsLender
from .formats.tensor_file import open_weights
from .lora_jobs import text_with_adapter, with_adapter
from .protocols import QUIET, ImageCodec, Observer, TextEncoder, stop_if_asked
from .runtime.attention import choose_kernel, use_kernel
from .runtime.memory import capped
from .runtime.precision import compute_dtype, free_device_memory, pick_device, storage_dtype
from .runtime.quantizing import OFF, require_quantization
from .sampling.euler import SampleSettings
from .sampling.generate import empty_latents, generate
from .torchrun import local_share
from .training.checks import require_device, require_libraries
from .training.first_adapter import first_adapter
from .training.previews import PreviewKit, encode_prompts
from .training.run import Trained, train
from .training.steering import Steering
from .training.team import ALONE, Team, TeamObserver
from .training.trackers import Watcher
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


def _encoders(run: Run, family: Family[Any], observer: Observer) -> tuple[Dataset, TextEncoder, WanCodec]:
    files, device = run.files, pick_device(run.device)
    dataset = scan(run.sources, observer, run.cache_folder)
    dataset.require_items()
    codec = load_codec(_needed(files.vae, "vae"), device, run.vae_chunk_size, observer, run.caching.no_half_vae)
    adapters = [(open_adapter(path, family), Strengths(strength)) for path, strength in files.merged]
    return dataset, _text_encoder(family, files, adapters, device, observer), codec


def _text_encoder(
    family: Family[Any],
    files: ModelFiles,
    adapters: Sequence[tuple[AdapterFile, Strengths]],
    device: torch.device,
    observer: Observer,
) -> TextEncoder:
    """One that is to be quantized is never whole on the device."""
    kind = files.text_quantization or OFF
    require_quantization(kind, device)
    home = device if kind == OFF else torch.device("cpu")
    encoder = family.load_text_encoder(_needed(files.text_encoder, "qwen3"), home, files.tokenizers, observer)
    for file, strengths in adapters:
        if file.text_layers and strengths.for_text:
            change = partial(text_with_adapter, file=file, strengths=strengths, dtype=torch.float32)
            encoder = family.adapted_text_encoder(encoder, change)
    return encoder if kind == OFF else family.quantized_text_encoder(encoder, kind, device, observer)


def cache_run(run: Run, observer: Observer = QUIET, share: Share = WHOLE) -> CachedDataset:
    """The diffusion model's file is only used to tell the family, and need not be there."""
    files = run.files
    family = open_model(files.model, files.llm_adapter)[0] if files.model and files.model.exists() else FAMILIES[0]
    with capped(pick_device(run.device), run.settings.memory.limit):
        return cache_dataset(family, *_encoders(run, family, observer), run.cache_folder, run.caching, observer, share)


def _decoder(codec: WanCodec) -> Callable[[Tensor], Tensor]:
    """The VAE is on the device only while it decodes."""
    device, quiet = codec.network.conv1.weight.device, WanCodec(codec.network.cpu(), codec.chunk_size)

    def decode(latents: Tensor) -> Tensor:
        try:
            quiet.network.to(device)
            return quiet.decode(latents)
        finally:
            quiet.network.cpu()

    return decode


def _prepared(run: Run, family: Family[Any], observer: Observer, team: Team) -> tuple[CachedDataset, PreviewKit | None]:
    """Processes split the caching among all, and then on each machine, which may have a disk of its own."""
    alone = TeamObserver(observer, team).unsynced()
    dataset, encoder, codec = _encoders(run, family, alone)
    for share in dict.fromkeys([Share(team.rank, team.processes), local_share()]) if team.processes > 1 else ():
        with suppress(Cancelled):
            cache_dataset(family, dataset, encoder, codec, run.cache_folder, run.caching, observer, share)
        stop_if_asked(TeamObserver(observer, team))
    data = cache_dataset(family, dataset, encoder, codec, run.cache_folder, run.caching, alone)
    prompts = run.settings.previews.prompts
    if not prompts:
        return data, None
    return data, PreviewKit(encode_prompts(prompts, encoder), _decoder(codec), codec.least_decoding_memory)


def train_run(
    run: Run,
    observer: Observer = QUIET,
    team: Team = ALONE,
    *,
    watchers: Sequence[Watcher] = (),
    steering: Steering | None = None,
) -> Trained:
    """What can fail is tried before the caching."""
    device = pick_device(run.device)
    require_libraries(run.settings)
    require_device(run.settings, device, team.processes)
    family, base = open_model(_needed(run.files.model, "pretrained_model_name_or_path"), run.files.llm_adapter)
    skeleton, note = family.skeleton(base), TeamObserver(observer, team).note
    for path, strength in run.files.merged:
        base = with_adapter(family, base, open_adapter(path, family, skeleton), Strengths(strength), note)
    if run.settings.lora:
        first_adapter(family, skeleton, run.settings.lora, run.settings.seed, lambda message: None)
    run.settings.memory.require_depth(len(family.blocks(skeleton)))
    with capped(device, run.settings.memory.limit):
        data, kit = _prepared(run, family, observer, team)
    _release()
    return train(
        family,
        base,
        data,
        run.settings,
        device,
        observer,
        run.files,
        kit=kit,
        watchers=watchers,
        team=team,
        steering=steering,
    )


def _split(file: AdapterFile, model: nn.Module, strength: Callable[[str], float]) -> tuple[Lora, Adapter]:
    """What can stay beside the weights does, because merging into half precision rounds some of it away."""
    linear = {path for path, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    beside = {p: times(u, strength(p)) for p, u in file.layers.items() if p in linear and isinstance(u, Factors)}
    return beside, {path: update for path, update in file.layers.items() if path not in beside}


def sample_files(
    files: ModelFiles,
    prompts: list[str],
    negative: str,
    size: tuple[int, int],
    settings: SampleSettings,
    *,
    lora: Path | None = None,
    strengths: Strengths | None = None,
    made_for: int = 0,
    precision: str = "auto",
    device: str = "auto",
    observer: Observer = QUIET,
    attention: str = "auto",
    quantize: str = OFF,
) -> tuple[Tensor, Tensor]:
    """One picture for each prompt: the normalised latents, and their pixels."""
    where = pick_device(device)
    dtype = compute_dtype(precision, where)
    family, base = open_model(_needed(files.model, "a model"), files.llm_adapter)
    start = empty_latents(family, *size, len(prompts))
    skeleton = family.skeleton(base)
    file = open_adapter(lora, family, skeleton) if lora else AdapterFile("", {})
    file, strengths = fitted(file, family, skeleton, observer.note, made_for), strengths or Strengths()
    strength = strengths.for_layers(family, len(family.blocks(skeleton)))
    beside, rest = _split(file, skeleton, strength)
    codec = load_codec(_needed(files.vae, "a VAE"), where, observer=observer)

    _needed(files.text_encoder, "a text encoder")
    encoder = _text_encoder(family, files, [(file, strengths)], where, observer)
    *positive, unwanted = encoder.encode([*prompts, negative], literal=False)
    del encoder
    _release()

    model = family.load_quantized(
        merged(base.cast(storage_dtype(dtype)), rest, strength, dtype), quantize, where, observer
    )
    use_kernel(family.blocks(model), choose_kernel(attention, where, dtype, False, observer.note))
    with attached(model, beside):
        latents = generate(family, model, positive, [unwanted], start, settings, dtype, observer)
    del model
    _release()
    return latents, torch.cat([codec.decode(item[None]) for item in latents])
