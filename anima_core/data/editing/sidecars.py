"""The files that belong to an image, and go where it goes."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

from ...base.paths import folded
from ..intake.names import is_media
from ..media.other_images import why_unread
from ..sources.caption_reading.endings import CaptionFiles, Endings
from ..sources.dataset import Source
from ..sources.finding import LABEL_ENDINGS
from ..sources.folders import walk

_NEVER_SIDECARS = (".toml", ".jsonl", ".safetensors", ".zip")
_SD_SCRIPTS_CACHE = re.compile(r"(.+?)(_\d{4,}x\d{4,})?_(anima|sd|sdxl|flux)(_te)?\.npz")


def _stem(name: str) -> str:
    return folded(os.path.splitext(name)[0])


def _bases(name: str, files: CaptionFiles, endings: Endings) -> set[str | None]:
    """List the image names, folded and with or without their suffix, that this file may be named after."""
    key = folded(name)
    cache = _SD_SCRIPTS_CACHE.fullmatch(key)
    bases = {_stem(name), files.base_of(name), cache[1] if cache else None}
    bases.update(key.removesuffix(folded(ending)) for ending in endings.asked)
    bases.update(_stem(name).removesuffix(ending) for ending in LABEL_ENDINGS)
    return bases


def sidecars(source: Source, folder: Path, names: Collection[str]) -> Iterator[Path]:
    """List the captions, masks and sd-scripts caches of some images in one folder that no other image there uses."""
    ((_, listing),) = walk(folder, subfolders=False)
    media = set(filter(is_media, listing))
    images = {name for name in media if not _stem(name).endswith(LABEL_ENDINGS)}.union(names)
    endings = Endings(source.caption_extension)
    files = CaptionFiles(listing, media, endings)
    by_base = defaultdict[str | None, set[str]](set)
    for image in images:
        by_base[_stem(image)].add(image)
        by_base[folded(image)].add(image)
    for name in listing:
        if name in images or name.lower().endswith(_NEVER_SIDECARS) or folder / name == source.metadata_file:
            continue
        owners = [image for base in _bases(name, files, endings) for image in by_base[base]]
        is_theirs = bool(owners) and all(image in names for image in owners)
        if is_theirs and (name in media or not why_unread(folder / name)):  # a raw file or a PSD is another image
            yield folder / name
