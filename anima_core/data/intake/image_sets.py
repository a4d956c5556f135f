"""Which images were uploaded together, and what became of their names. Captions that come later follow that."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pydantic

from ...base.files import write_bytes
from .names import image_suffix_in, stem_of, suffix_of

_NUMBERED = re.compile(r"(.+)_([2-9])")


class ImageSet(pydantic.BaseModel):
    title: str = ""
    images: dict[str, str] = {}
    """From the name that each image came with to the one that it is stored under."""

    @property
    def has_renames(self) -> bool:
        return any(name != stored for name, stored in self.images.items())


@dataclass(frozen=True)
class Candidate:
    """The images that some captions may be for. A set with both `1.jpg` and `1.png` makes two candidates."""

    key: str
    set_key: str
    title: str
    by_stem: dict[str, list[str]]
    namesake: int

    def image_for(self, name: str, stem: str) -> str | None:
        images = self.by_stem.get(stem, [])
        if suffix := image_suffix_in(name):
            images = [image for image in images if suffix_of(image) == suffix]
        return images[min(self.namesake, len(images) - 1)] if images else None


class ImageSets(pydantic.BaseModel):
    """The sets that one folder has received, the oldest first."""

    anima_image_sets: Literal[1] = 1
    sets: dict[str, ImageSet] = {}

    @classmethod
    def load(cls, file: Path, folder: Path) -> ImageSets:
        """Read the record, without the sets of which no image is left."""
        record = cls()
        with suppress(OSError, ValueError):
            record = cls.model_validate_json(file.read_bytes())
        for key, one in list(record.sets.items()):
            if not any(os.path.lexists(folder / stored) for stored in one.images.values()):
                del record.sets[key]
        return record

    def save(self, file: Path) -> None:
        write_bytes(file, self.model_dump_json().encode(), overwrite=True)

    def add(self, key: str, title: str, images: dict[str, str], new: Collection[str]) -> None:
        """Add images to a set. The `new` ones have just been stored, so what had those names before is gone."""
        for one in self.sets.values():
            one.images = {name: stored for name, stored in one.images.items() if stored not in new}
        if images:
            self.sets.setdefault(key, ImageSet(title=title)).images.update(images)

    def _unrecorded(self, on_disk: Collection[str]) -> dict[str, ImageSet]:
        """Make sets of the images that came in another way. Of those, `1_2.png` beside `1.png` may be a renamed one."""
        recorded = {stored for one in self.sets.values() for stored in one.images.values()}
        names = [name for name in on_disk if name not in recorded]
        stems = set(map(stem_of, names))
        sets = {"_1": ImageSet(images={name: name for name in names})}
        for name in names:
            if (match := _NUMBERED.fullmatch(stem_of(name))) and match[1] in stems:
                sets.setdefault(f"_{match[2]}", ImageSet()).images[match[1] + suffix_of(name)] = name
        return sets

    def candidates(self, on_disk: Collection[str]) -> Iterator[Candidate]:
        for key, one in (self._unrecorded(on_disk) | self.sets).items():
            by_stem = defaultdict[str, list[str]](list)
            for name, stored in one.images.items():
                by_stem[stem_of(name)].append(stored)
            for namesake in range(max(map(len, by_stem.values()), default=0)):
                yield Candidate(f"{key}/{namesake}", key, one.title, dict(by_stem), namesake)
