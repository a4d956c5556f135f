"""What a dataset is: the folders that the user names, and the items found in them."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import require, some_of
from .buckets import Buckets, Size


@dataclass(frozen=True)
class Source:
    """One folder, with everything below it, and how it is trained."""

    folder: Path
    buckets: Buckets = field(default_factory=Buckets)
    repeats: int = 1
    caption_extension: str = ".txt"
    default_caption: str = ""
    """For pictures that have no caption."""
    caption_dropout: float = 0.0
    batch_size: int | None = None
    """Replaces the run's batch size for these items."""

    def __post_init__(self) -> None:
        require(self.repeats >= 1, f"Repeats must be at least 1, not {self.repeats}.")
        require(0 <= self.caption_dropout <= 1, f"Caption dropout must be from 0 to 1, not {self.caption_dropout}.")
        require(
            self.batch_size is None or self.batch_size >= 1, f"batch_size must be 1 or more, not {self.batch_size}."
        )


@dataclass(frozen=True)
class Item:
    source: Source
    path: Path
    digest: str
    """A hash of the file's bytes."""
    size: Size
    """The upright original's."""
    bucket: Size
    caption: str
    repeats: int


@dataclass(frozen=True)
class Problem:
    path: Path
    message: str


@dataclass(frozen=True)
class Dataset:
    sources: tuple[Source, ...] = ()
    items: tuple[Item, ...] = ()
    problems: tuple[Problem, ...] = ()

    def __add__(self, other: Dataset) -> Dataset:
        return Dataset(self.sources + other.sources, self.items + other.items, self.problems + other.problems)

    def require_items(self) -> None:
        why = some_of((f"{problem.path.name}: {problem.message}" for problem in self.problems), 3)
        folders = some_of(source.folder for source in self.sources)
        require(bool(self.items), f"There is no picture to train on in {folders}. {why}".strip())

    def warnings(self) -> list[str]:
        """What the user should hear before the first step, in a few lines however large the dataset is."""
        files: dict[str, list[str]] = {}
        for problem in self.problems:
            files.setdefault(problem.message, []).append(problem.path.name)
        return [f"{len(names)} x {message} ({some_of(names, 8)})" for message, names in files.items()]

    def report(self) -> str:
        buckets = Counter(item.bucket for item in self.items)
        return "\n".join(
            [
                f"{len(self.items)} pictures, {sum(item.repeats for item in self.items)} per epoch with repeats.",
                *(f"Warning: {warning}" for warning in self.warnings()),
                "Buckets: " + ", ".join(f"{w}x{h}: {count}" for (w, h), count in buckets.most_common()),
                *(f"{item.path.name}: {item.caption}" for item in self.items[:3]),
            ]
        )
