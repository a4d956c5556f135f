"""The run file: sd-scripts' `--config_file` TOML, with its keys in any sections."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from itertools import chain, repeat
from pathlib import Path
from typing import Any

from ..adapters.metadata import network_module
from ..base.errors import require
from ..base.files import write_bytes
from ..base.keys import gather, spell
from ..base.toml_file import Spell, absolute, blaming, read_toml, toml_lines
from ..data.cache.building import CachedDataset
from ..data.cache.settings import CacheSettings
from ..data.sources.dataset import Source
from ..data.sources.dataset_keys import DATASET_KEYS, SOURCE_FIELDS
from ..data.sources.dataset_toml import dataset_file_text
from ..families import DEFAULT_FAMILY, family_of_run
from ..families.contract import Family
from ..training.run import ModelFiles, Run
from ..training.settings import TrainSettings
from . import musubi
from .dataset_file import Locate, beside_or_here, dataset_sources, folder_sources, read_dataset_file
from .prompt_file import prompts_text
from .run_keys import RUN_KEYS
from .run_settings import read_settings, settings_values

FORMAT_VERSION = 1


def _flattened(document: dict[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in document.items():
        for name, inner in (_flattened(value) if isinstance(value, dict) else {key: value}).items():
            require(name not in values or values[name] == inner, f"{name} is set twice, to different values.")
            values[name] = inner
    return values


def _grouped(values: Mapping[str, Any], note: Callable[[str], None]) -> dict[str, dict[str, Any]]:
    """Parse the values into their groups, with musubi-tuner's keys under sd-scripts' names."""
    groups = gather(values, RUN_KEYS, note)
    for key, value in groups["renamed"].items():
        group, name, _ = RUN_KEYS.fields[musubi.RENAMED[key]]
        require(groups[group].setdefault(name, value) == value, f"{key} and {musubi.RENAMED[key]} differ. Keep one.")
    for usual, value in (musubi.SWITCHES[key] for key, is_on in groups["switches"].items() if is_on):
        group, name, _ = RUN_KEYS.fields[usual]
        groups[group].setdefault(name, value)
    return groups


def _files(groups: dict[str, dict[str, Any]], path: Path, family: Family[Any], locate: Locate) -> ModelFiles:
    located: dict[str, Any] = {
        name: locate(v, path) if isinstance(v, Path) else v for name, v in groups["files"].items()
    }
    if "task" in located:
        located["task"] = family.parse_task(located["task"])
    loras, multipliers = (groups["special"].get(name, ()) for name in ("base_weights", "multipliers"))
    require(not loras or len(multipliers) <= len(loras), "base_weights_multiplier has more entries than base_weights.")
    merged = zip((locate(lora, path) for lora in loras), chain(multipliers, repeat(1.0)), strict=False)
    files = ModelFiles(**located, merged=tuple(merged))
    require(files.text_encoder is not None, "it needs qwen3, or t5 for Wan: the text encoder's file.")
    require(files.vae is not None, "it needs vae, the VAE's file.")
    return files


def _sources(
    groups: dict[str, dict[str, Any]], path: Path, note: Callable[[str], None], locate: Locate
) -> list[Source]:
    require(bool(groups["source"].keys() & {"folder", "metadata_file"}), "it needs train_data_dir or dataset_config.")
    reg_folder = groups["special"].get("reg_folder")
    return folder_sources(groups, path, locate, note, reg_folder and locate(reg_folder, path))


def run_from_document(
    document: Mapping[str, Any], path: Path, note: Callable[[str], None], locate: Locate = beside_or_here
) -> Run:
    """Make a run from the contents of the file at `path`. They may include a dataset file's `datasets` tables."""
    with blaming(path):
        values = _flattened(dict(document))
        datasets = values.pop("datasets", None)
        is_run = values.keys() - DATASET_KEYS.fields.keys()
        require(not datasets or bool(is_run), "this is a dataset file. Name it as dataset_config in a run file.")
        version = values.get("run_file_version", FORMAT_VERSION)
        require(version == FORMAT_VERSION, f"run_file_version is {version!r}, which needs a newer Anima Nodes.")
        model = _grouped(values, lambda message: None)["files"].get("model")
        family = family_of_run(model and locate(model, path), values)
        values = dict(family.with_run_defaults(values | ({"dataset_config": path.name} if datasets else {})))
        groups = _grouped(values, note)
        settings = read_settings(groups, lambda named: locate(named, path), note, family.sampler)
        files = _files(groups, path, family, locate)
        caching, dataset_file = CacheSettings(**groups["cache"]), groups["special"].get("dataset_file")
        defaults = {key: value for key, value in values.items() if key in SOURCE_FIELDS}
        defaults["num_repeats"] = groups["source"].get("repeats", 1)
        if datasets:
            sources = dataset_sources({"datasets": datasets}, path, note, defaults, locate)
        elif not dataset_file:
            sources = _sources(groups, path, note, locate)
    if dataset_file and not datasets:
        if ignored := [key for key in ("train_data_dir", "reg_data_dir", "in_json") if values.get(key)]:
            note(f"No effect from {', '.join(ignored)}: dataset_config names the folders.")
        sources = read_dataset_file(locate(dataset_file, path), note, defaults, locate)
    places = {"cache_folder": settings.output.folder / "cache", **groups["run"]}
    name = "" if family is DEFAULT_FAMILY else family.name
    return Run(files, tuple(sources), settings, **places, caching=caching, family=name)


