"""Reading a run file that lacks something which the user can still choose on the canvas."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...anima_core import AnimaError
from ...anima_core.interop.importers import Imported, import_config, other_tool
from ...anima_core.interop.importers.documents import read_document
from ...anima_core.interop.importers.translation import NO_FOLDER
from ...anima_core.interop.run_file import read_run_file
from .files import NO_FILE, DroppedFiles

NO_PROMPT = "the prompt file is missing"
_NO_DATASET = {"dataset_config": "", "train_data_dir": NO_FOLDER.as_posix()}
_NEEDS: dict[str, dict[str, Any]] = {
    "it needs qwen3": {"qwen3": NO_FILE.as_posix()},
    "it needs vae": {"vae": NO_FILE.as_posix()},
    "it needs train_data_dir": _NO_DATASET,
}
"""The keys that answer each of the reader's complaints. A GUI's preset names no files."""


def _keys_naming(name: str, table: object, key: str = "") -> Iterator[str]:
    if isinstance(table, dict):
        for inner, value in table.items():
            yield from _keys_naming(name, value, str(inner))
    elif isinstance(table, str) and name in table:
        yield key


def _in_place_of(file: Path, config: Path) -> dict[str, Any]:
    keys = list(_keys_naming(file.name, read_document(config, lambda note: None)))
    if prompt_keys := [key for key in keys if "prompt" in key.lower()]:
        return dict.fromkeys(prompt_keys, "") | {"sample_prompts": [NO_PROMPT]}
    return _NO_DATASET if "dataset_config" in map(str.lower, keys) else {}


def _with_flags(config: Path, files: DroppedFiles, flags: dict[str, Any]) -> Imported:
    notes: list[str] = []
    run = read_run_file(config, notes.append, files.locate, flags)
    idle = [note for note in notes if note.startswith("No effect from")]
    return Imported(run, "", [], [note for note in notes if note not in idle], idle)


def import_anyway(config: Path, files: DroppedFiles) -> tuple[Imported, list[Path]]:
    """Import a config. Also returns the dataset and prompt files that it does without, as the config names them."""
    try:
        return import_config(config, files.locate), []
    except AnimaError as error:
        problems = str(error)
        unread = [place for place in files.named if files.is_absent(place) and str(place) in problems]
        replaced = {files.named[place]: keys for place in unread if (keys := _in_place_of(place, config))}
        answers = [*replaced.values(), *(keys for need, keys in _NEEDS.items() if need in problems)]
        if not answers or other_tool(config):
            raise
    return _with_flags(config, files, {key: value for keys in answers for key, value in keys.items()}), list(replaced)
