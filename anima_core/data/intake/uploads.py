"""Storing uploaded files in a dataset's folder. No name may lead outside it, and no file is overwritten."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import uuid
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from pathlib import Path, PureWindowsPath
from typing import IO, NamedTuple

from ...base.errors import AnimaError, amount_of, require
from ...base.files import atomic, require_file_name
from ...base.messages import say
from ...base.paths import as_on_disk, folded
from ..media.animations import is_animation
from ..media.video_files import is_video
from ..sources.caption_list import SUFFIXES as LIST_SUFFIXES
from ..sources.caption_reading.endings import CAPTION_SUFFIXES
from ..sources.folders import DEEPEST, is_clutter, walk
from ..sources.repeats import REPEATS
from ..sources.trash import TRASH
from .archive import UNREADABLE, Incoming, unpacked
from .image_sets import Candidate, ImageSets
from .names import ending_of, image_suffix_in, is_media, is_subject, split_name, stem_of, stems_of, suffix_of

MAX_FILES = 20_000
UNPACKED_TIMES = 10
_SPARE_BYTES = 200_000_000
_CHUNK = 1 << 20
_BAD_NAME = say("the name would leave the folder, or cannot be stored on every system")
_REMOVED = say("it was removed or cropped in the editor. Undo there, or empty {trash}, to get it back", trash=TRASH)
_LIST_CANNOT_FOLLOW = say("a caption list cannot follow renamed images, so drop that set into a folder of its own")


@dataclass(frozen=True)
class Drop:
    """What is known of a drop besides the files at hand, which may be one batch of several."""

    id: str = ""
    title: str = ""
    earlier: ImageSets = field(default_factory=ImageSets)
    """The sets that the folder has received. This drop's images are added."""
    choice: str = ""
    """The key of the `Choice` that the user has made."""
    has_list: bool = False
    """Whether a caption list comes with it, in another batch."""
    is_batch: bool = False


@dataclass(frozen=True)
class Choice:
    """One answer to the question which images some captions are for, with an example."""

    key: str
    title: str
    images: int
    caption: str
    image: str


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
    """The new name of each image or video whose own is taken or invalid. Its caption and mask follow it."""
    lone_captions: list[str] = field(default_factory=list)
    """Captions that were stored, but have no image or video in the folder."""
    followed: dict[str, str] = field(default_factory=dict)
    """The new name of each caption or mask whose image was renamed in an earlier upload."""
    copied: list[str] = field(default_factory=list)
    """Captions and masks that came for several images of one name. Each image has a copy."""
    moving: list[str] = field(default_factory=list)
    """The videos and animations that were stored."""
    choices: list[Choice] = field(default_factory=list)
    """If there are any, files without their image have not been stored. Send them again, with one of these."""


def require_inside(root: Path, name: str, what: str = "The name") -> Path:
    """Join `name` to `root`, refusing a path that leads outside it, also through links."""
    parts = name.replace("\\", "/").split("/")
    require(
        len(parts) <= DEEPEST,
        say("{what} {name!r} is more than {deepest} folders deep.", what=what, name=name, deepest=DEEPEST),
    )
    require(parts[0] != "" and ".." not in parts, say("{what} {name!r} would leave its folder.", what=what, name=name))
    for part in parts:
        require_file_name(what, part)
    path = as_on_disk(root.joinpath(*parts), root)
    is_inside = Path(os.path.realpath(path)).is_relative_to(os.path.realpath(root))
    require(is_inside, say("{what} {name!r} would leave its folder through a link.", what=what, name=name))
    return path


def _storable(name: str) -> str:
    """Replace what Windows cannot store, as in `Screenshot 12:30:01`. A drive letter stays, and is refused."""
    return name if PureWindowsPath(name).is_absolute() else re.sub(r'[<>:"|?*]', "_", name)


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


def require_room(folder: Path, files: Iterable[Incoming]) -> None:
    needed = sum(file.size for file in files)
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    require(
        needed + _SPARE_BYTES <= free,
        say(
            "These files take {size}, and the disk has {free} free. Make room, and try again.",
            size=amount_of(needed),
            free=amount_of(free),
        ),
    )


