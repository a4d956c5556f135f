"""The run file: sd-scripts' `--config_file` TOML, with its keys in any sections."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ..base.errors import require
from ..base.files import write_bytes
from ..base.keys import spell
from ..base.toml_file import Spell, absolute, read_json, read_toml, toml_lines
from ..data.sources.dataset_toml import dataset_file_text
from ..families.contract import Family
from ..methods.lora.metadata import network_module
from ..training.run import Run
from .dataset_file import Locate, beside_or_here
from .prompt_file import prompts_text
from .run_keys import FORMAT_VERSION, RUN_KEYS
from .run_reading import run_from_document
from .run_settings import settings_values


def read_run_file(
    path: Path, note: Callable[[str], None], locate: Locate = beside_or_here, flags: Mapping[str, Any] | None = None
) -> Run:
    """Read a run file, or a GUI's TOML or JSON. `locate` resolves every path that it reads from."""
    document = read_json(path, note) if path.suffix.lower() == ".json" else read_toml(path, note)
    require(isinstance(document, dict), f"{path} is no run file: it has no keys.")
    return run_from_document(document, path, note, locate, flags)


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
