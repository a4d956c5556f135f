"""What scoring keeps beside a run: `<name>.scores.json`, and each checkpoint's features and thumbnails."""

from __future__ import annotations

import io
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pydantic
import torch
from PIL import Image

from ...base.errors import AnimaError
from ...base.files import delete, may_write, write_bytes
from ...base.hashing import key_of
from ...base.marks import SHEET, marked
from ...data.media.images import png_bytes
from ...data.sources.outputs import PREVIEW_FOLDER, SHEET_SUFFIX
from ...weights.lazy import Weights
from ...weights.metadata import STEPS_KEY
from ...weights.tensor_file import open_weights, write_weights
from .embedding import Features
from .report import Report, Scored
from .scores import Scores

SCORES_SUFFIX = ".scores.json"
BASE, DATASET = "base", "dataset"
"""Stand for a checkpoint's digest, in the names of the base model's samples and of the dataset's."""
_SAMPLES_KEY = "anima_samples"
_SAMPLES_VERSION = "1"
_KEPT_EVALUATIONS = 4


class Samples(NamedTuple):
    features: Features
    thumbnails: list[bytes]
    """JPEG files."""

    def followed_by(self, later: Samples) -> Samples:
        return Samples(Features.joined([self.features, later.features]), self.thumbnails + later.thumbnails)

    def image(self, row: int) -> Image.Image:
        return Image.open(io.BytesIO(self.thumbnails[row]))


class _Entry(pydantic.BaseModel, allow_inf_nan=False):
    step: int
    file: str
    digest: str
    scores: Scores
    strength: float = 1.0


class _Evaluation(pydantic.BaseModel, allow_inf_nan=False):
    key: str
    run: str
    base: Scores
    checkpoints: list[_Entry]


class _File(pydantic.BaseModel):
    anima_scores: Literal[1]
    evaluations: list[_Evaluation]
    """The latest is last."""


def _names(result: Path, suffix: str) -> Iterator[Path]:
    """`a.scores.json`, `a.2.scores.json` and so on, for when a user's file has the name."""
    return (result.with_name(f"{result.stem}{(f'.{n}' if n > 1 else '')}{suffix}") for n in range(1, 10_000))


def _is_scores(path: Path) -> bool:
    """Whether it starts like ours. A damaged one is replaced, and a newer version's is not."""
    with path.open("rb") as file:
        return file.read(64).translate(None, b" \r\n").startswith(b'{"anima_scores":1,')


def scores_path(result: Path) -> Path:
    return next(path for path in _names(result, SCORES_SUFFIX) if may_write(path, _is_scores))


def sheet_path(result: Path) -> Path:
    return next(path for path in _names(result, SHEET_SUFFIX) if may_write(path, marked(SHEET)))


def write_sheet(result: Path, image: Image.Image) -> Path:
    write_bytes(path := sheet_path(result), png_bytes(image, SHEET), overwrite=marked(SHEET))
    return path


def _evaluations(result: Path) -> list[_Evaluation]:
    with suppress(OSError, ValueError):
        return _File.model_validate_json(scores_path(result).read_bytes()).evaluations
    return []


def _scored(evaluation: _Evaluation, result: Path) -> list[Scored]:
    entries = evaluation.checkpoints
    return [Scored(e.step, result.parent / Path(e.file).name, e.scores, e.digest, e.strength) for e in entries]


def _is_present(scored: Scored) -> bool:
    """Whether its file still has its step. The file with the lowest validation loss is replaced as a run goes on."""
    with suppress(AnimaError):
        return (
            open_weights(scored.path).metadata.get(STEPS_KEY, str(scored.step)) == str(scored.step) or not scored.step
        )
    return False


def _report(result: Path, base: Scores, scored: Sequence[Scored]) -> Report | None:
    present = list(filter(_is_present, scored))
    checkpoints = [one for one in present if one.strength == 1]
    rescaled = [one for one in present if one.strength != 1]
    pruned = [one for one in scored if one not in present and one.strength == 1]
    sheet = sheet_path(result)
    return (
        Report(result, base, checkpoints, pruned, sheet if sheet.exists() else None, rescaled) if checkpoints else None
    )


def stored_report(result: Path, run: str | None = None) -> Report | None:
    """Read the latest scores, without loading any model. None if no checkpoint that exists has any.

    `run` is the id of the run that they must belong to.
    """
    latest = [one for one in _evaluations(result) if run in (None, one.run)][-1:]
    return _report(result, latest[0].base, _scored(latest[0], result)) if latest else None


