"""From a folder to items: finding pictures and their captions, and naming whatever cannot be trained."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from PIL import UnidentifiedImageError

from ..errors import AnimaError, require
from ..formats.text_file import read_text
from ..protocols import QUIET, Observer, stop_if_asked
from .dataset import Dataset, Item, Problem, Source
from .images import decode_image, image_suffixes
from .threads import in_threads

SHORTEST_SIDE = 32
LONGEST_ASPECT = 8
_CAPTION_SUFFIXES = (".txt", ".caption")
_REPEATS = re.compile(r"(\d{1,3})_(.+)")


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "$RECYCLE.BIN")


def walk(root: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each folder with its file names, in a fixed order. Links are followed, but no folder comes twice."""
    seen = {os.path.realpath(root)}
    for folder, subfolders, names in os.walk(root, followlinks=True):
        real = {os.path.realpath(os.path.join(folder, name)): name for name in sorted(subfolders, reverse=True)}
        subfolders[:] = sorted(name for path, name in real.items() if path not in seen and not _is_clutter(name))
        seen.update(real)
        yield Path(folder), sorted(name for name in names if not _is_clutter(name))


def _pictures(source: Source) -> Iterator[tuple[Path, Path | None]]:
    """Each picture with its caption file, whatever the letter case."""
    suffixes = (f".{source.caption_extension.lstrip('.')}", *_CAPTION_SUFFIXES)
    for folder, names in walk(source.folder):
        exact, by_lower = set(names), {name.lower(): name for name in names}
        for name in names:
            stem, suffix = os.path.splitext(name)
            if suffix.lower() in image_suffixes():
                wanted = (base + suffix for suffix in suffixes for base in (stem, name))
                caption = next(filter(None, (w if w in exact else by_lower.get(w.lower()) for w in wanted)), None)
                yield folder / name, folder / caption if caption else None


def _inspect(source: Source, path: Path, caption_file: Path | None) -> tuple[Item | None, list[Problem]]:
    def skip(reason: str) -> tuple[None, list[Problem]]:
        return None, [Problem(path, f"skipped: {reason}")]

    try:
        data = path.read_bytes()
        size = decode_image(data).size
    except UnidentifiedImageError:
        return skip("not a picture that Pillow can open")
    except Exception as error:  # decoders raise many kinds
        return skip(f"unreadable or cut off ({getattr(error, 'strerror', None) or error})")
    if min(size) < SHORTEST_SIDE:
        return skip(f"a side is under {SHORTEST_SIDE} pixels")
    if max(size) > LONGEST_ASPECT * min(size):
        return skip(f"more than {LONGEST_ASPECT} times as long as it is wide")

    problems, caption = [], ""
    if caption_file:
        try:
            caption, guess = read_text(caption_file)
        except AnimaError as error:
            return skip(str(error))
        if guess:
            problems.append(Problem(caption_file, f"not Unicode, so it was read as {guess}"))
    # DreamBooth folders are named for their repeats and their subject, as in `10_sks dog`.
    named = _REPEATS.fullmatch(path.relative_to(source.folder).parts[0]) if path.parent != source.folder else None
    if named and not int(named[1]):
        return skip("its folder's name asks for 0 repeats")
    caption = "\n".join(line.strip() for line in caption.replace("\xa0", " ").split("\n")).strip()
    if not caption:
        caption = source.default_caption or (named[2] if named else "")
        problems.append(Problem(path, f"no caption, so it is trained with {repr(caption) if caption else 'no text'}"))
    repeats = source.repeats * (int(named[1]) if named else 1)
    digest = hashlib.sha256(data).hexdigest()
    return Item(source, path, digest, size, source.buckets.choose(size), caption, repeats), problems


def scan(sources: Iterable[Source], observer: Observer = QUIET) -> Dataset:
    sources = tuple(sources)
    for source in sources:
        require(source.folder.is_dir(), f"The dataset folder {source.folder} does not exist, or is not a folder.")
    found = [(source, *pair) for source in sources for pair in _pictures(source)]
    items, problems = [], []
    for done, (item, its_problems) in enumerate(in_threads(lambda entry: _inspect(*entry), found), 1):
        stop_if_asked(observer)
        items += [item] if item else []
        problems += its_problems
        observer.progress("Checking pictures", done, len(found))
    return Dataset(sources, tuple(items), tuple(problems))
