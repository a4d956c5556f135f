"""Storing uploaded files in a dataset's folder. No name may lead outside it, and no file is overwritten."""

from __future__ import annotations

import hashlib
import os
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import IO

from ...base.errors import AnimaError, amount_of, require
from ...base.files import atomic, require_file_name
from ...base.paths import as_on_disk, folded
from ..media.image_files import image_suffixes
from ..media.video_files import VIDEO_SUFFIXES, is_video
from ..sources.caption_list import SUFFIXES as LIST_SUFFIXES
from ..sources.caption_reading.endings import CAPTION_SUFFIXES, second_caption
from ..sources.finding import MASK_ENDING, REPEATS
from ..sources.folders import DEEPEST, is_clutter
from .archive import UNREADABLE, Incoming, unpacked

MAX_FILES, UNPACKED_TIMES = 20_000, 10
_SPARE_BYTES, _CHUNK = 200_000_000, 1 << 20
_BAD_NAME = "the name would leave the folder, or cannot be stored on every system"


@dataclass
class Receipt:
    pictures: int = 0
    others: int = 0
    known: int = 0
    """Files that were there already, with the same content."""
    left_out: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """The names of the rejected files, by reason."""
    videos: int = 0
    renamed: dict[str, str] = field(default_factory=dict)
    """The new name of each image or video whose own was taken. Its caption and mask are renamed with it."""
    lone_captions: list[str] = field(default_factory=list)
    """Captions that were stored, but have no image or video in the folder."""


def require_inside(root: Path, name: str, what: str = "The name") -> Path:
    """Join `name` to `root`, refusing a path that leads outside it, also through links."""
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
    """Drop a zip's single top folder from its names, unless it gives repeats, as `10_cat` does."""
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
    with suppress(OSError, *UNREADABLE), target.open("rb") as old, file.open() as new:
        return target.stat().st_size == file.size and _digest(old) == _digest(new)
    return False


def _suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def _is_media(name: str) -> bool:
    return _suffix(name) in image_suffixes() or _suffix(name) in VIDEO_SUFFIXES


def _split(name: str) -> tuple[str, str]:
    """Split a name into the stem that an image shares with its caption and mask, and the rest, such as `.png.txt`."""
    stem = os.path.splitext(name)[0]
    if not _is_media(name) and _is_media(stem):
        stem = os.path.splitext(stem)[0]
    if stem.lower().endswith(MASK_ENDING):
        stem = stem[: -len(MASK_ENDING)]
    return stem, name[len(stem) :]


def _ending(name: str, stem: str) -> str:
    """Return what follows an image's stem in the name of a file of its group."""
    own, ending = _split(name)
    return ending if folded(own) == folded(stem) else (second_caption(name) or (own, ending))[1]


def _is_subject(name: str) -> bool:
    return _is_media(name) and not _split(name)[1].lower().startswith(MASK_ENDING)


def require_room(folder: Path, files: Iterable[Incoming]) -> None:
    needed = sum(file.size for file in files)
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    require(
        needed + _SPARE_BYTES <= free,
        f"These files take {amount_of(needed)}, and the disk has {amount_of(free)} free. Make room, and try again.",
    )


def _origins(
    given: Sequence[Incoming], most_bytes: int, stack: ExitStack, receipt: Receipt
) -> Iterator[list[Incoming]]:
    """Yield the loose files, and then each zip's. Captions are matched to images only within one of these."""
    files = list(filter(_is_wanted, (file._replace(name=file.name.replace("\\", "/")) for file in given)))
    zips = [file for file in files if _suffix(file.name) == ".zip" and "/" not in file.name]
    yield [file for file in files if file not in zips]
    for file in zips:
        try:
            members = stack.enter_context(unpacked(file, MAX_FILES, most_bytes * UNPACKED_TIMES))
        except AnimaError as error:
            if len(files) == 1:
                raise
            receipt.left_out[str(error).replace(file.name, "it", 1).rstrip(".")].append(file.name)
        else:
            yield _without_top(list(filter(_is_wanted, members)))