class _Origin(NamedTuple):
    """The loose files of a drop, or one zip's. Their images are one set."""

    key: str
    title: str
    files: list[Incoming]


def _origins(
    given: Sequence[Incoming], most_bytes: int, drop: Drop, stack: ExitStack, receipt: Receipt
) -> Iterator[_Origin]:
    files = list(filter(_is_wanted, (file._replace(name=file.name.replace("\\", "/")) for file in given)))
    zips = [file for file in files if suffix_of(file.name) == ".zip" and "/" not in file.name]
    id = drop.id or uuid.uuid4().hex
    yield _Origin(id, drop.title, [file for file in files if file not in zips])
    for file in zips:
        try:
            members = stack.enter_context(unpacked(file, MAX_FILES, most_bytes * UNPACKED_TIMES))
        except AnimaError as error:
            if len(files) == 1 and not drop.is_batch:
                raise
            receipt.left_out[str(error).replace(file.name, "it", 1).rstrip(".")].append(file.name)
        else:
            yield _Origin(f"{id}/{file.name}", file.name, _without_top(list(filter(_is_wanted, members))))


@dataclass
class _Upload:
    folder: Path
    most_bytes: int
    drop: Drop
    receipt: Receipt
    _new: set[str] = field(default_factory=set)
    _listings: dict[Path, dict[str, list[Path]]] = field(default_factory=dict)

    def _stored_as(self, stem: str) -> list[Path]:
        """List the folder's images, captions and masks that have this stem."""
        parent, slash, name = stem.rpartition("/")
        folder = require_inside(self.folder, parent) if slash else self.folder
        if folder not in self._listings:
            self._listings[folder] = defaultdict(list)
            for path in folder.glob("*.*"):
                if is_media(path.name) or suffix_of(path.name) in CAPTION_SUFFIXES:
                    self._listings[folder][folded(split_name(path.name)[0])].append(path)
        return self._listings[folder][folded(name)]

    def _fits(self, group: list[Incoming], stem: str) -> bool:
        """Whether storing the group under this stem pairs no caption or mask with the wrong image."""
        there = self._stored_as(stem)
        pairs = [(file, path, ending_of(file.name, split_name(group[0].name)[0])) for file in group for path in there]
        alike = [(file, path) for file, path, ending in pairs if folded(ending) == folded(split_name(path.name)[1])]
        if any(is_subject(path.name) for path in there):
            same = [_is_stored(file, path) for file, path in alike if is_subject(file.name)]
            return bool(same) and all(same)
        if there and folded(stem) != _storable(stem_of(group[0].name)):  # those are left from another image
            return False
        return all(_is_stored(file, path) for file, path in alike)

    def _stem_for(self, group: list[Incoming]) -> str:
        stem = _storable(split_name(group[0].name)[0])
        return next(one for one in (f"{stem}_{n}" if n > 1 else stem for n in count(1)) if self._fits(group, one))

    def _store(self, file: Incoming, name: str) -> str:
        """Store one file. Returns the reason for rejecting it, or an empty string."""
        try:
            target = require_inside(self.folder, name)
        except AnimaError:
            return _BAD_NAME
        if file.size > self.most_bytes:
            return say("larger than {size}", size=amount_of(self.most_bytes))
        if os.path.lexists(target):
            self.receipt.known += (is_known := _is_stored(file, target))
            return "" if is_known else say("another file has that name, and is never overwritten")
        there = self._stored_as(split_name(name)[0])
        try:
            with atomic(target, overwrite=False) as stored, file.open() as source:
                shutil.copyfileobj(source, stored, _CHUNK)
        except UNREADABLE:
            return say("damaged in the zip")
        there.append(target)
        self._new.add(name)
        if is_video(target) or is_animation(target):
            self.receipt.moving.append(name)
        if is_video(target):
            self.receipt.videos += 1
        elif is_media(name):
            self.receipt.pictures += 1
        else:
            self.receipt.others += 1
        return ""

    @cached_property
    def _trashed(self) -> dict[int, list[Path]]:
        """The images in the trash, by their files' sizes."""
        by_size = defaultdict(list)
        for path in (self.folder / TRASH).rglob("*"):
            if is_subject(path.name) and path.is_file():
                by_size[path.stat().st_size].append(path)
        return by_size

    def _was_removed(self, image: Incoming) -> bool:
        if not any(_is_stored(image, path) for path in self._trashed.get(image.size, ())):
            return False
        with suppress(AnimaError):
            return not _is_stored(image, require_inside(self.folder, image.name))  # a copy of it was removed
        return True

    def _add_image(self, group: list[Incoming]) -> dict[str, str]:
        """Store an image and then its files. The stem gets a number if it is taken. Returns the image's stored name."""
        left_out = self.receipt.left_out
        if self._was_removed(group[0]):
            left_out[_REMOVED].append(group[0].name)
            return {}
        try:
            stem = self._stem_for(group)
        except AnimaError:
            left_out[_BAD_NAME] += [file.name for file in group]
            return {}
        own_stem = split_name(group[0].name)[0]
        images: dict[str, str] = {}
        for file in group:
            name = file.name if stem == own_stem else stem + ending_of(file.name, own_stem)
            if not is_subject(name) and not images:
                left_out[say("its image was left out")].append(file.name)
            elif reason := self._store(file, name):
                left_out[reason].append(file.name)
            elif is_subject(name):
                images[file.name] = name
        self.receipt.renamed |= {name: stored for name, stored in images.items() if name != stored}
        return images

    def _apart(self, group: list[Incoming]) -> Iterator[list[Incoming]]:
        """Give each of `1.jpg` and `1.png` a group, and so a stem, of its own. Both get a copy of `1.txt`."""
        images = [file for file in group if is_subject(file.name)]
        suffixes = {suffix_of(image.name) for image in images}
        shared = [file for file in group if image_suffix_in(file.name) not in suffixes]
        if len(images) > 1:
            self.receipt.copied += [file.name for file in shared]
        for image in images:
            yield [file for file in group if image_suffix_in(file.name) == suffix_of(image.name)] + shared

    def add_images(self, origin: _Origin) -> list[Incoming]:
        """Store the images with the files that came with them, and return the other files."""
        groups = _groups(origin.files, self.receipt)
        others = [file for group in groups if not is_subject(group[0].name) for file in group]
        has_list = self.drop.has_list or any(suffix_of(file.name) in LIST_SUFFIXES for file in others)
        images: dict[str, str] = {}
        try:
            for group in (group for group in groups if is_subject(group[0].name)):
                for part in [group] if has_list else self._apart(group):  # a list tells namesakes apart already
                    images |= self._add_image(part)
        finally:
            self.drop.earlier.add(origin.key, origin.title, images, self._new.intersection(images.values()))
        return others

    def _images_on_disk(self) -> list[str]:
        listings = walk(self.folder) if self.folder.is_dir() else ()
        paths = (folder / name for folder, names in listings for name in names if is_subject(name))
        return [path.relative_to(self.folder).as_posix() for path in paths]

    def _store_other(self, file: Incoming, name: str) -> None:
        if reason := self._store(file, name):
            self.receipt.left_out[reason].append(file.name)
        elif name != file.name:
            self.receipt.followed[file.name] = name

    def _store_unmatched(self, file: Incoming, origin: _Origin, stems: Container[str]) -> None:
        """Store a file that no image came with the name of. `stems` are those of the folder's images."""
        sets = self.drop.earlier.sets
        listed = [sets[origin.key]] if origin.key in sets else sets.values()
        is_new_list = suffix_of(file.name) in LIST_SUFFIXES and not os.path.lexists(self.folder / file.name)
        if is_new_list and any(one.has_renames for one in listed):
            self.receipt.left_out[_LIST_CANNOT_FOLLOW].append(file.name)
        elif reason := self._store(file, file.name):
            self.receipt.left_out[reason].append(file.name)
        elif suffix_of(file.name) in CAPTION_SUFFIXES and not any(stem in stems for stem in stems_of(file.name)):
            self.receipt.lone_captions.append(file.name)

    def add_others(self, others: Sequence[tuple[_Origin, Incoming]]) -> None:
        """Store files that came without an image, each under its image's name. If that is in doubt, store none."""
        on_disk = self._images_on_disk() if others else []
        candidates = list(self.drop.earlier.candidates(on_disk))
        matches = [_match(origin, file, candidates) for origin, file in others]
        if not self.drop.choice and (choices := _choices(matches, candidates)):
            self.receipt.choices = choices
            return
        there = set(on_disk)
        namesakes = Counter(map(stem_of, on_disk))
        for origin, file, stem, images in matches:
            image = images.get(self.drop.choice) if self.drop.choice else next(iter(images.values()), None)
            if not images:
                self._store_unmatched(file, origin, namesakes)
            elif not image:
                self.receipt.left_out[say("no image was chosen for it")].append(file.name)
            elif image not in there:
                self.receipt.left_out[say("its image has been removed")].append(file.name)
            else:
                self._store_other(file, _name_beside(image, file.name, stem, namesakes[stem_of(image)] > 1))


