"""Which files belong to a source: its images and videos, with their captions, masks and controls.

None of those is opened. Of any other file, the start is read to see whether it is an image too.
"""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from ...base.errors import require
from ...base.marks import MASK, marked
from ...base.messages import joined, say
from ...base.paths import as_on_disk, folded, is_from_windows
from ..media.image_files import image_suffixes
from ..media.other_images import why_unread
from ..media.video_files import VIDEO_SUFFIXES
from .caption_list import Listed, read_caption_list
from .caption_reading.endings import CaptionFiles, Endings
from .dataset import Problem, Source, skipped
from .folders import Names, walk
from .outputs import is_output
from .repeats import read_folder_names

Permit = Callable[[Path], object]
"""Raises if a folder outside the source's own may not be read."""

MASK_ENDING = "-masklabel"
LABEL_ENDINGS = (MASK_ENDING, "-condlabel")  # OneTrainer's

STILL = re.compile(r"(?P<video>.+)_still_\d{6,}(_\d+)*\.png")
"""A still from a video, or a crop of one."""

_NEVER_CAPTIONS = {".npz", ".safetensors", ".xmp", ".psd", ".bak"}
_USUAL_LISTS = re.compile(r"(meta.*|captions)\.jsonl?", re.IGNORECASE)
_LONE_CAPTION = say("a caption with no image or video of its name, so it is not trained")


@dataclass(slots=True)
class Found:
    path: Path
    caption: Path | Listed | None = None
    mask: Path | None = None
    hint: str = ""
    """Advice on where a missing caption might be."""
    named: re.Match[str] | None = None
    """The match of `REPEATS` on its DreamBooth folder."""
    control: Path | None = None
    ending: str = ""
    """What follows its name in that of its caption file."""
    has_namesake: bool = False
    """Whether another image or video has its name before the suffix, as with `1.jpg` and `1.png`."""
    shares_with: tuple[Path, ...] = ()
    """The other images and videos that read its caption file."""
    has_stills: bool = False
    """Whether stills that were taken from it lie beside it."""


