"""What the name of an uploaded file says: whether it is an image, and which image it goes with."""

from __future__ import annotations

import os

from ...base.paths import folded
from ..media.image_files import image_suffixes
from ..media.video_files import VIDEO_SUFFIXES
from ..sources.caption_reading.endings import second_caption
from ..sources.finding import MASK_ENDING


def suffix_of(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def is_media(name: str) -> bool:
    return suffix_of(name) in image_suffixes() or suffix_of(name) in VIDEO_SUFFIXES


def split_name(name: str) -> tuple[str, str]:
    """Split a name into the stem that an image shares with its caption and mask, and the rest, such as `.png.txt`."""
    stem = os.path.splitext(name)[0]
    if not is_media(name) and is_media(stem):
        stem = os.path.splitext(stem)[0]
    if stem.lower().endswith(MASK_ENDING):
        stem = stem[: -len(MASK_ENDING)]
    return stem, name[len(stem) :]


def stem_of(name: str) -> str:
    """Return the stem in the form in which stems are compared."""
    return folded(split_name(name)[0])


def stems_of(name: str) -> list[str]:
    """List the stems of the images that a file may go with, the likelier first: `a_nl` and `a` for `a_nl.txt`."""
    return [folded(split[0]) for split in (split_name(name), second_caption(name)) if split]


def ending_of(name: str, stem: str) -> str:
    """Return what follows an image's stem in the name of a file of its group."""
    own, ending = split_name(name)
    return ending if folded(own) == folded(stem) else (second_caption(name) or (own, ending))[1]


def image_suffix_in(name: str) -> str:
    """Return `.png` for `1.png` and for `1.png.txt`, which is for no other image. It is empty for `1.txt`."""
    if is_subject(name):
        return suffix_of(name)
    inner = os.path.splitext(name)[0]
    return suffix_of(inner) if is_media(inner) else ""


def is_subject(name: str) -> bool:
    return is_media(name) and not split_name(name)[1].lower().startswith(MASK_ENDING)
