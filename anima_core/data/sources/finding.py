"""Which files belong to a source: its images and videos, with their captions, masks and controls. None is opened."""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from ...base.errors import require
from ...base.paths import as_on_disk, is_from_windows
from ..media.image_files import image_suffixes
from ..media.video_files import VIDEO_SUFFIXES
from .caption_list import Listed, read_caption_list
from .dataset import SKIPPED, Problem, Source
from .folders import Names, walk
from .outputs import is_output

Permit = Callable[[Path], object]
"""Raises if a folder outside the source's own may not be read."""

MASK_ENDING = "-masklabel"
REPEATS = re.compile(r"(\d{1,3})_(.+)")
"""DreamBooth folders are named for their repeats and their subject, as in `10_sks dog`."""

_LABEL_ENDINGS = (MASK_ENDING, "-condlabel")  # OneTrainer's
CAPTION_SUFFIXES = (".txt", ".caption", ".captions", ".cap", ".tags", ".tag", ".text", ".wd14")
_NEVER_CAPTIONS = {".npz", ".safetensors", ".xmp", ".psd", ".bak"}
_USUAL_LISTS = re.compile(r"(meta.*|captions)\.jsonl?", re.IGNORECASE)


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


@dataclass
class Finder:
    source: Source
    leave_out: Collection[Path] = ()
    """Folders that are not part of this source even if they lie inside it."""
    permit: Permit | None = None
    problems: list[Problem] = field(default_factory=list)
    _suffixes: set[str] = field(default_factory=image_suffixes)

    def pictures(self) -> list[Found]:
        """Find the source's images and videos."""
        source = self.source
        _require_folder("dataset", source.folder)
        found = list(self._listed(source.metadata_file) if source.metadata_file else self._in_folders())
        if source.pictures.mask_folder:
            for one, mask in zip(found, self._matching_files("mask", source.pictures.mask_folder, found), strict=True):
                one.mask = mask
        if source.control_folder:
            for one, control in zip(found, self._matching_files("control", source.control_folder, found), strict=True):
                one.control = control
        return found

    def has_pictures(self) -> bool:
        """Whether there is any image or video. It stops at the first."""
        _require_folder("dataset", self.source.folder)
        return any(self._in_folders())

    def _matching_files(self, what: str, folder: Path, found: list[Found]) -> Iterator[Path | None]:
        """Find each image's file in `folder`: at the same path with any suffix, or by name if that is unique."""
        _require_folder(what, folder)
        masks = Names(filter(self._is_image, self._below(folder)))
        uses = Counter(stem.name for stem in {one.path.with_suffix("") for one in found})
        for one in found:
            inside = one.path.is_relative_to(self.source.folder)
            name = one.path.relative_to(self.source.folder).as_posix() if inside else one.path.name
            stem = os.path.splitext(name)[0]
            stems = (stem, stem + MASK_ENDING, *[one.path.stem] * (uses[one.path.stem] == 1))
            mask = masks.find(name) or next((match for wanted in stems for match in masks.with_stem(wanted)), None)
            yield folder / mask if mask else None

    def _is_image(self, name: str) -> bool:
        return os.path.splitext(name)[1].lower() in self._suffixes

    def _is_media(self, name: str) -> bool:
        return self._is_image(name) or os.path.splitext(name)[1].lower() in VIDEO_SUFFIXES

    def _is_subject(self, name: str) -> bool:
        return self._is_media(name) and not os.path.splitext(name)[0].lower().endswith(_LABEL_ENDINGS)

    def _walk(self, root: Path, leave_out: Collection[Path], subfolders: bool) -> Iterator[tuple[Path, list[str]]]:
        unreadable: list[Path] = []
        yield from walk(root, leave_out, subfolders, unreadable)
        self.problems += [Problem(folder, f"{SKIPPED}: a folder that cannot be listed") for folder in unreadable]

    def _below(self, root: Path, subfolders: bool = True) -> Iterator[str]:
        for folder, names in self._walk(root, (), subfolders):
            start = "".join(f"{part}/" for part in folder.relative_to(root).parts)
            yield from (start + name for name in names)

    def _in_folders(self) -> Iterator[Found]:
        source, hint_of_root = self.source, ""
        endings = dict.fromkeys((f".{source.caption_extension.lstrip('.')}", *CAPTION_SUFFIXES))
        for folder, listing in self._walk(source.folder, self.leave_out, source.subfolders):
            names, parts = Names(listing), folder.relative_to(source.folder).parts
            named = REPEATS.fullmatch(parts[0]) if parts else None
            if not parts and (usual := next(filter(_USUAL_LISTS.fullmatch, listing), None)):
                hint_of_root = f"If {usual} holds the captions, name that file as the dataset"
            for name in (name for name in listing if self._is_subject(name) and not is_output(parts, name)):
                stem = os.path.splitext(name)[0]
                caption = next(filter(None, (names.find(base + end) for end in endings for base in (stem, name))), None)
                mask = names.find(f"{stem}{MASK_ENDING}.png")
                hint = "" if caption else self._other_ending(names, stem) or hint_of_root
                yield Found(
                    folder / name, folder / caption if caption else None, folder / mask if mask else None, hint, named
                )

    def _other_ending(self, names: Names, stem: str) -> str:
        endings = {os.path.splitext(name)[1].lower() for name in names.with_stem(stem)}
        others = sorted(endings - self._suffixes - VIDEO_SUFFIXES - _NEVER_CAPTIONS - {""})
        return f"If the {others[0]} files are captions, set caption_extension" if others else ""

    def _listed(self, file: Path) -> Iterator[Found]:
        entries, guess = read_caption_list(file, self.source.caption_encoding or None)
        if guess:
            self.problems.append(guessed(file, guess))
        root = Path(os.path.abspath(self.source.folder))

        @cache
        def images_in(folder: Path) -> tuple[Path, Names]:
            if self.permit and not folder.is_relative_to(root):
                self.permit(folder)
            folder = as_on_disk(folder, root if folder.is_relative_to(root) else folder if self.permit else None)
            return folder, Names(filter(self._is_media, self._below(folder, False) if os.path.isdir(folder) else ()))

        def look_up(written: str, entry: Listed) -> Found | None:
            place, name = os.path.split(os.path.abspath(os.path.join(root, written)))
            folder, names = images_in(Path(place))
            alike = sorted(names.with_stem(name), key=lambda one: self._is_image(one) != self.source.clips.stills)
            match = names.find(name) or next(iter(alike), None)  # older files leave out the suffix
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
                self.problems.append(Problem(root / written, f"{SKIPPED}: {file.name} lists it, but it is not there"))
        for folder, names in taken.items():
            unlisted = (name for name in self._below(folder, False) if name not in names and self._is_subject(name))
            self.problems += [Problem(folder / name, f"{SKIPPED}: {file.name} does not list it") for name in unlisted]


def guessed(file: Path, encoding: str) -> Problem:
    return Problem(file, f"not Unicode, so it was read as {encoding}. If that is wrong, set caption_encoding")


def _require_folder(what: str, folder: Path) -> None:
    foreign = any(is_from_windows(f"{part}/") for part in folder.parts)
    why = " It is a Windows path, and this is not Windows." if foreign else ""
    require(os.path.isdir(folder), f"The {what} folder {folder} does not exist, or is not a folder.{why}")
