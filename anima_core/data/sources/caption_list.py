"""sd-scripts' metadata files: JSON from each image to its caption and tags, or JSONL with one image a line."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ...base.errors import AnimaError, require
from ...base.text_file import read_text
from ...base.toml_file import blaming
from .caption_reading.json_fields import read_fields

SUFFIXES = (".json", ".jsonl")
MAX_BYTES = 2_000_000_000
_IMAGE_KEYS = ("image_path", "video_path", "file_name")
_CAPTION_KEYS = ("caption", "text")


class Listed(NamedTuple):
    picture: str
    caption: str
    tags: str
    left_out: tuple[str, ...] = ()
    """The fields whose text is in neither."""


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        require(record.setdefault(key, value) == value, f"{key!r} is there twice, with different values.")
    return record


def _parsed(text: str, first_line: int = 1) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_unique)
    except json.JSONDecodeError as error:
        hint = " Write each \\ in a Windows path as \\\\ or /." if "escape" in error.msg else ""
        near = text[max(error.pos - 30, 0) : error.pos + 30]
        raise AnimaError(
            f"line {first_line + error.lineno - 1} is not valid JSON: {error.msg}, near {near!r}.{hint}"
        ) from None
    except (RecursionError, ValueError):
        raise AnimaError("it is nested too deeply, or holds an impossibly long number.") from None


def _value(record: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((value for key, value in record.items() if key.strip().lower() in keys and value is not None), "")


def _listed(record: Any, where: str, joiner: str, image: str = "", is_in_list: bool = True) -> Listed:
    if image and isinstance(record, str | list):
        is_text = isinstance(record, str) or all(isinstance(line, str) for line in record)
        record = {"caption": record} if is_text else record
    else:
        require(isinstance(record, dict), f'{where} must be an object such as {{"caption": "..."}}.')
    for keys in (_CAPTION_KEYS, ("tags",)) if isinstance(record, dict) else ():
        require(isinstance(_value(record, keys), str | list | dict), f"the {keys[0]} of {where} is not text.")
    if not image:
        image = _value(record, _IMAGE_KEYS)
        require(isinstance(image, str), f"the image_path of {where} is not text.")
        image = image.encode(errors="replace").decode().strip()
        record = {key: value for key, value in record.items() if key.strip().lower() not in _IMAGE_KEYS}
    require(bool(image), f"{where} has no image_path or video_path.")
    require(
        min(image) >= " ",
        f"the path {image!r} holds a control character. Write each \\ in a Windows path as \\\\ or /.",
    )
    return Listed(image, *read_fields(record, joiner, plain_first=is_in_list))


def _records(text: str, by_line: bool, joiner: str) -> Iterator[Listed]:
    if by_line:
        for number, line in enumerate(text.split("\n"), 1):
            if line.strip():
                yield _listed(_parsed(line, number), f"line {number}", joiner)
    elif isinstance(document := _parsed(text), dict):
        yield from (_listed(record, repr(image), joiner, image) for image, record in document.items())
    else:
        require(isinstance(document, list), "it must hold an object from each image to its caption.")
        yield from (_listed(record, f"entry {number}", joiner) for number, record in enumerate(document, 1))


def read_caption_list(path: Path, encoding: str | None = None, joiner: str = ", ") -> tuple[list[Listed], str | None]:
    """Return the entries, and the file's encoding if it was guessed. `joiner` goes between the tags of a list."""
    text, guess = read_text(path, encoding, MAX_BYTES)
    with blaming(path):
        entries = sorted(_records(text, path.suffix.lower() == ".jsonl", joiner)) if text.strip() else []
        require(bool(entries), "it lists no image.")
    return entries, guess


def caption_in_json(text: str, path: Path, joiner: str = ", ") -> Listed:
    """Read the caption from the JSON file beside one image."""
    with blaming(path):
        return _listed(_parsed(text), "the file", joiner, path.stem, is_in_list=False)