@dataclass
class Finder:
    source: Source
    leave_out: Collection[Path] = ()
    """Folders that are not part of this source even if they lie inside it."""
    permit: Permit | None = None
    problems: list[Problem] = field(default_factory=list)
    _suffixes: set[str] = field(default_factory=image_suffixes)
    _has_unread: bool = False

    def pictures(self) -> list[Found]:
        """Find the source's images and videos."""
        source = self.source
        _require_folder("dataset", source.folder)
        found = list(self._listed(source.metadata_file) if source.metadata_file else self._in_folders())
        if not source.metadata_file:
            self._read_repeats(found)
            self._check_endings(found)
        if source.pictures.mask_folder:
            for one, mask in zip(found, self._matching_files("mask", source.pictures.mask_folder, found), strict=True):
                one.mask = one.mask if is_painted(one.mask) else mask
        if source.control_folder:
            for one, control in zip(found, self._matching_files("control", source.control_folder, found), strict=True):
                one.control = control
        return found

    def has_pictures(self) -> bool:
        """Whether there is any image or video. It stops at the first. One that cannot be read counts too."""
        _require_folder("dataset", self.source.folder)
        return any(self._in_folders()) or self._has_unread

    def _matching_files(self, what: str, folder: Path, found: list[Found]) -> Iterator[Path | None]:
        """Find each image's file in `folder`: at the same path with any suffix, or by name if that is unique."""
        _require_folder(what, folder)
        masks = Names(filter(self._is_image, self._below(folder)))
        uses = Counter(stem.name for stem in {one.path.with_suffix("") for one in found})
        for one in found:
            inside = one.path.is_relative_to(self.source.folder)
            name = one.path.relative_to(self.source.folder).as_posix() if inside else one.path.name
            stem = os.path.splitext(name)[0]
            stems = (stem, stem + MASK_ENDING, *([one.path.stem] if uses[one.path.stem] == 1 else []))
            mask = masks.find(name) or next((match for wanted in stems for match in masks.with_stem(wanted)), None)
            yield folder / mask if mask else None

    def _is_image(self, name: str) -> bool:
        return os.path.splitext(name)[1].lower() in self._suffixes

    def _is_media(self, name: str) -> bool:
        return self._is_image(name) or os.path.splitext(name)[1].lower() in VIDEO_SUFFIXES

    def _is_subject(self, name: str) -> bool:
        return self._is_media(name) and not os.path.splitext(name)[0].lower().endswith(LABEL_ENDINGS)

    def _walk(self, root: Path, leave_out: Collection[Path], subfolders: bool) -> Iterator[tuple[Path, list[str]]]:
        unreadable: list[Path] = []
        yield from walk(root, leave_out, subfolders, unreadable)
        self.problems += [Problem(folder, skipped(say("a folder that cannot be listed"))) for folder in unreadable]

    def _below(self, root: Path, subfolders: bool = True) -> Iterator[str]:
        for folder, names in self._walk(root, (), subfolders):
            start = "".join(f"{part}/" for part in folder.relative_to(root).parts)
            yield from (start + name for name in names)

    def _in_folders(self) -> Iterator[Found]:
        source = self.source
        hint_of_root = ""
        endings = Endings(self.source.caption_extension)
        for folder, listing in self._walk(source.folder, self.leave_out, source.subfolders):
            parts = folder.relative_to(source.folder).parts
            listing = [name for name in listing if not is_output(parts, name)]
            if not parts and (usual := next(filter(_USUAL_LISTS.fullmatch, listing), None)):
                hint_of_root = say("If {usual} holds the captions, name that file as the dataset", usual=usual)
            media = list(filter(self._is_media, listing))
            files = CaptionFiles(listing, media, endings)
            captions = {name: files.caption_of(name) for name in media if self._is_subject(name)}
            stems = Counter(folded(os.path.splitext(name)[0]) for name in captions)
            with_stills = {still["video"] for name in captions if (still := STILL.fullmatch(name))}
            readers = defaultdict[str | None, list[str]](list)
            for name, (caption, _) in captions.items():
                readers[caption].append(name)
            for name, (caption, ending) in captions.items():
                stem = os.path.splitext(name)[0]
                mask = files.names.find(f"{stem}{MASK_ENDING}.png")
                hint = "" if caption else self._other_ending(files, stem) or hint_of_root
                paths = folder / name, folder / caption if caption else None, folder / mask if mask else None
                sharers = tuple(folder / other for other in readers[caption] if other != name) if caption else ()
                found = Found(*paths, hint, ending=ending, has_namesake=stems[folded(stem)] > 1, shares_with=sharers)
                found.has_stills = stem in with_stills
                yield found
            others = [name for name in listing if name not in readers]
            unread = self._unread_images(folder, others, media)
            lone = CaptionFiles(others, [*media, *unread], endings).without_image()
            self.problems += [Problem(folder / name, _LONE_CAPTION) for name in lone]

    def _unread_images(self, folder: Path, names: list[str], images: Collection[str]) -> list[str]:
        """Report and return the files among `names` that are images, though their suffix is not one that is read."""
        stems = {os.path.splitext(name)[0] for name in images}
        unread = []
        for name in (name for name in names if not self._is_media(name)):
            if why := why_unread(folder / name, has_namesake=os.path.splitext(name)[0] in stems):
                self.problems.append(Problem(folder / name, skipped(why)))
                unread.append(name)
                self._has_unread = True
        return unread

    def _other_ending(self, files: CaptionFiles, stem: str) -> str:
        endings = {os.path.splitext(name)[1].lower() for name in files.names.with_stem(stem)}
        others = sorted(endings - self._suffixes - VIDEO_SUFFIXES - _NEVER_CAPTIONS - {""})
        other = files.other_endings.get(folded(stem)) or next(iter(others), "")
        return say("If the {other} files are captions, set caption_extension", other=other) if other else ""

    def _check_endings(self, found: list[Found]) -> None:
        """Report captions that stand in for those with the ending that was asked for."""
        endings = Endings(self.source.caption_extension)
        asked = self.source.caption_extension.strip()
        if not found or not endings.is_chosen:
            return
        others = [one for one in found if one.ending not in endings.asked]
        if len(others) == len(found):
            used = joined(say(" and "), sorted({one.ending for one in others} - {""}))
            instead = say(", so the {used} files are trained", used=used) if used else ""
            message = say(
                "caption_extension is {asked}, but no image has a file with that ending{instead}",
                asked=asked,
                instead=instead,
            )
            self.problems.append(Problem(self.source.folder, message))
        else:
            for one in (one for one in others if one.ending):
                self.problems.append(
                    Problem(
                        one.path,
                        say("it has no {asked} file, so its {ending} file is trained", asked=asked, ending=one.ending),
                    )
                )

    def _read_repeats(self, found: list[Found]) -> None:
        depth = len(self.source.folder.parts)
        tops = [one.path.parts[depth] if len(one.path.parts) > depth + 1 else "" for one in found]
        readings = read_folder_names(dict.fromkeys(tops))
        for one, top in zip(found, tops, strict=True):
            one.named = readings[top].named if top in readings else None
        self.problems += [Problem(self.source.folder / top, why) for top, (_, why) in readings.items() if why]

    def _listed(self, file: Path) -> Iterator[Found]:
        entries, guess = read_caption_list(file, self.source.caption_encoding or None, self.source.captions.joiner)
        if guess:
            self.problems.append(guessed(file, guess))
        root = Path(os.path.abspath(self.source.folder))

        @cache
        def images_in(folder: Path) -> tuple[Path, Names]:
            known = root if folder.is_relative_to(root) else None
            if self.permit and not known:
                self.permit(folder)
                known = folder
            folder = as_on_disk(folder, known)
            return folder, Names(self._below(folder, False) if os.path.isdir(folder) else ())

        def look_up(written: str, entry: Listed) -> Found | None:
            place, name = os.path.split(os.path.abspath(os.path.join(root, written)))
            folder, names = images_in(Path(place))
            alike = sorted(names.with_stem(name), key=lambda one: self._is_image(one) != self.source.clips.stills)
            exact = names.find(name)
            match = next(filter(self._is_media, (exact or "", *alike)), exact)  # older files leave out the suffix
            mask = match and names.find(f"{os.path.splitext(match)[0]}{MASK_ENDING}.png")
            return Found(folder / match, entry, folder / mask if mask else None) if match else None

        taken: dict[Path, set[str]] = defaultdict(set)
        for entry in entries:
            written = entry.picture.replace("\\", "/")
            found = None if is_from_windows(written) else look_up(written, entry)
            if not found and (is_from_windows(written) or written.startswith("/") or os.path.isabs(written)):
                parts = [part for part in written.split("/")[1:] if part not in ("", "..")]
                tails = (look_up("/".join(parts[start:]), entry) for start in range(len(parts)))
                if found := next(filter(None, tails), None):
                    message = f"{file.name} lists it under a path that is not there, so it was matched by its name"
                    self.problems.append(Problem(found.path, message))
            if found:
                taken[found.path.parent].add(found.path.name)
                yield found
            else:
                self.problems.append(Problem(root / written, skipped(f"{file.name} lists it, but it is not there")))
        for folder, names in taken.items():
            listing = list(self._below(folder, False))
            self._unread_images(folder, [name for name in listing if name not in names], names)
            unlisted = (name for name in listing if name not in names and self._is_subject(name))
            self.problems += [Problem(folder / name, skipped(f"{file.name} does not list it")) for name in unlisted]


def still_name(video: Path, frame: int) -> str:
    return f"{video.stem}_still_{frame:06}.png"


def is_painted(mask: Path | None) -> bool:
    """Whether it is a mask from the editor, which needs no setting."""
    with suppress(OSError):
        return bool(mask and mask.is_file() and marked(MASK)(mask))
    return False


def guessed(file: Path, encoding: str) -> Problem:
    return Problem(
        file,
        say("not Unicode, so it was read as {encoding}. If that is wrong, set caption_encoding", encoding=encoding),
    )


def _require_folder(what: str, folder: Path) -> None:
    foreign = any(is_from_windows(f"{part}/") for part in folder.parts)
    why = say(" It is a Windows path, and this is not Windows.") if foreign else ""
    require(
        os.path.isdir(folder),
        say("The {what} folder {folder} does not exist, or is not a folder.{why}", what=what, folder=folder, why=why),
    )
