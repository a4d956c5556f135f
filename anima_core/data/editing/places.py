"""Which file an image's caption is written to."""

from __future__ import annotations

import os
from pathlib import Path

from ...base.messages import say
from ..sources.caption_list import SUFFIXES as JSON_SUFFIXES
from ..sources.caption_reading.endings import CAPTION_SUFFIXES, Endings
from ..sources.dataset import Source
from ..sources.finding import Found
from .history import Write, content_of, is_protected


def caption_file(source: Source, found: Found) -> Path:
    """The one that is read, or else the one that would be. `1.jpg` beside `1.png` gets `1.jpg.txt`."""
    if isinstance(found.caption, Path):
        return found.caption
    ending = next((one for one in Endings(source.caption_extension).all if not _is_json(one)), CAPTION_SUFFIXES[0])
    base = found.path.name if found.has_namesake else found.path.stem
    return found.path.with_name(base + ending)


def own_caption(source: Source, found: Found) -> tuple[Path, list[Write]]:
    """Return the file to write an image's caption to, and the writes that first split a file that it shares."""
    file = caption_file(source, found)
    sharers = [path for path in found.shares_with if path.exists()]
    if not sharers or (shared := content_of(file)) is None:
        return file, []
    own_files = [path.with_name(path.name + found.ending) for path in (found.path, *sharers)]
    writes = [Write(path, None, shared) for path in own_files if not os.path.lexists(path)]
    if file not in own_files:
        writes.append(Write(file, shared, None))
    return own_files[0], writes


def _is_json(name: str) -> bool:
    return name.lower().endswith(JSON_SUFFIXES)


def why_read_only(source: Source, found: Found) -> str:
    """Name the kind of image, if its caption is not a plain text file that may be replaced."""
    if source.metadata_file:
        return say("images that {name} lists", name=source.metadata_file.name)
    file = caption_file(source, found)
    if _is_json(file.name):
        return say("images with a JSON caption")
    return say("images with a read-only or linked caption file") if is_protected(file) else ""
