"""Scoring a run's checkpoints, and recommending one."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..base.callbacks import QUIET, Observer, StepCounter
from ..base.errors import AnimaError, require
from ..base.hashing import key_of
from ..data.media.images import to_image, to_pixels
from ..data.sources.dataset import Dataset
from ..evaluation.scoring.embedding import Embedder, is_small, load_embedder
from ..evaluation.scoring.probes import suite_for
from ..evaluation.scoring.report import Report
from ..evaluation.scoring.scorer import Scoreboard, Scorer, reference_images
from ..evaluation.scoring.store import BASE
from ..evaluation.settings import EvaluationSettings, FastSampling
from ..methods.lora.files import adapter_digest
from ..pipeline.models import Models
from ..pipeline.pipeline import Pipeline
from ..runs.files import metadata_of
from ..runs.folder import Checkpoint, RunFolder, spread
from ..runs.lora_file import LoraFile
from ..training.run import Run
from ..weights.tensor_file import open_weights
from .caching import open_models, scan_run
from .download import download_embedder


def embedder_for(settings: EvaluationSettings, observer: Observer = QUIET) -> Embedder:
    """Load the image encoder, which is downloaded on first use."""
    return load_embedder(settings.encoder or download_embedder(observer))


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
    suite = suite_for(family, family.prompt_style(encoder), dataset, fast.scoring(settings), observer.note)
    if family.frame_rate:
        observer.note("Scoring compares still images with the first frames of the dataset's clips.")
    side = suite.prompts[0].width
    references = reference_images(suite, observer) if is_small(side) else ()
    decoded = [to_image(models.decoder.round_trip(to_pixels(image.resize((side, side))))) for image in references]
    key = key_of(models.digest(observer), quantize, encoder.identity, models.decoder.codec.identity)
    if fast.lora:
        key = key_of(key, adapter_digest(fast.lora), float(fast.strength))
    return Scorer(suite, embedder, key, decoded)


def _chosen(found: list[Checkpoint], board: Scoreboard, most: int, observer: Observer) -> list[Checkpoint]:
    """Those that have scores count besides."""
    wanted = spread(found, most)
    known = {scored.step for scored in board.store.history if scored.step}
    chosen = [one for one in found if one in wanted or one.step in known]
    if len(chosen) < len(found):
        observer.note(
            f"Scoring {len(chosen)} of the {len(found)} checkpoints. Raise evaluation_max_checkpoints for more."
        )
    return chosen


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
            observer.note(f"{checkpoint.path.name} is left out. {error}")

    for checkpoint in checkpoints:
        with leaving_out(checkpoint):
            digests[checkpoint] = open_weights(checkpoint.path).digest(observer)
    missing = [digest for digest in {BASE, *digests.values()} if not board.samples(digest)]
    prompts = scorer.suite.prompts
    counter = StepCounter(observer, "Scoring", len(missing) * sum(prompt.sample_steps for prompt in prompts))
    if fast.lora:
        pipeline = pipeline.with_result(fast.lora, fast.strength, "text_encoder=0")

    def draw(own: Pipeline, digest: str, name: str) -> None:
        if not board.samples(digest):
            counter.detail = name
            board.add_images(digest, map(to_image, own.draw(prompts, counter)), observer)

    draw(pipeline, BASE, "the base model")
    for checkpoint, digest in digests.items():
        with leaving_out(checkpoint):
            draw(pipeline.with_result(checkpoint.path), digest, checkpoint.path.name)
        if checkpoint not in left_out:
            board.score(checkpoint.step, checkpoint.path, digest, observer)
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
