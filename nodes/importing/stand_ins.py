"""Reading a run file without its dataset file or its prompt file, which a browser does not send along."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path

from ...anima_core import AnimaError
from ...anima_core.base.files import write_bytes
from ...anima_core.interop.importers import Imported, import_config
from ...anima_core.interop.importers.documents import read_document
from ...anima_core.interop.importers.translation import NO_FOLDER
from .files import DroppedFiles

NO_PROMPT = "the prompt file is missing"
_DATASET = f'[[datasets]]\n[[datasets.subsets]]\nimage_dir = "{NO_FOLDER.as_posix()}"'
_PROMPTS = {".toml": f'[[prompt.subset]]\nprompt = "{NO_PROMPT}"', ".json": json.dumps([NO_PROMPT])}


def _texts(table: object, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(table, dict):
        for name, value in table.items():
            yield from _texts(value, str(name))
    elif isinstance(table, str):
        yield key.lower(), table


def _stand_in(config: Path, place: Path) -> str | None:
    keys = [key for key, text in _texts(read_document(config, lambda note: None)) if place.name in text]
    if any("prompt" in key for key in keys):
        return _PROMPTS.get(place.suffix.lower(), NO_PROMPT)
    if "dataset_config" not in keys:
        return None
    is_json = place.suffix.lower() == ".json"
    return json.dumps({"datasets": [{"subsets": [{"image_dir": NO_FOLDER.as_posix()}]}]}) if is_json else _DATASET


def import_anyway(config: Path, files: DroppedFiles) -> tuple[Imported, list[Path]]:
    """Import a config. Also returns the files that a stand-in took the place of, as the config names them."""
    replaced: list[Path] = []
    while True:
        try:
            return import_config(config, files.locate), [files.named[place] for place in replaced]
        except AnimaError as error:
            blamed = (p for p in files.named if files.is_absent(p) and p not in replaced and str(p) in str(error))
            texts = {place: text for place in blamed if (text := _stand_in(config, place))}
            if not texts:
                raise
        for place, text in texts.items():
            write_bytes(place, text.encode(), overwrite=False)
        replaced += texts
