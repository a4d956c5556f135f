"""Listing what to fix in a dataset. It needs a model, and imports PyTorch, only to look for a kind's subject."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from ..base.callbacks import Observer
from ..base.paths import readable
from ..data.curation.fixes import Fix, fix_lines, fixes_for, tagged, videos_in
from ..data.duplicates.groups import near_duplicates, with_near_duplicates
from ..data.sources.dataset import Dataset
from ..data.sources.report import as_json, dataset_report


class Review(NamedTuple):
    dataset: Dataset
    """With its near-duplicates among its problems."""
    fixes: list[Fix]
    outliers: list[Path] | None
    """None if they were not looked for."""

    def report(self, batch_size: int | None = None, accumulation: int = 1) -> str:
        return dataset_report(self.dataset, batch_size, accumulation, fix_lines(self.dataset, self.fixes))

    def as_json(self) -> dict[str, object]:
        fixes = [
            fix._asdict() | {"paths": list(map(readable, fix.paths)), "kept": list(map(readable, fix.kept))}
            for fix in self.fixes
        ]
        outliers = {} if self.outliers is None else {"outliers": list(map(readable, self.outliers))}
        return as_json(self.dataset) | {"fixes": fixes, **outliers}


def review(dataset: Dataset, kind: str, cache: Path | None, observer: Observer, encoder: Path | None = None) -> Review:
    """`kind` may be empty. `encoder` is that of `EvaluationSettings`."""
    largest = near_duplicates(dataset.items, cache, observer)
    outliers = None
    if kind:
        from .subjects import find_outliers

        outliers = find_outliers(dataset.items, largest, kind, cache, observer, encoder)
    fixes = fixes_for(tagged(dataset.items), largest, videos_in(dataset), outliers or (), kind)
    return Review(with_near_duplicates(dataset, largest), fixes, outliers)
