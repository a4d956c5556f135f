"""Finding the files that a dropped config names.

A config may come from anyone, so no path in it is touched unless a workflow may read there. Any other is replaced by a
path in the drop's temporary folder at which there is nothing.
"""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from ...anima_core import AnimaError
from ...anima_core.base.files import require_file_name, write_bytes
from ...anima_core.base.paths import folded
from ...anima_core.interop.importers.translation import NO_FOLDER
from ..host import paths

_MODEL_KINDS = ("diffusion_models", "text_encoders", "vae", "clip_vision", "loras")


def listed_model(kind: str, path: Path) -> str | None:
    """Find a model of the same file name. Among several, it takes the one whose folders agree the most."""
    wanted = [folded(part) for part in reversed(path.parts)]

    def agreement(name: str) -> tuple[int, bool, int]:
        parts = [folded(part) for part in reversed(Path(name).parts)]
        pairs = takewhile(lambda pair: pair[0] == pair[1], zip(parts, wanted, strict=False))
        return len(list(pairs)), Path(name).name == path.name, -len(parts)

    best = max(paths.model_names(kind), key=agreement, default=None)
    return best if best and agreement(best)[0] else None


def may_read(path: Path) -> bool:
    with suppress(AnimaError):
        return bool(paths.approved(path))
    return False


def store(folder: Path, dropped: Iterable[tuple[str, bytes]]) -> list[Path]:
    """Write each file into a folder of its own, since a config and its dataset file may have the same name."""
    stored = []
    for number, (name, data) in enumerate(dropped):
        require_file_name("A dropped file's name", name)
        stored.append(folder / str(number) / name)
        write_bytes(stored[-1], data, overwrite=False)
    return stored


class DroppedFiles:
    """One config's view of the files that were dropped with it, and of the host's."""

    def __init__(self, folder: Path, others: Iterable[Path]) -> None:
        """`others` are the other files, which `store` put into `folder`."""
        self.folder = folder
        self._dropped = {folded(file.name): file for file in others}
        self._absent = Path(tempfile.mkdtemp(prefix="absent-", dir=folder))
        self.named: dict[Path, Path] = {}
        """The temporary paths that were given out, each with the path that the config has for it."""
        self.guessed: dict[Path, Path] = {}
        """The same for the host's files and folders that were found by their names alone."""

    def locate(self, path: Path, file: Path) -> Path:
        if self.is_absent(Path(os.path.abspath(path))):
            return path
        if path.is_relative_to(self.folder):
            path = Path(os.path.relpath(path, file.parent))
        if dropped := self._dropped.get(folded(path.name)):
            self.named.setdefault(dropped, path)
            return dropped
        for kind in _MODEL_KINDS:
            if name := listed_model(kind, path):
                return paths.model_path(kind, name)
        found = path != NO_FOLDER and path.name != ".." and self._on_host(path, file if self.is_on_host(file) else None)
        return found or self.absent(path)

    def _on_host(self, path: Path, named_in: Path | None) -> Path | None:
        """Try the whole path and then ever shorter ends of it, since it may be from another machine."""
        for start in range(len(path.parts)):
            with suppress(AnimaError):
                if os.path.exists(found := paths.approved(Path(*path.parts[start:]), named_in)):
                    self.guessed |= {found: path} if start else {}
                    return found
        return None

    def absent(self, path: Path) -> Path:
        known = (place for place, written in self.named.items() if written == path and self.is_absent(place))
        name = "folder" if path.name in ("", "..") else path.name
        place = next(known, self._absent / str(len(self.named)) / name)
        self.named[place] = path
        return place

    def is_absent(self, path: Path) -> bool:
        return path.is_relative_to(self._absent)

    def is_on_host(self, path: Path) -> bool:
        return not path.is_relative_to(self.folder)

    def as_written(self, path: Path) -> Path:
        """Turn a temporary path back into the config's."""
        places = (place for place in self.named if path.is_relative_to(place))
        return next((self.named[place] / path.relative_to(place) for place in places), path)

    def clean(self, message: str) -> str:
        """Replace the temporary paths in a message. A dropped file is called by its name."""
        for place in filter(self.is_absent, self.named):
            for spelling in (str(place), place.as_posix()):
                message = message.replace(spelling, self.named[place].as_posix())
        folder = r"[/\\]".join(map(re.escape, self.folder.as_posix().split("/")))
        return re.sub(folder + r"[/\\]\d+[/\\]", "", message)
