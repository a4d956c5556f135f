"""The automatic job: from a folder of images to a chosen LoRA and its zip."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...base.callbacks import QUIET, Observer, ignore
from ...base.errors import AnimaError, duration_of, require
from ...base.messages import joined, say
from ...base.notes import Kind, as_note
from ...base.subjects import CHARACTER
from ...data.sources.dataset import Dataset
from ...evaluation.scoring.probes import suite_for
from ...evaluation.scoring.report import CONTENDERS, Report
from ...pipeline.models import Models
from ...pipeline.pipeline import Pipeline
from ...runs.folder import RunFolder
from ...runs.lora_file import LoraFile
from ...training.callbacks.base import Callback, CallbackList, with_observer
from ...training.run import Run
from ...training.settings import TrainSettings
from ..caching import scan_run
from ..curating import review
from ..evaluating import embedder_for, evaluate
from ..publishing.archive import write_archive
from ..publishing.publication import Publication, can_draw_samples
from ..publishing.settings import PublishSettings
from ..subjects import differing_folders
from ..training import train
from .captioning import caption_missing
from .correcting import EXTENSION, MAX_RESTARTS, may_correct, train_and_correct
from .curating import left_to_the_user
from .planning import plan_run
from .request import Places, Request

CAPTION, TRAIN, CHOOSE, PACK = STAGES = "caption", "train", "choose", "pack"
SAMPLE_STEPS = 20


@dataclass(frozen=True)
class AutoResult:
    run: RunFolder
    report: Report
    zip: Path | None
    """None if it has learned nothing."""
    notes: Sequence[str]

    @property
    def lora(self) -> LoraFile:
        return LoraFile(self.report.recommended, self.report.best.digest)

    def as_json(self) -> dict[str, Any]:
        return {
            "lora": str(self.lora.path),
            "zip": self.zip and str(self.zip),
            "run_file": str(self.run.run_file),
            **self.report.as_json(),
            "notes": list(self.notes),
        }


class _Narrator(CallbackList):
    """Says each note once, leaves out how single runs end, and announces the whole job's time."""

    def __init__(self, observer: Observer) -> None:
        super().__init__(with_observer(observer, ()))
        self.notes: list[str] = []
        self.later_work = 0
        self.budget = ""
        self._has_announced = False

    def note(self, message: str) -> None:
        if message not in self.notes and as_note(message).kind is not Kind.RUN_ENDING:
            self.notes.append(message)
            super().note(message)

    def work_after(self) -> int:
        return self.later_work

    def on_time_left(self, seconds: float) -> None:
        super().on_time_left(seconds)
        if not self._has_announced:
            self._has_announced = True
            self.note(
                say(
                    "From here, the whole job takes about {time} on this machine.{budget}",
                    time=duration_of(seconds),
                    budget=self.budget,
                )
            )


def work_after_training(run: Run, models: Models, dataset: Dataset) -> int:
    """The `Prompt.work` of the contenders' further images, of another strength's, and of the published samples."""
    settings = run.settings
    evaluation = settings.fast_sampling.scoring(settings.evaluation)
    suite = suite_for(models.family, models.profile, dataset, evaluation, ignore)
    images = CONTENDERS * (len(suite.probes) - suite.size(evaluation.screening_images))
    images += len(suite.probes) if evaluation.choose_strength else 0
    width, height = dataset.sources[0].buckets.resolution
    samples = max(len(models.profile.samples), len(suite.triggers))
    return images * suite.prompts[0].work + samples * 2 * SAMPLE_STEPS * width * height


def _pack(result: AutoResult, request: Request, models: Models, places: Places, observer: Observer) -> Path:
    job = Publication(result.lora, PublishSettings(name=request.name, force=request.force), observer)
    if can_draw_samples(models):
        cfg = models.profile.cfg or models.family.sampler.usual.cfg
        job.choose_prompts("", {"sample_steps": SAMPLE_STEPS, "scale": cfg}, models.profile)
    else:
        observer.note(say("The zip has no samples, because others could not draw them again with this changed model."))
    archive = write_archive(job, places.zips, models)
    if job.licensing.still_to_add:
        observer.note(job.licensing.still_to_add)
    return archive


def _require_one_subject(request: Request, found: Dataset, run: Run, observer: Observer) -> None:
    is_asked = request.kind == CHARACTER and not request.one_subject and "dataset_config" not in request.keys
    if is_asked and (names := differing_folders(found.items, run.settings.evaluation.encoder, observer)):
        raise AnimaError(
            say(
                "The subfolders {names} seem to show different subjects. Do you want one LoRA for each "
                "subfolder? Then use the option each, and no trigger word. If they are one character's "
                "outfits, use the option one_subject. On the command line those are --each and --one-subject.",
                names=joined(say(" and "), names),
            )
        )


def prepare(request: Request, models: Models, places: Places, observer: Observer) -> tuple[Run, Dataset] | None:
    """Caption the images, and plan the run. It returns None where it has stopped for the captions to be reviewed."""
    require(not request.each, "One LoRA for each subfolder is made by for_each_subfolder.")
    run = plan_run(request, models, places, None, ignore)
    found = scan_run(run, models.family, observer, places.may_read)
    embedder_for(run.settings.evaluation, observer)  # what cannot be had is refused before any slow work
    _require_one_subject(request, found, run, observer)
    if caption_missing(request, found, models, places, observer).written:
        if request.review:
            return None
        found = scan_run(run, models.family, observer, places.may_read)
    run = plan_run(request, models, places, found, observer.note)
    dataset = scan_run(run, models.family, observer, places.may_read)
    reviewed = review(dataset, request.kind, places.cache, observer, run.settings.evaluation.encoder)
    for line in (*dataset.warnings(), *left_to_the_user(reviewed)):
        observer.note(line)
    return run, dataset


def auto_lora(
    request: Request,
    models: Models,
    places: Places,
    observer: Observer = QUIET,
    *,
    origin: Mapping[str, Any] | None = None,
    resume: str = "",
) -> AutoResult | None:
    """Caption, train, choose and pack. Started again, it does only what is left.

    It returns None where it has stopped for the captions to be reviewed. `origin` and `resume` are those of `train`.
    """
    narrator = _Narrator(observer)
    narrator.on_stage(CAPTION)
    if not (prepared := prepare(request, models, places, narrator)):
        return None
    run, dataset = prepared
    settings = run.settings
    narrator.later_work = work_after_training(run, models, dataset)
    if may_correct(settings):
        narrator.budget = say(
            " If its scores call for it, it starts again at another rate, {max_restarts} times at most, "
            "or trains up to {extension:.0%} longer.",
            max_restarts=MAX_RESTARTS,
            extension=EXTENSION,
        )

    def train_once(own: TrainSettings, watch: Callback) -> RunFolder:
        narrator.on_stage(TRAIN)
        given: dict[str, Any] = {"data": dataset, "callbacks": [watch], "origin": origin, "resume": resume}
        return RunFolder(train(replace(run, settings=own), models, narrator, **given).path)

    chosen = train_and_correct(settings, models.profile, train_once, narrator.note)
    chosen.mark_latest()

    narrator.on_stage(CHOOSE)
    pipeline = Pipeline(models, settings.load_options)
    report, _ = evaluate(chosen, pipeline, dataset, settings.evaluation, settings.fast_sampling, narrator)
    narrator.on_scores(report.best.step, report)
    result = AutoResult(chosen, report, None, narrator.notes)
    if not (report.has_learned or request.force):
        return result

    narrator.on_stage(PACK)
    return replace(result, zip=_pack(result, request, models, places, narrator))
