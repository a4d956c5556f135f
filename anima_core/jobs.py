"""Whole jobs from files on disk, as the command line runs them. Each holds only the models that it needs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from .adapters.strengths import Strengths
from .data.cache import CachedDataset, build_cache, with_limits
from .data.cache_settings import WHOLE, CacheSettings, Share
from .data.dataset import Dataset
from .data.scan import scan
from .encoders import load_codec, load_control_encoder, load_text_encoder, needed, release
from .errors import Cancelled, cleaning_up, require
from .families import likely_family, open_model
from .families.anima.family import ANIMA
from .families.contract import Family
from .formats.lora_files import open_adapter
from .formats.run_file import ModelFiles, Run
from .formats.sd_scripts.export import write_sd_scripts_cache
from .formats.sd_scripts.reuse import SdScriptsLender
from .formats.weights import Weights
from .lora_jobs import with_adapter
from .protocols import QUIET, ControlEncoder, ImageCodec, Observer, TextEncoder, stop_if_asked
from .runtime.devices import pick_device
from .runtime.memory import claimed
from .sample_jobs import sample_files as sample_files
from .torchrun import local_share
from .training.checks import require_device, require_libraries, require_trainable
from .training.first_adapter import first_adapter
from .training.preview_prompts import encode_controls, shaped
from .training.previews import PreviewKit, encode_prompts
from .training.run import Trained, train
from .training.steering import Steering
from .training.team import ALONE, Team, TeamObserver
from .training.trackers import Watcher
from .vae.codec import WanCodec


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
    """`build_cache`, with all that the settings ask for around it."""
    require_trainable(family, dataset)
    require(
        settings.sd_scripts == "off" or family is ANIMA,
        "sd-scripts' cache files are for Anima. Set sd_scripts_cache to off.",
    )
    if control and control.from_first_frame and (stills := sum(item.frames == 1 for item in dataset.items)):
        observer.note(
            f"{stills} items have one frame. Each is its own start image, and teaches this model next to nothing."
        )
    limits = family.token_limits(settings.token_counts)
    lender = SdScriptsLender(dataset.items) if settings.sd_scripts == "reuse" else None
    data = build_cache(dataset, encoder, codec, folder, observer, settings, lender=lender, share=share, control=control)
    data = replace(data, family=family.name)
    if lender:
        observer.note(lender.report())
    if settings.sd_scripts == "write":
        write_sd_scripts_cache(dataset, encoder, codec, folder, family.name, observer, settings, share)
    return with_limits(data, limits, observer) if share == WHOLE else data


class _Encoders(NamedTuple):
    text: TextEncoder
    codec: WanCodec
    control: ControlEncoder | None


def _encoders(run: Run, family: Family[Any], takes_control: bool, observer: Observer) -> tuple[Dataset, _Encoders]:
    files, device = run.files, pick_device(run.device)
    dataset = scan(run.sources, observer, run.cache_folder)
    dataset.require_items()
    require_trainable(family, dataset)
    no_half, in_ram = run.caching.no_half_vae, run.vae_history_in_ram
    codec = load_codec(needed(files.vae, "vae"), device, run.vae_chunk_size, observer, no_half, in_ram)
    control = load_control_encoder(family, files, takes_control, codec, device, observer)
    adapters = [(open_adapter(path, family), Strengths(strength)) for path, strength in files.merged]
    return dataset, _Encoders(load_text_encoder(family, files, adapters, device, observer), codec, control)


def _cached(
    run: Run, family: Family[Any], dataset: Dataset, encoders: _Encoders, observer: Observer, share: Share = WHOLE
) -> CachedDataset:
    text, codec, control = encoders
    return cache_dataset(family, dataset, text, codec, run.cache_folder, run.caching, observer, share, control)


def _opened(files: ModelFiles) -> tuple[Family[Any], Weights, nn.Module]:
    """With the model's skeleton."""
    family, base = open_model(needed(files.model, "pretrained_model_name_or_path, or dit"), files.llm_adapter)
    skeleton = family.skeleton(base)
    if files.task:
        family.require_task(skeleton, files.task)
    return family, base, skeleton


def cache_run(run: Run, observer: Observer = QUIET, share: Share = WHOLE) -> CachedDataset:
    """The diffusion model's file only tells what kind of model it is. Without it, the run file's keys tell."""
    if run.files.model and run.files.model.exists():
        family, _, skeleton = _opened(run.files)
        takes_control = family.takes_control(skeleton)
    else:
        family = likely_family(None, run.family)
        takes_control = run.files.image_encoder is not None
    with claimed(pick_device(run.device), run.settings.memory.limit):
        return _cached(run, family, *_encoders(run, family, takes_control, observer), observer, share)


def _decoder(codec: WanCodec) -> Callable[[Tensor], Tensor]:
    """The VAE is on the device only while it decodes."""
    device = codec.network.conv1.weight.device
    quiet = WanCodec(codec.network.cpu(), codec.chunk_size, history_in_ram=codec.history_in_ram)

    def decode(latents: Tensor) -> Tensor:
        try:
            quiet.network.to(device)
            return quiet.decode(latents)
        finally:
            with cleaning_up("Moving the VAE back to RAM"):
                quiet.network.cpu()

    return decode


def _prepared(
    run: Run, family: Family[Any], takes_control: bool, observer: Observer, team: Team
) -> tuple[CachedDataset, PreviewKit | None]:
    """Processes split the caching among all, and then on each machine, which may have a disk of its own."""
    alone, prompts = TeamObserver(observer, team).unsynced(), run.settings.previews.prompts
    dataset, encoders = _encoders(run, family, takes_control, alone)
    controls = encode_controls(
        shaped(prompts, family, dataset, lambda note: None), dataset, encoders.control, alone.note
    )
    for share in dict.fromkeys([Share(team.rank, team.processes), local_share()]) if team.processes > 1 else ():
        with suppress(Cancelled):
            _cached(run, family, dataset, encoders, observer, share)
        stop_if_asked(TeamObserver(observer, team))
    data, codec = _cached(run, family, dataset, encoders, alone), encoders.codec
    if not prompts:
        return data, None
    return data, PreviewKit(
        encode_prompts(prompts, encoders.text), _decoder(codec), codec.least_decoding_memory, controls
    )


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
    (family, base, skeleton), note = _opened(run.files), TeamObserver(observer, team).note
    for path, strength in run.files.merged:
        base = with_adapter(family, base, open_adapter(path, family, skeleton), Strengths(strength), note)
    if run.settings.lora:
        first_adapter(family, skeleton, run.settings.lora, run.settings.seed, lambda message: None)
    run.settings.memory.require_depth(len(family.blocks(skeleton)))
    with claimed(device, run.settings.memory.limit):
        data, kit = _prepared(run, family, family.takes_control(skeleton), observer, team)
    release()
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
