"""Scoring one run's checkpoints, from whichever model draws them. Nothing that is stored is drawn again."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from PIL import Image

from ...base.callbacks import Observer
from ...base.errors import AnimaError
from ...base.hashing import key_of
from ...data.media.rendering import render_images
from ...data.media.views import View
from .embedding import Embedder
from .measuring import measure
from .probes import Suite
from .report import Report, Scored
from .sheet import THUMBNAIL, score_sheet
from .store import BASE, DATASET, Samples, Store, write_sheet

_VERSION = 1
"""Raise it whenever the same images would get other scores."""


def reference_images(suite: Suite, observer: Observer) -> Iterator[Image.Image]:
    for done, reference in enumerate(suite.references, 1):
        yield render_images(reference.item, [View()])[0]
        observer.progress("Reading the dataset", done, len(suite.references))


@dataclass(frozen=True)
class Scorer:
    """All that decides a checkpoint's scores, but its own weights."""

    suite: Suite
    embedder: Embedder
    models: str
    """A hash of the base model, the text encoder and the VAE."""
    decoded: Sequence[Image.Image] = ()
    """The references after a trip through the VAE, where they are small enough for its blur to matter."""

    @property
    def key(self) -> str:
        return key_of(_VERSION, self.suite.key, self.embedder.identity, self.models)

    def describe(self, images: Iterable[Image.Image], observer: Observer) -> Samples:
        thumbnails = []

        def keeping() -> Iterator[Image.Image]:
            for image in images:
                small = image.convert("RGB")
                buffer = io.BytesIO()
                small.thumbnail((THUMBNAIL, THUMBNAIL))
                small.save(buffer, "JPEG", quality=90, subsampling=0)
                thumbnails.append(buffer.getvalue())
                yield image

        return Samples(self.embedder.embed(keeping(), self.suite.prompts[0].width, observer), thumbnails)

    def references(self, observer: Observer) -> Iterable[Image.Image]:
        return self.decoded or reference_images(self.suite, observer)


@dataclass
class Scoreboard:
    """A run's scores as they are gathered. A file that cannot be written costs a note, and no score."""

    scorer: Scorer
    store: Store
    _samples: dict[str, Samples] = field(default_factory=dict)
    _has_failed: bool = False

    @classmethod
    def open(cls, scorer: Scorer, result: Path, run: str, ancestors: Sequence[tuple[Path, float]] = ()) -> Scoreboard:
        return cls(scorer, Store.open(result, scorer.key, run, ancestors))

    def samples(self, digest: str) -> Samples | None:
        """`digest` is a checkpoint's, or `BASE`."""
        if digest not in self._samples and (stored := self.store.read_samples(digest)):
            self._samples[digest] = stored
        return self._samples.get(digest)

    def _writing(self, write: Callable[[], object], observer: Observer) -> None:
        try:
            write()
        except AnimaError as error:
            if not self._has_failed:
                observer.note(f"The scores cannot be kept for next time. {error}")
            self._has_failed = True

    def add_images(self, digest: str, images: Iterable[Image.Image], observer: Observer) -> Samples:
        """Take the images that these weights drew for the suite's prompts."""
        samples = self._samples[digest] = self.scorer.describe(images, observer)
        self._writing(lambda: self.store.write_samples(digest, samples), observer)
        return samples

    def score(self, step: int, path: Path, digest: str, observer: Observer) -> None:
        """Score a checkpoint whose images are there, as the base model's must be."""
        base = self.samples(BASE)
        drawn = self.samples(digest)
        suite = self.scorer.suite
        assert base and drawn
        dataset = self.samples(DATASET) or self.add_images(DATASET, self.scorer.references(observer), observer)
        self.store.base = measure(suite, dataset.features, base.features, base.features)
        scores = measure(suite, dataset.features, base.features, drawn.features)
        self.store.add(Scored(step, path, scores, digest))
        self._writing(self.store.save, observer)

    def publish(self, observer: Observer) -> Report | None:
        """Write the sheet, and return the report."""
        if not (report := self.store.report()):
            return None
        try:
            return replace(
                report, sheet=write_sheet(report.result, score_sheet(report, self.scorer.suite, self.samples))
            )
        except AnimaError as error:
            observer.note(f"The sheet was left out. {error}")
            return replace(report, sheet=None)
