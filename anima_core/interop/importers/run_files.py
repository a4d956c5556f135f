"""Importing a run file of sd-scripts, of one of its GUIs or of musubi-tuner."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ...base.errors import AnimaError, require
from ...base.notes import Kind, Note, as_note
from ...base.values import clean_path
from ..dataset_file import Locate
from ..guis.tools import tools_of
from ..run_file import read_run_file
from .documents import format_of, lower_keys
from .models import ANIMA_FILES, MODEL, TEXT_ENCODER
from .report import Imported
from .translation import NO_FOLDER, missing_file

_NO_DATASET = {"dataset_config": "", "train_data_dir": NO_FOLDER.as_posix()}
_WITHOUT = {"dataset_config": _NO_DATASET, "sample_prompts": {"sample_prompts": ""}}
_STAND_INS = {
    "qwen3": {TEXT_ENCODER: ANIMA_FILES[TEXT_ENCODER].as_posix()},
    "vae": {"vae": ANIMA_FILES["vae"].as_posix()},
    "train_data_dir": _NO_DATASET,
}
"""What stands in for each key that the reader needs. A GUI's preset names no files."""


def _require_run_file(document: object, path: Path) -> None:
    """Name what else the file is, since a run file's reader would only list its keys as unknown."""
    first = lower_keys(document[0] if isinstance(document, list) and document else None)
    for key, part in {"path": "concepts", "prompt": "samples"}.items():
        require(key not in first, f"{path} holds only a list of {part}. Import the training config that names it.")
    require(
        not isinstance(lower_keys(document).get("directory"), list),
        f"{path} is diffusion-pipe's dataset file. Import the config that names it as its dataset.",
    )
    require(
        bool(lower_keys(document)) and format_of(path) != "YAML",
        f"{path} is not a training config of diffusion-pipe, OneTrainer, ai-toolkit or sd-scripts.",
    )


def _items(table: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        yield from _items(value) if isinstance(value, dict) else [(key, value)]


def _for_missing_files(values: Mapping[str, Any], path: Path, locate: Locate, to_do: list[str]) -> dict[str, Any]:
    """Override a dataset or prompt file from another machine: with its copy beside the run file, or with nothing."""
    flags: dict[str, Any] = {}
    for key, without in _WITHOUT.items():
        if not isinstance(written := values.get(key), str) or not re.fullmatch(r"(?i).*\.(toml|json|txt)", written):
            continue
        if os.path.exists(locate(named := clean_path(written), path)):
            continue
        if os.path.isfile(beside := locate(path.absolute().parent / named.name, path)):
            flags[key] = beside.as_posix()
        else:
            flags |= without
            to_do.append(missing_file(named, key, path))
    return flags


def import_run_file(document: Any, path: Path, locate: Locate, fill_in: bool) -> Imported:
    _require_run_file(document, path)
    values = dict(_items(document))
    notes = list[str]()
    to_do = list[str]()
    flags = _for_missing_files(values, path, locate, to_do) if fill_in else {}
    try:
        run = read_run_file(path, notes.append, locate, flags)
    except AnimaError as error:
        missing = [note.keys[0] for note in error.notes if note.kind is Kind.MISSING_KEY]
        added = {key: value for need in missing for key, value in _STAND_INS[need].items()}
        if not (fill_in and added):
            raise
        run = read_run_file(path, notes.append, locate, flags | added)
        to_do.append(Note(f"The file has no {', '.join(missing)}, so the run has stand-ins to replace.", Kind.STAND_IN))
    if not run.files.model:
        to_do.append(Note(f"Add {MODEL}, the diffusion model's file.", Kind.MISSING_KEY, [MODEL]))
    idle = [note for note in notes if as_note(note).kind in (Kind.NO_EFFECT, Kind.NOT_IMPLEMENTED)]
    named = {key for note in idle for key in as_note(note).keys}
    carried = ", ".join(key for key in values if key not in named and flags.get(key) != "")
    guis = " and ".join(dict.fromkeys(gui.name for gui in tools_of(document)))
    tool = guis or ("musubi-tuner" if run.family else "sd-scripts")
    return Imported(run, tool, [carried], [note for note in notes if note not in idle], idle, to_do)
