"""Scoring a run's checkpoints, and recommending one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from PIL import Image

from ..base.callbacks import QUIET, Observer, StepCounter
from ..base.errors import AnimaError, require, require_choice
from ..base.hashing import key_of
from ..base.messages import say
from ..base.subjects import SUBJECT_KINDS
from ..data.media.images import to_image, to_pixels
from ..data.sources.dataset import Dataset
from ..evaluation.scoring.embedding import Embedder, Features, is_small, load_embedder
from ..evaluation.scoring.likeness import likeness_of
from ..evaluation.scoring.probes import suite_for
from ..evaluation.scoring.report import Report, Scored
from ..evaluation.scoring.scorer import Scoreboard, Scorer, reference_images
from ..evaluation.scoring.scores import Round, lead
from ..evaluation.scoring.store import BASE
from ..evaluation.settings import EvaluationSettings, FastSampling
from ..methods.lora.files import adapter_digest, is_scalable, save_rescaled
from ..pipeline.models import Models
from ..pipeline.pipeline import Pipeline
from ..runs.files import metadata_of, rescaled_path
from ..runs.folder import Checkpoint, RunFolder, spread
from ..runs.lora_file import LoraFile
from ..training.run import Run
from ..weights.tensor_file import open_weights
from .caching import open_models, scan_run
from .captioners import tagger_for
from .download import download_embedder

_WEAKER = 0.8
_STRONGER = 1.2
_FEW_FAULTS = 0.75


def embedder_for(settings: EvaluationSettings, observer: Observer = QUIET) -> Embedder:
    """Load the image encoder, which is downloaded on first use."""
    return load_embedder(settings.encoder or download_embedder(observer))


def likeness(
    kind: str,
    dataset: Sequence[Image.Image],
    base: Sequence[Image.Image],
    candidates: Sequence[Image.Image],
    encoder: Path | None = None,
) -> list[float]:
    """Score how much each candidate is of the dataset's character, style or concept: about 0 for no, and 1 for yes.

    `base` is what the base model drew for the dataset's captions. `encoder` is that of `EvaluationSettings`.
    """
    require_choice("The kind", kind, SUBJECT_KINDS)
    require(bool(dataset), "The dataset has no image to compare with.")
    embedder = embedder_for(EvaluationSettings(encoder=encoder))
    side = max(max(image.size) for image in dataset)
    features = Features.joined(embedder.embed(image, side) for image in (*dataset, *base, *candidates))
    rows = iter(range(len(features.content)))
    parts = (features.at(list(islice(rows, len(images)))) for images in (dataset, base, candidates))
    return likeness_of(kind, *parts).tolist()


def require_scorable(models: Models) -> None:
    require(
        not models.takes_control,
        f"{models.name} starts from an image, which would decide its likeness, so its checkpoints cannot be scored. "
        "Compare them by eye.",
    )


def scorer_for(
    models: Models,
    dataset: Dataset,
    settings: EvaluationSettings,
    fast: FastSampling,
    quantize: str,
    observer: Observer = QUIET,
) -> Scorer:
    """Choose the prompts. `quantize` says how the model is stored while it samples. The scorer keeps no model."""
    require_scorable(models)
    embedder = embedder_for(settings, observer)
    family = models.family
    encoder = models.text_encoder()
    suite = suite_for(family, models.profile, dataset, fast.scoring(settings), observer.note)
    if family.frame_rate:
        observer.note("Scoring compares still images with the first frames of the dataset's clips.")
    side = suite.prompts[0].width
    references = reference_images(suite, observer) if is_small(side) else ()
    decoded = [to_image(models.decoder.round_trip(to_pixels(image.resize((side, side))))) for image in references]
    key = key_of(models.digest(observer), quantize, encoder.identity, models.decoder.codec.identity)
    if fast.lora:
        key = key_of(key, adapter_digest(fast.lora), float(fast.strength))
    return Scorer(suite, embedder, key, decoded, tagger_for(models, observer) if settings.use_tagger else None)


def _chosen(found: list[Checkpoint], board: Scoreboard, most: int, observer: Observer) -> list[Checkpoint]:
    """Those that have scores count besides."""
    wanted = spread(found, most)
    known = {scored.step for scored in board.store.history if scored.step}
    chosen = [one for one in found if one in wanted or one.step in known]
    if len(chosen) < len(found):
        observer.note(
            say(
                "Scoring {count} of the {found} checkpoints. Raise evaluation_max_checkpoints for more.",
                count=len(chosen),
                found=len(found),
            )
        )
    return chosen


@dataclass
class _Drawing:
    """Draws what a scoreboard lacks."""

    board: Scoreboard
    pipeline: Pipeline
    observer: Observer

    def begin(self, stage: str, wanted: Iterable[tuple[str, int | None]]) -> None:
        """Start a progress bar, for the digests of some weights with their rounds."""
        probes = [probe for digest, rounds in wanted for probe in self.board.missing(digest, rounds)]
        self.counter = StepCounter(self.observer, stage, sum(probe.prompt.sample_steps for probe in probes))

    def draw(self, digest: str, path: Path | None = None, rounds: int | None = None, strength: float = 1.0) -> None:
        if prompts := [probe.prompt for probe in self.board.missing(digest, rounds)]:
            self.counter.detail = path.name if path else say("the base model")
            pipeline = self.pipeline.with_result(path, strength) if path else self.pipeline
            self.board.add_images(digest, map(to_image, pipeline.draw(prompts, self.counter)), self.observer)

    def finish(self, contenders: Sequence[Scored]) -> None:
        self.begin(say("Scoring the closest checkpoints"), [(one.digest, None) for one in contenders])
        for one in contenders:
            self.draw(one.digest, one.path)
            self.board.score(one.step, one.path, one.digest, self.observer)

    def try_strength(self, best: Scored) -> None:
        """Draw the best checkpoint weaker if it has faults, and otherwise stronger. Save it so if that is better."""
        if not (best.step and is_scalable(best.path)):
            return
        strength = _WEAKER if Round.mean(best.scores.rounds).kept < _FEW_FAULTS else _STRONGER
        key = key_of(best.digest, strength)
        self.begin(say("Trying a strength of {strength:g}", strength=strength), [(key, None)])
        self.draw(key, best.path, strength=strength)
        if lead(self.board.measured(key, self.observer), best.scores) > 1:
            wanted = rescaled_path(self.board.store.result, best.step, strength)
            path = save_rescaled(best.path, strength, wanted)
            digest = open_weights(path).digest()
            self.board.copy_samples(key, digest, self.observer)
            self.board.score(best.step, path, digest, self.observer, strength)


def evaluate(
    run: RunFolder,
    pipeline: Pipeline,
    dataset: Dataset,
    settings: EvaluationSettings,
    fast: FastSampling,
    observer: Observer = QUIET,
) -> tuple[Report, Scoreboard]:
    """Sample what is not stored yet, store each checkpoint's scores as they come, and write the sheet."""
    models = pipeline.models
    found = run.require_checkpoints()
    for checkpoint in found:
        if metadata_of(checkpoint.path):  # a damaged one is left out below
            LoraFile(checkpoint.path).require_likeness()
    with models.encoding(pipeline.options.limit):
        scorer = scorer_for(models, dataset, settings, fast, pipeline.options.quantize, observer)
        models.encode_prompts(scorer.suite.prompts)
    board = Scoreboard.open(scorer, run.result, run.id, run.ancestors)
    checkpoints = _chosen(found, board, settings.max_checkpoints, observer)
    digests: dict[Checkpoint, str] = {}
    left_out = []

    @contextmanager
    def leaving_out(checkpoint: Checkpoint) -> Iterator[None]:
        """A file that is damaged or has diverged keeps no other from being scored."""
        try:
            yield
        except AnimaError as error:
            left_out.append(checkpoint)
            board.store.history = [scored for scored in board.store.history if scored.path != checkpoint.path]
            if len(left_out) == len(checkpoints):
                raise
            observer.note(say("{name} is left out. {error}", name=checkpoint.path.name, error=error))

    for checkpoint in checkpoints:
        with leaving_out(checkpoint):
            digests[checkpoint] = open_weights(checkpoint.path).digest(observer)
    if fast.lora:
        pipeline = pipeline.with_result(fast.lora, fast.strength, "text_encoder=0")
    drawing = _Drawing(board, pipeline, observer)
    screening = settings.screening_images
    drawing.begin(say("Scoring"), [(BASE, None), *((digest, screening) for digest in set(digests.values()))])
    drawing.draw(BASE)
    for checkpoint, digest in digests.items():
        with leaving_out(checkpoint):
            drawing.draw(digest, checkpoint.path, screening)
        if checkpoint not in left_out:
            board.score(checkpoint.step, checkpoint.path, digest, observer)
    if screening and (report := board.store.report()):
        drawing.finish(report.contenders(screening))
    if settings.choose_strength and (report := board.store.report()) and report.has_learned and not report.rescaled:
        drawing.try_strength(report.best)
    report = board.publish(observer)
    if report is None:
        raise AnimaError(f"The checkpoints of {run.name} were deleted while they were scored.")
    return report, board


def evaluate_run(run: Run, observer: Observer = QUIET, result: Path | None = None) -> Report:
    """Score a run's checkpoints by `run.settings.evaluation`, with the models from the files that it names.

    `result` says which run is meant, such as `Trained.path`. By default it is the latest under the run's name.
    """
    settings = run.settings
    output = settings.output
    folder = RunFolder(result.absolute()) if result else RunFolder.latest(output.folder, output.name, observer.note)
    folder.require_checkpoints()
    models = open_models(run, observer)
    dataset = scan_run(run, models.family, observer)
    pipeline = Pipeline(models, settings.load_options)
    return evaluate(folder, pipeline, dataset, settings.evaluation, settings.fast_sampling, observer)[0]
