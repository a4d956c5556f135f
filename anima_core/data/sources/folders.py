"""Walking a dataset's folders, and finding a file in them whatever its letter case."""

from __future__ import annotations

import os
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from ...base.errors import AnimaError, require
from ...base.messages import say
from ...base.paths import folded

DEEPEST = 32
_CLUTTER = {
    *("__macosx", "@eadir", "$recycle.bin", "system volume information", "__pycache__"),
    *("_latent_cache", "_t_e_cache", "_clip_vision_cache", "_controls"),  # ai-toolkit's
}


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _CLUTTER


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False


def _listing(folder: Path) -> tuple[list[str], list[str]]:
    """Return the names of a folder's subfolders, and of its files."""
    try:
        with os.scandir(folder) as entries:
            found = sorted((entry.name, _is_folder(entry)) for entry in entries if not is_clutter(entry.name))
    except OSError as error:
        raise AnimaError(
            say("Cannot list the folder {folder}: {cause}.", folder=folder, cause=error.strerror)
        ) from error
    return [name for name, is_folder in found if is_folder], [name for name, is_folder in found if not is_folder]


def walk(
    root: Path, leave_out: Collection[Path] = (), subfolders: bool = True, unreadable: list[Path] | None = None
) -> Iterator[tuple[Path, list[str]]]:
    """Yield each folder with its file names, in a fixed order.

    Links are followed, but no folder comes twice, and none that holds the root. Subfolders that cannot be listed are
    added to `unreadable`.
    """
    top = Path(os.path.realpath(root))
    seen = {*map(str, (top, *top.parents)), *map(os.path.realpath, leave_out)}
    waiting = deque([(root, 0)])
    while waiting:
        folder, depth = waiting.popleft()
        require(
            depth <= DEEPEST,
            say(
                "{root} has folders more than {deepest} levels deep, such as {folder}.",
                root=root,
                deepest=DEEPEST,
                folder=folder,
            ),
        )
        try:
            inner, names = _listing(folder)
        except AnimaError:
            if not depth:
                raise
            if unreadable is not None:
                unreadable.append(folder)
            continue
        yield folder, names
        real = {os.path.realpath(folder / name): name for name in reversed(inner)} if subfolders else {}
        fresh = sorted((name for path, name in real.items() if path not in seen), reverse=True)
        waiting.extendleft((folder / name, depth + 1) for name in fresh)
        seen.update(real)


class Names:
    """File names or relative paths, looked up as Windows would, though an exact match wins."""

    def __init__(self, names: Iterable[str]) -> None:
        self._by_name: dict[str, list[str]] = defaultdict(list)
        self._by_stem: dict[str, list[str]] = defaultdict(list)
        for name in names:
            self._by_name[folded(name)].append(name)
            self._by_stem[folded(os.path.splitext(name)[0])].append(name)

    def find(self, name: str) -> str | None:
        alike = self._by_name.get(folded(name), [])
        return name if name in alike else next(iter(alike), None)

    def with_stem(self, stem: str) -> list[str]:
        alike = self._by_stem.get(folded(stem), [])
        return [name for name in alike if name.startswith(stem)] or alike