@dataclass
class _Upload:
    folder: Path
    most_bytes: int
    receipt: Receipt
    _listings: dict[Path, dict[str, list[Path]]] = field(default_factory=dict)

    def _stored_as(self, stem: str) -> list[Path]:
        """List the folder's images, captions and masks that have this stem."""
        parent, slash, name = stem.rpartition("/")
        folder = require_inside(self.folder, parent) if slash else self.folder
        if folder not in self._listings:
            self._listings[folder] = defaultdict(list)
            for path in folder.glob("*.*"):
                if _is_media(path.name) or _suffix(path.name) in CAPTION_SUFFIXES:
                    self._listings[folder][folded(_split(path.name)[0])].append(path)
        return self._listings[folder][folded(name)]

    def _fits(self, group: list[Incoming], stem: str) -> bool:
        """Whether storing the group under this stem pairs no caption or mask with the wrong image."""
        there = self._stored_as(stem)
        pairs = [(file, path, _ending(file.name, _split(group[0].name)[0])) for file in group for path in there]
        alike = [(file, path) for file, path, ending in pairs if folded(ending) == folded(_split(path.name)[1])]
        if any(_is_subject(path.name) for path in there):
            same = [_is_stored(file, path) for file, path in alike if _is_subject(file.name)]
            return bool(same) and all(same)
        return all(_is_stored(file, path) for file, path in alike)

    def _stem_for(self, group: list[Incoming]) -> str:
        stem = _split(group[0].name)[0]
        if not _is_subject(group[0].name):
            return stem
        return next(one for one in (f"{stem}_{n}" if n > 1 else stem for n in count(1)) if self._fits(group, one))

    def _store(self, file: Incoming, name: str) -> str:
        """Store one file. Returns the reason for rejecting it, or an empty string."""
        try:
            target = require_inside(self.folder, name)
        except AnimaError:
            return _BAD_NAME
        if file.size > self.most_bytes:
            return f"larger than {amount_of(self.most_bytes)}"
        if os.path.lexists(target):
            self.receipt.known += (is_known := _is_stored(file, target))
            return "" if is_known else "another file has that name, and is never overwritten"
        there = self._stored_as(_split(name)[0])
        try:
            with atomic(target, overwrite=False) as stored, file.open() as source:
                shutil.copyfileobj(source, stored, _CHUNK)
        except UNREADABLE:
            return "damaged in the zip"
        there.append(target)
        kind = "videos" if is_video(target) else "pictures" if _is_media(name) else "others"
        setattr(self.receipt, kind, getattr(self.receipt, kind) + 1)
        return ""

    def add(self, group: list[Incoming]) -> None:
        """Store files with one stem, images first. The stem gets a number if it is taken."""
        left_out = self.receipt.left_out
        if len({folded(file.name) for file in group}) < len(group):
            left_out["several files have one name, so drop each folder by itself"] += [file.name for file in group]
            return
        try:
            stem = self._stem_for(group)
        except AnimaError:
            left_out[_BAD_NAME] += [file.name for file in group]
            return
        is_orphaned, is_renamed = False, stem != (own_stem := _split(group[0].name)[0])
        for file in group:
            name = stem + _ending(file.name, own_stem) if is_renamed else file.name
            is_subject = _is_subject(name)
            if reason := "its image was left out" if is_orphaned and not is_subject else self._store(file, name):
                left_out[reason].append(file.name)
                is_orphaned |= is_subject
            elif is_subject and is_renamed:
                self.receipt.renamed[file.name] = name

    def is_lone_caption(self, name: str) -> bool:
        if _suffix(name) not in CAPTION_SUFFIXES or any(name in names for names in self.receipt.left_out.values()):
            return False
        stems = (split[0] for split in (_split(name), second_caption(name)) if split)
        return not any(_is_subject(path.name) for stem in stems for path in self._stored_as(stem))


def _groups(files: list[Incoming], receipt: Receipt) -> Iterable[list[Incoming]]:
    groups = defaultdict(list)
    subjects = {folded(_split(file.name)[0]) for file in files if _is_subject(file.name)}
    for file in sorted(files, key=lambda file: not _is_subject(file.name)):
        stems = (folded(split[0]) for split in (_split(file.name), second_caption(file.name)) if split)
        subject = next(filter(subjects.__contains__, stems), None)
        if subject and _suffix(file.name) in (*CAPTION_SUFFIXES, ".json"):
            groups[subject].append(file)
        elif _is_media(file.name) or _suffix(file.name) in CAPTION_SUFFIXES:
            groups[folded(_split(file.name)[0])].append(file)
        elif _suffix(file.name) in (*LIST_SUFFIXES, ".toml"):
            groups[f"/{file.name}"].append(file)
        elif _suffix(file.name) == ".zip":
            receipt.left_out["a zip inside a folder is not unpacked"].append(file.name)
        else:
            receipt.left_out["not an image, a video, a caption or a dataset file"].append(file.name)
    return groups.values()


def store_uploads(folder: Path, given: Sequence[Incoming], most_bytes: int) -> Receipt:
    """Store files, unpacking zips. `most_bytes` limits one file, and a zip may unpack to `UNPACKED_TIMES` that."""
    upload = _Upload(folder, most_bytes, receipt := Receipt())
    with ExitStack() as stack:
        origins = list(_origins(given, most_bytes, stack, receipt))
        require_room(folder, (file for files in origins for file in files))
        groups = [group for files in origins for group in _groups(files, receipt)]
        for group in groups:
            upload.add(group)
    receipt.lone_captions = [group[0].name for group in groups if upload.is_lone_caption(group[0].name)]
    return receipt
