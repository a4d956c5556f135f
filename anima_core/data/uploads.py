"""Putting files that came from another machine into a dataset's folder. None leaves it, and none is overwritten."""

from __future__ import annotations

import hashlib
import os
import shutil
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import IO

from ..errors import AnimaError, amount_of, require
from ..formats.archive import UNREADABLE, Incoming, unpacked
from ..formats.caption_list import SUFFIXES as LIST_SUFFIXES
from ..formats.files import atomic, require_file_name
from ..formats.paths import as_on_disk, folded
from .finding import CAPTION_SUFFIXES, MASK_ENDING, REPEATS
from .folders import DEEPEST, is_clutter
from .image_files import image_suffixes
from .video_files import VIDEO_SUFFIXES, is_video

MOST_FILES, UNPACKED_TIMES = 20_000, 10
_SPARE_BYTES, _CHUNK = 200_000_000, 1 << 20


@dataclass
class Receipt:
    pictures: int = 0
    others: int = 0
    known: int = 0
    """They were there already, with the same content."""
    left_out: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """Names, by the reason."""
    videos: int = 0


def require_inside(root: Path, name: str, what: str = "The name") -> Path:
    """`name` below `root`, also when links are followed."""
    parts = name.replace("\\", "/").split("/")
    require(len(parts) <= DEEPEST, f"{what} {name!r} is more than {DEEPEST} folders deep.")
    require(parts[0] != "" and ".." not in parts, f"{what} {name!r} would leave its folder.")
    for part in parts:
        require_file_name(what, part)
    path = as_on_disk(root.joinpath(*parts), root)
    is_inside = Path(os.path.realpath(path)).is_relative_to(os.path.realpath(root))
    require(is_inside, f"{what} {name!r} would leave its folder through a link.")
    return path


def _without_top(files: Sequence[Incoming]) -> list[Incoming]:
    """A zip of one folder is that folder's content, unless its name says how often it repeats."""
    tops = {file.name.partition("/")[0] for file in files}
    if (
        len(tops) != 1
        or not all("/" in file.name for file in files)
        or (top := tops.pop()) in ("", "..")
        or REPEATS.fullmatch(top)
    ):
        return list(files)
    return [file._replace(name=file.name.partition("/")[2]) for file in files]


def _is_wanted(file: Incoming) -> bool:
    return not any(is_clutter(part) for part in file.name.split("/") if part != "..")


def _digest(file: IO[bytes]) -> bytes:
    digest = hashlib.sha256()
    while chunk := file.read(_CHUNK):
        digest.update(chunk)
    return digest.digest()


def _is_stored(file: Incoming, target: Path) -> bool:
    with suppress(OSError), target.open("rb") as old, file.open() as new:
        return target.stat().st_size == file.size and _digest(old) == _digest(new)
    return False


def _store(file: Incoming, target: Path) -> None:
    with atomic(target, overwrite=False) as stored, file.open() as source:
        shutil.copyfileobj(source, stored, _CHUNK)


def _subject(name: str, pictures: set[str]) -> str:
    """What a picture has in common with its caption and its mask."""
    stem = os.path.splitext(folded(name))[0]
    inner, suffix = os.path.splitext(stem)
    return (inner if suffix in pictures else stem).removesuffix(MASK_ENDING)


def _require_room(folder: Path, files: Iterable[Incoming]) -> None:
    needed = sum(file.size for file in files)
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    require(
        needed + _SPARE_BYTES <= free,
        f"These files take {amount_of(needed)}, and the disk has {amount_of(free)} free. Make room, and try again.",
    )


def store_uploads(folder: Path, given: Sequence[Incoming], most_bytes: int) -> Receipt:
    """Zips are unpacked. `most_bytes` is the limit for one file, and a zip may unpack to `UNPACKED_TIMES` that."""
    receipt, pictures = Receipt(), image_suffixes() | VIDEO_SUFFIXES
    kinds = {*pictures, *CAPTION_SUFFIXES, *LIST_SUFFIXES, ".toml"}
    with ExitStack() as stack:
        files = []
        for file in filter(_is_wanted, (file._replace(name=file.name.replace("\\", "/")) for file in given)):
            if file.name.lower().endswith(".zip"):
                members = stack.enter_context(unpacked(file, MOST_FILES, most_bytes * UNPACKED_TIMES))
                files += _without_top(list(filter(_is_wanted, members)))
            else:
                files.append(file)
        _require_room(folder, files)

        def suffix(file: Incoming) -> str:
            return PurePosixPath(file.name).suffix.lower()

        orphans = set()
        for file in sorted(files, key=lambda file: (suffix(file) not in pictures, MASK_ENDING in file.name.lower())):
            reason, subject = "", _subject(file.name, pictures)
            if suffix(file) not in kinds:
                reason = "not a picture, a video, a caption or a dataset file"
            elif file.size > most_bytes:
                reason = f"larger than {amount_of(most_bytes)}"
            elif subject in orphans and (suffix(file) not in pictures or MASK_ENDING in file.name.lower()):
                reason = "its picture was left out"  # it would describe the other picture of that name
            else:
                reason = _take(file, folder, receipt, suffix(file) in pictures)
            if reason:
                receipt.left_out[reason].append(file.name)
                orphans |= {subject} if suffix(file) in pictures else set()
    return receipt


def _take(file: Incoming, folder: Path, receipt: Receipt, is_picture: bool) -> str:
    """Returns why not, if it was not."""
    try:
        target = require_inside(folder, file.name)
    except AnimaError:
        return "the name would leave the folder, or cannot be stored on every system"
    try:
        if not os.path.lexists(target):
            _store(file, target)
            kind = "videos" if is_video(target) else "pictures" if is_picture else "others"
            setattr(receipt, kind, getattr(receipt, kind) + 1)
        elif _is_stored(file, target):
            receipt.known += 1
        else:
            return "another file has that name, and is never overwritten"
    except UNREADABLE:
        return "damaged in the zip"
    return ""
