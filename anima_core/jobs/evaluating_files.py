"""Scoring a `Run` from files on disk, as `anima evaluate` does."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from ..base.callbacks import QUIET, Observer
from ..base.encoders import EncodedText
from ..base.errors import require
from ..evaluation.scoring.report import Report
from ..families import open_model
from ..families.contract import Family
from ..families.generate import empty_latents
from ..methods.lora.files import fitted, open_adapter
from ..methods.lora.keys import AdapterFile
from ..methods.lora.strengths import Strengths
from ..runtime.devices import pick_device
from ..runtime.memory import claimed
from ..runtime.precision import compute_dtype
from ..training.callbacks.preview_lora import applied, open_preview_lora
from ..training.callbacks.previews import encode_prompts
from ..training.checkpoints.run_record import record_of
from ..training.checkpoints.saved import runs_named
from ..training.run import Run
from ..weights.lazy import Weights
from ..weights.tensor_file import SUFFIX
from .caching import load_encoders
from .encoders import load_text_encoder, release
from .evaluating import Evaluation, embedder_for, require_checkpoints, require_likeness, require_scorable, scorer_for
from .runs import decoder_of, open_merged
from .sampling import generate_each, sampling_model


def result_of_run(run: Run, note: Callable[[str], None] = QUIET.note) -> Path:
    """Find the result's path of the run that was last trained under this run's name."""
    output = run.settings.output
    results = runs_named(output.folder, output.name) or [output.folder / f"{output.name}{SUFFIX}"]
    if len(results) > 1:
        note(
            f"Of the {len(results)} runs named {output.name}, this is the latest: {results[-1].stem}. For another, "
            "name the .run.toml beside it."
        )
    return results[-1]


def result_beside(run_file: Path) -> Path | None:
    """Find the result that a run wrote this run file for. Its output_name may also be that of other runs."""
    match = re.fullmatch(r"(.+)\.run(\.[0-9]+)?\.toml", run_file.name)
    result = run_file.absolute().with_name(f"{match[1]}{SUFFIX}") if match else None
    return result if result and record_of(result) else None


class _Counting:
    """An observer that shows all images on one bar."""

    def __init__(self, observer: Observer, total: int) -> None:
        self.note, self.should_stop, self.observer = observer.note, observer.should_stop, observer
        self.done, self.total, self.detail = 0, total, ""

    def progress(self, stage: str, done: int, total: int, detail: str = "") -> None:
        if stage == "Sampling":
            self.done += 1
            self.observer.progress("Scoring", self.done, self.total, self.detail)


@dataclass
class _Sampler:
    run: Run
    family: Family[Any]
    base: Weights
    evaluation: Evaluation
    texts: Mapping[str, EncodedText]
    observer: _Counting

    def __call__(self, checkpoint: Path | None, strength: float) -> list[Tensor]:
        family, base, observer, memory = self.family, self.base, self.observer, self.run.settings.memory
        file, device, prompts = AdapterFile("", {}), pick_device(self.run.device), self.evaluation.prompts
        skeleton = family.skeleton(base)
        if checkpoint and self.run.settings.lora:
            file = fitted(open_adapter(checkpoint, family, skeleton), family, skeleton, observer.note, 0)
        elif checkpoint:
            base = open_model(checkpoint, self.run.files.llm_adapter)[1]
        texts, fast = self.texts, open_preview_lora(self.run.settings.fast_sampling, family, skeleton, QUIET.note)
        if file.text_layers:
            adapters = [(open_adapter(path, family), Strengths(value)) for path, value in self.run.files.merged]
            adapters.append((file, Strengths(strength)))
            texts = encode_prompts(prompts, load_text_encoder(family, self.run.files, adapters, device, observer))
            release()
        observer.detail = checkpoint.name if checkpoint else "the base model"
        start, dtype = (
            empty_latents(family, prompts[0].width, prompts[0].height),
            compute_dtype(memory.precision, device),
        )
        options = {"attention": memory.attention, "quantize": memory.quantize}
        with (
            sampling_model(
                family, base, [(file, Strengths(strength))], start, device, dtype, observer, **options
            ) as model,
            applied(fast, model, device, dtype),
        ):
            results = generate_each(family, model, prompts, texts, dtype, observer)
        del model
        release()
        return results


def evaluate_run(run: Run, observer: Observer = QUIET, result: Path | None = None) -> Report:
    """Score a run's checkpoints by `run.settings.evaluation`, and recommend one. Stored scores are reused.

    `result` says which run is meant, such as `Trained.path`. By default it is the latest under the run's name.
    """
    result, settings = result or result_of_run(run, observer.note), run.settings
    result = result.absolute()
    require_likeness(settings)
    require(not run.files.high_noise_model, "A run of two experts is scored while it trains: evaluate_during_training.")
    require_checkpoints(result)
    family, base, _ = open_merged(run, observer.note)
    require_scorable(family, base)
    embedder = embedder_for(settings.evaluation, observer)
    with claimed(pick_device(run.device), settings.memory.limit):
        dataset, (text, codec, _) = load_encoders(run, family, False, observer)
        drawn_with = settings.memory.quantize, settings.fast_sampling
        scorer = scorer_for(family, base, dataset, settings.evaluation, embedder, text, codec, observer, *drawn_with)
        evaluation = Evaluation(result, scorer, settings.evaluation.max_checkpoints, observer)
        texts, decode = encode_prompts(evaluation.prompts if evaluation.missing else [], text), decoder_of(codec)
        del text
        release()
        sampler = _Sampler(run, family, base, evaluation, texts, _Counting(observer, evaluation.total_steps))
        return evaluation.run(sampler, decode, observer)