class _Match(NamedTuple):
    origin: _Origin
    file: Incoming
    stem: str
    images: dict[str, str]
    """The image that the file would go with, by the key of each candidate that has one."""


def _match(origin: _Origin, file: Incoming, candidates: Sequence[Candidate]) -> _Match:
    if suffix_of(file.name) not in (".toml", ".jsonl"):
        for stem in stems_of(file.name):
            images = {one.key: image for one in candidates if (image := one.image_for(file.name, stem))}
            own = {one.key: images[one.key] for one in candidates if one.set_key == origin.key and one.key in images}
            if images:
                return _Match(origin, file, stem, own or images)
    return _Match(origin, file, "", {})


def _choices(matches: Sequence[_Match], candidates: Sequence[Candidate]) -> list[Choice]:
    """List the different ways to pair the files with images, if there are several."""
    doubtful = [match for match in matches if len(set(match.images.values())) > 1]
    choices = {}
    for one in candidates:
        if example := next((match for match in doubtful if one.key in match.images), None):
            outcome = tuple(match.images.get(one.key) for match in matches)
            choices[outcome] = Choice(one.key, one.title, len(one.by_stem), example.file.name, example.images[one.key])
    return list(choices.values())


def _name_beside(image: str, name: str, stem: str, has_namesake: bool) -> str:
    """Name a caption or mask after a stored image. Beside `1.jpg`, the caption of `1.png` is `1.png.txt`."""
    ending = ending_of(name, stem)
    if has_namesake and not is_media(name) and not image_suffix_in(name):
        return image + ending
    return name if stem_of(image) == stem else split_name(image)[0] + ending


