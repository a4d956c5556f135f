"""Checking datasets that are given one at a time, as a chain of dataset nodes gives them."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..base.callbacks import Observer
from ..base.paths import as_on_disk
from ..base.values import clean_path
from ..data.sources.dataset import Dataset, Source
from ..data.sources.finding import Finder, Permit
from ..data.sources.folders import walk
from ..data.sources.scan import scan


def path_as_typed(typed: str) -> Path:
    """Find a dataset whose path was pasted with quotes, or typed in another letter case."""
    return Path(typed) if os.path.exists(typed) else as_on_disk(clean_path(typed))


def has_images(source: Source, permit: Permit) -> bool:
    """Check quickly for an image or video. A metadata file is assumed to list some."""
    return bool(source.metadata_file) or Finder(source, permit=permit).has_pictures()


def watched_files(source: Source, permit: Permit) -> Iterator[Path]:
    """List every file whose change could change the source's items."""
    if source.metadata_file:
        yield source.metadata_file
        listed = {found.path.parent for found in Finder(source, permit=permit).pictures()}
        for folder in sorted(listed):
            yield from (folder / name for _, names in walk(folder, subfolders=False) for name in names)
    for root in filter(None, (None if source.metadata_file else source.folder, *source.side_folders)):
        yield from (folder / name for folder, names in walk(root) for name in names)


def add_sources(
    earlier: Dataset | None, sources: Sequence[Source], observer: Observer, cache: Path, permit: Permit
) -> Dataset:
    """Scan the earlier and the new sources as one, since regularisation and duplicates reach across them."""
    chain = scan([*(earlier.sources if earlier else ()), *sources], observer, cache, permit)
    own = tuple(item for item in chain.items if any(item.source is source for source in sources))
    Dataset(tuple(sources), own, chain.problems).require_pictures()
    return chain
