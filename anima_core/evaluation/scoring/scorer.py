"""Scoring one run's checkpoints, from whichever model draws them. Nothing that is stored is drawn again."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, repeat
from pathlib import Path

import torch
from PIL import Image

from ...base.callbacks import Observer, stop_if_asked
from ...base.errors import AnimaError
from ...base.hashing import key_of
from ...base.messages import say
from ...base.threads import in_threads
from ...data.captioning.tagger import Tagger
from ...data.media.rendering import render_images
from ...data.media.views import View
from .embedding import MAX_TAGS, Embedder, Features
from .measuring import measure
from .probes import Probe, Suite
from .report import Report, Scored
from .scores import Scores
from .sheet import THUMBNAIL, score_sheet
from .store import BASE, DATASET, Samples, Store, write_sheet

_VERSION = 2
"""Raise it whenever the same images would get other scores."""


def reference_images(suite: Suite, observer: Observer) -> Iterator[Image.Image]:
    for done, reference in enumerate(suite.references, 1):
        yield render_images(reference.item, [View()])[0]
        observer.progress(say("Reading the dataset"), done, len(suite.references))


@dataclass(frozen=True)
class Scorer:
    """All that decides a checkpoint's scores, but its own weights."""

    suite: Suite
    embedder: Embedder
    models: str
    """A hash of the base model, the text encoder and the VAE."""
    decoded: Sequence[Image.Image] = ()
    """The references after the VAE has encoded and decoded them, where they are small enough for its blur to matter."""
    tagger: Tagger | None = None

    @property
    def key(self) -> str:
        return key_of(_VERSION, self.suite.key, self.embedder.identity, self.models, bool(self.tagger))

    def _describe_one(self, job: tuple[Image.Image, Sequence[str]]) -> tuple[Features, bytes]:
        image, asked = job
        image = image.convert("RGB")
        features = self.embedder.embed(image, self.suite.prompts[0].width)
        if self.tagger and asked:
            seen = self.tagger.sees(image, asked)
            features = features._replace(tags=torch.tensor([[*seen, *[0.0] * (MAX_TAGS - len(seen))]]))
        buffer = io.BytesIO()
        image.thumbnail((THUMBNAIL, THUMBNAIL))
        image.save(buffer, "JPEG", quality=90, subsampling=0)
        return features, buffer.getvalue()

    def describe(self, images: Iterable[Image.Image], probes: Sequence[Probe], observer: Observer) -> Samples:
        """Each image is described on a thread, while the next is drawn. The dataset's images have no probes."""
        asked = chain((probe.asked for probe in probes), repeat(()))
        rows = []
        for row in in_threads(self._describe_one, zip(images, asked, strict=False), ahead=1):
            stop_if_asked(observer)
            rows.append(row)
        return Samples(Features.joined(features for features, _ in rows), [thumbnail for _, thumbnail in rows])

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

    def missing(self, digest: str, rounds: int | None = None) -> Sequence[Probe]:
        """The probes of the first rounds, or with None of all, that these weights have not drawn yet."""
        samples = self.samples(digest)
        suite = self.scorer.suite
        return suite.probes[len(samples.thumbnails) if samples else 0 : suite.size(rounds)]

    def add_images(self, digest: str, images: Iterable[Image.Image], observer: Observer) -> Samples:
        """Take the images that these weights drew for their next probes."""
        samples = self.scorer.describe(images, () if digest == DATASET else self.missing(digest), observer)
        if earlier := self.samples(digest):
            samples = earlier.followed_by(samples)
        self._keep(digest, samples, observer)
        return samples

    def copy_samples(self, source: str, digest: str, observer: Observer) -> None:
        """For weights that draw the same images as others."""
        self._keep(digest, self._samples[source], observer)

    def _keep(self, digest: str, samples: Samples, observer: Observer) -> None:
        self._samples[digest] = samples
        self._writing(lambda: self.store.write_samples(digest, samples), observer)

    def measured(self, digest: str, observer: Observer) -> Scores:
        """Score weights whose images are there, as the base model's must be."""
        base = self.samples(BASE)
        drawn = self.samples(digest)
        assert base and drawn
        dataset = self.samples(DATASET) or self.add_images(DATASET, self.scorer.references(observer), observer)
        return measure(self.scorer.suite, dataset.features, base.features, drawn.features)

    def score(self, step: int, path: Path, digest: str, observer: Observer, strength: float = 1.0) -> None:
        """Measure a checkpoint, and store its scores."""
        self.store.base = self.store.base or self.measured(BASE, observer)
        self.store.add(Scored(step, path, self.measured(digest, observer), digest, strength))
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