def _groups(files: list[Incoming], receipt: Receipt) -> list[list[Incoming]]:
    """Group the wanted files by their stem, images first."""
    groups = defaultdict(list)
    subjects = {stem_of(file.name) for file in files if is_subject(file.name)}
    for file in sorted(files, key=lambda file: not is_subject(file.name)):
        subject = next(filter(subjects.__contains__, stems_of(file.name)), None)
        if subject and suffix_of(file.name) in (*CAPTION_SUFFIXES, ".json"):
            groups[subject].append(file)
        elif is_media(file.name) or suffix_of(file.name) in CAPTION_SUFFIXES:
            groups[stem_of(file.name)].append(file)
        elif suffix_of(file.name) in (*LIST_SUFFIXES, ".toml"):
            groups[f"/{file.name}"].append(file)
        elif suffix_of(file.name) == ".zip":
            receipt.left_out[say("a zip inside a folder is not unpacked")].append(file.name)
        else:
            receipt.left_out[say("not an image, a video, a caption or a dataset file")].append(file.name)
    for key, group in list(groups.items()):
        if len({folded(file.name) for file in group}) < len(group):
            names = [file.name for file in groups.pop(key)]
            receipt.left_out[say("several files have one name, so drop each folder by itself")] += names
    return list(groups.values())


def store_uploads(folder: Path, given: Sequence[Incoming], most_bytes: int, drop: Drop | None = None) -> Receipt:
    """Store files, unpacking zips. `most_bytes` limits one file, and a zip may unpack to `UNPACKED_TIMES` that."""
    upload = _Upload(folder, most_bytes, drop or Drop(), receipt := Receipt())
    with ExitStack() as stack:
        origins = list(_origins(given, most_bytes, upload.drop, stack, receipt))
        require_room(folder, (file for origin in origins for file in origin.files))
        upload.add_others([(origin, file) for origin in origins for file in upload.add_images(origin)])
    return receipt
