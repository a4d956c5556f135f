"""Which file an image's caption is written to."""

from __future__ import annotations

from pathlib import Path

from ..sources.caption_list import SUFFIXES as JSON_SUFFIXES
from ..sources.caption_reading.endings import CAPTION_SUFFIXES, Endings
from ..sources.dataset import Source
from ..sources.finding import Found


def caption_file(source: Source, found: Found) -> Path:
    """The one that is read, or else the one that would be."""
    if isinstance(found.caption, Path):
        return found.caption
    ending = next((one for one in Endings(source.caption_extension).all if not _is_json(one)), CAPTION_SUFFIXES[0])
    return found.path.with_name(found.path.stem + ending)


def _is_json(name: str) -> bool:
    return name.lower().endswith(JSON_SUFFIXES)


def why_read_only(source: Source, found: Found) -> str:
    """Name the kind of image, if its caption is not a plain text file."""
    if source.metadata_file:
        return f"images that {source.metadata_file.name} lists"
    return "images with a JSON caption" if _is_json(caption_file(source, found).name) else ""