def _write(result: Path, evaluations: list[_Evaluation]) -> None:
    text = _File(anima_scores=1, evaluations=evaluations).model_dump_json(indent=1)
    write_bytes(scores_path(result), text.encode(), overwrite=_is_scores)


def copy_scores(source: Path, target: Path) -> None:
    """Give a run's scores and sheet to its copy under another path. Its ancestors' scores stay behind."""
    evaluations = _evaluations(source)
    own = re.compile(re.escape(source.stem) + r"((-step[0-9]+|-best)?\.safetensors)")
    for evaluation in evaluations:
        matches = ((entry, own.fullmatch(entry.file)) for entry in evaluation.checkpoints)
        evaluation.checkpoints = [e.model_copy(update={"file": target.stem + m[1]}) for e, m in matches if m]
    if evaluations:
        _write(target, evaluations)
        if (sheet := sheet_path(source)).exists():
            write_bytes(sheet_path(target), sheet.read_bytes(), overwrite=marked(SHEET))


def _is_samples(path: Path) -> bool:
    with suppress(AnimaError):
        return open_weights(path).metadata.get(_SAMPLES_KEY) == _SAMPLES_VERSION
    return False


@dataclass
class Store:
    """A run's scores under one `key`, which is a hash of the prompts, the dataset and the models."""

    result: Path
    key: str
    run: str
    """The run's id."""
    base: Scores | None = None
    history: list[Scored] = field(default_factory=list)
    """In the order of their steps."""

    @classmethod
    def open(cls, result: Path, key: str, run: str, ancestors: Sequence[tuple[Path, float]] = ()) -> Store:
        """`ancestors` are the runs that it extends, nearest first, each with the last step that it took from them."""
        store = cls(result, key, run)
        for path, last in [*reversed(ancestors), (result, math.inf)]:
            for evaluation in (
                one for one in _evaluations(path) if one.key == key and (path != result or one.run == run)
            ):
                store.base = evaluation.base
                for scored in (one for one in _scored(evaluation, path) if one.step <= last):
                    store.add(scored)
        return store

    def add(self, scored: Scored) -> None:
        """It replaces its step's earlier scores. Files that do not say their step go by their names."""
        place = scored.step or scored.path, scored.strength
        others = (one for one in self.history if (one.step or one.path, one.strength) != place)
        self.history = sorted([*others, scored], key=lambda one: (one.path == self.result, one.step, one.path.name))

    def forget_after(self, step: int) -> None:
        self.history = [one for one in self.history if one.step <= step]

    def report(self) -> Report | None:
        return _report(self.result, self.base, self.history) if self.base else None

    def save(self) -> None:
        if self.base is None:
            return
        entries = [_Entry(file=one.path.name, **one._asdict()) for one in self.history]
        others = [one for one in _evaluations(self.result) if one.key != self.key]
        evaluations = [*others, _Evaluation(key=self.key, run=self.run, base=self.base, checkpoints=entries)]
        _write(self.result, evaluations[-_KEPT_EVALUATIONS:])
        for old in evaluations[:-_KEPT_EVALUATIONS]:
            for entry in old.checkpoints:
                delete(self._samples_path(entry.digest, old.key), _is_samples)

    def _samples_path(self, digest: str, key: str = "") -> Path:
        """Runs in one folder share what is the same. ComfyUI's loaders do not list this suffix."""
        return self.result.parent / PREVIEW_FOLDER / f"{key_of(key or self.key, digest)}.samples"

    def read_samples(self, digest: str) -> Samples | None:
        if not _is_samples(path := self._samples_path(digest)):
            return None
        tensors = open_weights(path).tensors()
        parts = tensors["thumbnails"].split(tensors["lengths"].tolist())
        lacking = torch.zeros(len(parts), 0)  # under the key of an earlier release's scores
        features = Features(*(tensors.get(name, lacking) for name in Features._fields))
        return Samples(features, [part.numpy().tobytes() for part in parts])

    def write_samples(self, digest: str, samples: Samples) -> None:
        tensors = samples.features._asdict() | {
            "thumbnails": torch.from_numpy(np.frombuffer(b"".join(samples.thumbnails), np.uint8).copy()),
            "lengths": torch.tensor(list(map(len, samples.thumbnails))),
        }
        write_weights(self._samples_path(digest), Weights.of(tensors), {_SAMPLES_KEY: _SAMPLES_VERSION}, overwrite=True)
