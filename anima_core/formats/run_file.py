"""The run file: sd-scripts' `--config_file` TOML, with its keys in any sections."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..adapters.lora import LoraSettings
from ..data.cache import CachedDataset
from ..data.cache_settings import CacheSettings
from ..data.dataset import Source
from ..errors import require
from ..flow import NoiseSettings
from ..training.optimizer import OptimizerSettings
from ..training.settings import MemorySettings, OutputSettings, TrainSettings
from .dataset_file import beside_or_here, dataset_file_text, folder_sources, read_dataset_file
from .dataset_keys import SOURCE_FIELDS
from .files import write_bytes
from .keys import gather, spell
from .run_keys import RUN_KEYS
from .toml_file import blaming, read_toml, toml_lines

FORMAT_VERSION = 1


@dataclass(frozen=True)
class ModelFiles:
    model: Path | None = None
    llm_adapter: Path | None = None
    text_encoder: Path | None = None
    vae: Path | None = None
    qwen3_tokenizer: Path | None = None
    t5_tokenizer: Path | None = None
    remark: str = ""
    """Whatever about the models a run file has no key for. It is written as a comment."""

    @property
    def tokenizers(self) -> dict[str, Path | None]:
        return {"qwen3": self.qwen3_tokenizer, "t5": self.t5_tokenizer}


@dataclass(frozen=True)
class Run:
    files: ModelFiles
    sources: tuple[Source, ...]
    settings: TrainSettings
    cache_folder: Path
    vae_chunk_size: int = 0
    device: str = "auto"
    caching: CacheSettings = field(default_factory=CacheSettings)


def _flattened(document: dict[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in document.items():
        require(key != "datasets", "this is a dataset file. Name it as dataset_config in a run file.")
        for name, inner in (_flattened(value) if isinstance(value, dict) else {key: value}).items():
            require(name not in values or values[name] == inner, f"{name} is set twice, to different values.")
            values[name] = inner
    return values


def _settings(groups: dict[str, dict[str, Any]], note: Callable[[str], None]) -> TrainSettings:
    special = groups["special"]
    optimizer = groups["optimizer"] | special.get("optimizer_args", {})
    is_lora = bool(groups["lora"] or special.keys() & {"module", "unet_only", "unet_lr"})
    if not is_lora:
        note("The run file has no network_module, so this is a full fine-tune and not a LoRA.")
    elif not special.get("unet_only"):
        note("Qwen3 stays frozen, as if network_train_unet_only were set.")
    if "unet_lr" in special:
        optimizer["learning_rate"] = special["unet_lr"]
    return TrainSettings(
        **groups["train"],
        lora=LoraSettings(**groups["lora"]) if is_lora else None,
        optimizer=OptimizerSettings(**optimizer),
        noise=NoiseSettings(**groups["noise"]),
        memory=MemorySettings(**groups["memory"]),
        output=OutputSettings(**groups["output"]),
    )


def _sources(groups: dict[str, dict[str, Any]], path: Path, note: Callable[[str], None]) -> list[Source]:
    require(bool(groups["source"].keys() & {"folder", "metadata_file"}), "it needs train_data_dir or dataset_config.")
    reg_folder = groups["special"].get("reg_folder")
    return folder_sources(groups, path, beside_or_here, note, reg_folder and beside_or_here(reg_folder, path))


def read_run_file(path: Path, note: Callable[[str], None]) -> Run:
    document = read_toml(path, note)
    with blaming(path):
        values = _flattened(document)
        version = values.get("run_file_version", FORMAT_VERSION)
        require(version == FORMAT_VERSION, f"run_file_version is {version!r}, which needs a newer Anima Nodes.")
        groups = gather(values, RUN_KEYS, note)
        settings = _settings(groups, note)
        located: dict[str, Any] = {name: beside_or_here(file, path) for name, file in groups["files"].items()}
        files = ModelFiles(**located)
        require(files.text_encoder is not None, "it needs qwen3, the text encoder's file.")
        require(files.vae is not None, "it needs vae, the VAE's file.")
        caching, dataset_file = CacheSettings(**groups["cache"]), groups["special"].get("dataset_file")
        sources = [] if dataset_file else _sources(groups, path, note)
    if dataset_file:
        if ignored := [key for key in ("train_data_dir", "reg_data_dir", "in_json") if values.get(key)]:
            note(f"No effect from {', '.join(ignored)}: dataset_config names the folders.")
        defaults = {key: value for key, value in values.items() if key in SOURCE_FIELDS}
        defaults["num_repeats"] = groups["source"].get("repeats", 1)
        sources = read_dataset_file(beside_or_here(dataset_file, path), note, defaults)
    places = {"cache_folder": settings.output.folder / "cache", **groups["run"]}
    return Run(files, tuple(sources), settings, **places, caching=caching)


def write_run_file(result: Path, files: ModelFiles, data: CachedDataset, settings: TrainSettings) -> None:
    """Write `<name>.run.toml` and `<name>.dataset.toml` beside a run's result, with no setting left to a default."""
    dataset_file, optimizer = result.with_suffix(".dataset.toml"), settings.optimizer
    groups = {name: getattr(settings, name) for name in ("lora", "optimizer", "noise", "memory", "output")}
    values = {
        "run_file_version": FORMAT_VERSION,
        **spell(RUN_KEYS, {"files": files}),
        "dataset_config": dataset_file,
        "cache_dir": data.folder,
        **spell(RUN_KEYS, {"cache": data.settings}),
        **({"network_module": "networks.lora_anima", "network_train_unet_only": True} if settings.lora else {}),
        "optimizer_type": "AdamW",
        "optimizer_args": [
            "betas={},{}".format(*optimizer.betas),
            f"eps={optimizer.eps}",
            f"weight_decay={optimizer.weight_decay}",
        ],
        **spell(RUN_KEYS, {"train": settings, **groups}),
    }
    lines = [*(f"# {line}" for line in files.remark.splitlines()), *toml_lines(values), ""]
    write_bytes(dataset_file, dataset_file_text(data.dataset.sources).encode(errors="replace"))
    write_bytes(result.with_suffix(".run.toml"), "\n".join(lines).encode(errors="replace"))
