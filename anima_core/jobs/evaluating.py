"""Scoring a run's checkpoints and recommending one. The caller supplies the sampling, since it holds the models."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from ..base.callbacks import QUIET, Observer
from ..base.encoders import ImageCodec, TextEncoder
from ..base.errors import AnimaError, require
from ..base.hashing import key_of
from ..data.media.images import to_image, to_pixels
from ..data.sources.dataset import Dataset
from ..evaluation.prompts import Prompt
from ..evaluation.scoring.embedding import Embedder, is_small, load_embedder
from ..evaluation.scoring.probes import suite_for
from ..evaluation.scoring.report import Report
from ..evaluation.scoring.scorer import Scoreboard, Scorer, reference_images
from ..evaluation.scoring.store import BASE
from ..evaluation.settings import EvaluationSettings, FastSampling
from ..families.contract import Family
from ..methods.lora.files import adapter_digest
from ..runtime.quantizing import OFF
from ..training.checkpoints.saved import Checkpoint, ancestors, checkpoints_of_run, spread
from ..training.checkpoints.scores import run_id
from ..training.settings import TrainSettings
from ..weights.lazy import Weights
from ..weights.tensor_file import open_weights
from .download import download_embedder

Sample = Callable[[Path | None, float], Sequence[Tensor]]
"""Gives each prompt's latents for a checkpoint at a strength, or for the base model if given None."""


def embedder_for(settings: EvaluationSettings, observer: Observer = QUIET) -> Embedder:
    """Load the image encoder, which is downloaded on first use. Call it before anything slow, as it may fail."""
    return load_embedder(settings.encoder or download_embedder(observer))


def require_scorable(family: Family[Any], base: Weights) -> None:
    require(
        not family.takes_control(family.skeleton(base)),
        f"{base.name} starts from an image, which would decide its likeness, so its checkpoints cannot be scored. "
        "Compare them by eye.",
    )


def require_likeness(settings: TrainSettings) -> None:
    kind = settings.subjectless_kind
    require(not kind, f"{kind} has no likeness to score. Compare its previews by eye.")


def scorer_for(
    family: Family[Any],
    base: Weights,
    dataset: Dataset,
    settings: EvaluationSettings,
    embedder: Embedder,
    text_encoder: TextEncoder,
    codec: ImageCodec,
    observer: Observer = QUIET,
    quantize: str = OFF,
    fast: FastSampling | None = None,
) -> Scorer:
    """Choose the prompts, for `Evaluation` or for training's `EvaluationKit`. The scorer keeps none of the models.

    `quantize` says how the base model is stored while it samples.
    """
    require_scorable(family, base)
    fast = fast or FastSampling()
    suite = suite_for(family, family.prompt_style(text_encoder), dataset, fast.scoring(settings), observer.note)
    if family.frame_rate:
        observer.note("Scoring compares still images with the first frames of the dataset's clips.")
    side, decoded = suite.prompts[0].width, []
    for image in reference_images(suite, observer) if is_small(side) else ():
        decoded.append(to_image(codec.decode(codec.encode(to_pixels(image.resize((side, side)))[None]))[0]))
    models = key_of(base.digest(observer), quantize, text_encoder.identity, codec.identity)
    models = key_of(models, adapter_digest(fast.lora), float(fast.strength)) if fast.lora else models
    return Scorer(suite, embedder, models, decoded)


def require_checkpoints(result: Path) -> list[Checkpoint]:
    found = checkpoints_of_run(result)
    require(
        bool(found),
        f"{result.stem} has saved no weights in {result.parent} yet, so there is nothing to score. Train it first.",
    )
    return found


class Evaluation:
    """The scores of a run's checkpoints. Like `Comparison`, it has the `prompts` and `total_steps` to be sampled."""

    def __init__(self, result: Path, scorer: Scorer, max_checkpoints: int, observer: Observer = QUIET) -> None:
        """`result` is the path of the run's result, which an unfinished run does not have yet."""
        self.board = Scoreboard.open(scorer, result, run_id(result), ancestors(result))
        found, self.digests = require_checkpoints(result), dict[Path, str]()
        wanted, known = spread(found, max_checkpoints), {one.step for one in self.board.store.history if one.step}
        self.checkpoints = [one for one in found if one in wanted or one.step in known]
        if len(self.checkpoints) < len(found):
            observer.note(
                f"Scoring {len(self.checkpoints)} of the {len(found)} checkpoints. Raise evaluation_max_checkpoints "
                "for more."
            )
        for one in self.checkpoints:
            with self._leaving_out(one.path, observer):
                self.digests[one.path] = open_weights(one.path).digest(observer)

    @contextmanager
    def _leaving_out(self, path: Path, observer: Observer) -> Iterator[None]:
        """A file that is damaged or has diverged keeps no other from being scored."""
        try:
            yield
        except AnimaError as error:
            self.checkpoints = [one for one in self.checkpoints if one.path != path]
            self.board.store.history = [one for one in self.board.store.history if one.path != path]
            if not self.checkpoints:
                raise
            observer.note(f"{path.name} is left out. {error}")

    @property
    def prompts(self) -> list[Prompt]:
        return self.board.scorer.suite.prompts

    @property
    def missing(self) -> list[Path | None]:
        """The checkpoints that `run` will sample, in order. None is the base model."""
        paths = {BASE: None, **{digest: path for path, digest in self.digests.items()}}
        return [path for digest, path in paths.items() if not self.board.samples(digest)]

    @property
    def total_steps(self) -> int:
        return len(self.missing) * sum(prompt.sample_steps for prompt in self.prompts)

    def run(self, sample: Sample, decode: Callable[[Tensor], Tensor], observer: Observer = QUIET) -> Report:
        """Sample what is missing, store each checkpoint's scores as they come, and write the sheet."""
        board = self.board

        def draw(path: Path | None, digest: str) -> None:
            if not board.samples(digest):
                board.add_images(digest, (to_image(decode(latents)[0]) for latents in sample(path, 1)), observer)

        draw(None, BASE)
        for one in self.checkpoints:
            with self._leaving_out(one.path, observer):
                draw(one.path, self.digests[one.path])
            if one in self.checkpoints:
                board.score(one.step, one.path, self.digests[one.path], observer)
        report = board.publish(observer)
        if report is None:
            raise AnimaError(f"The checkpoints of {board.store.result.stem} were deleted while they were scored.")
        return report