def read_run_file(path: Path, note: Callable[[str], None], locate: Locate = beside_or_here) -> Run:
    """Read a run file. `locate` resolves every path that it reads from."""
    return run_from_document(read_toml(path, note), path, note, locate)


TextWriter = Callable[[Path, bytes], Path]
"""Writes a file, and returns the path that it used."""


def _replacing(path: Path, data: bytes) -> Path:
    write_bytes(path, data, overwrite=True)
    return path


def write_run(
    result: Path,
    run: Run,
    spell_path: Spell = absolute,
    family: Family[Any] | None = None,
    write: TextWriter = _replacing,
) -> Path:
    """Write `<name>.run.toml`, with its dataset file and its prompts, beside where a result of that name would be."""
    file, dataset_file, prompts_file = map(result.with_suffix, (".run.toml", ".dataset.toml", ".prompts.json"))
    dataset_file = write(dataset_file, dataset_file_text(run.sources, spell_path).encode(errors="replace"))
    if prompts := run.settings.previews.prompts:
        prompts_file = write(prompts_file, prompts_text(prompts, spell_path).encode(errors="replace"))
    values = {
        "run_file_version": FORMAT_VERSION,
        **spell(RUN_KEYS, {"files": run.files}),
        "base_weights": [lora for lora, _ in run.files.merged] or None,
        "base_weights_multiplier": [strength for _, strength in run.files.merged] or None,
        "dataset_config": dataset_file,
        "cache_dir": run.cache_folder,
        **spell(RUN_KEYS, {"cache": run.caching}),
        **settings_values(run.settings, prompts_file),
    }
    if family:
        if run.settings.lora and not network_module(run.settings.lora):
            values["network_module"] = family.adapter_metadata.get("ss_network_module", values["network_module"])
        values = {family.run_file_keys.get(key, key): value for key, value in values.items()}
    lines = [*(f"# {line}" for line in run.files.remark.splitlines()), *toml_lines(values, spell_path), ""]
    return write(file, "\n".join(lines).encode(errors="replace"))


def write_run_file(
    result: Path,
    files: ModelFiles,
    data: CachedDataset,
    settings: TrainSettings,
    family: Family[Any] | None = None,
    write: TextWriter = _replacing,
) -> None:
    """Write the run file beside a run's result. Every setting that changes the result is spelled out."""
    run = Run(files, data.dataset.sources, settings, data.folder, caching=data.settings)
    write_run(result, run, family=family, write=write)
