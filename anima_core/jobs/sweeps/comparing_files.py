"""Comparing runs from files on disk, as `anima compare` does. One model is in memory at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from ...base.callbacks import QUIET, Observer
from ...base.errors import AnimaError, require
from ...data.sources.dataset import Dataset
from ...data.sources.scan import scan
from ...evaluation.preview_prompts import control_key, encode_controls
from ...evaluation.prompts import Prompt
from ...evaluation.scoring.report import Report
from ...evaluation.settings import EvaluationSettings
from ...evaluation.table import Table
from ...families import open_model
from ...families.generate import empty_latents, generate
from ...methods.lora.files import fitted, open_adapter
from ...methods.lora.keys import AdapterFile
from ...methods.lora.settings import LoraSettings
from ...methods.lora.strengths import Strengths
from ...runtime.devices import pick_device
from ...runtime.memory import claimed
from ...runtime.precision import compute_dtype
from ...sampling.euler import SampleSettings
from ...training.callbacks.previews import encode_prompts
from ...training.checkpoints.saved import result_of
from ...training.memory.settings import MemorySettings
from ...training.run import Run
from ...training.settings import TrainSettings
from ...weights.tensor_file import SUFFIX
from ..caching import open_run_model
from ..encoders import load_codec, load_control_encoder, load_text_encoder, needed, release
from ..evaluating_files import evaluate_run, result_beside, result_of_run
from ..launching import read_run
from ..runs import decoder_of, open_merged
from ..sampling import sampling_model
from .comparing import ComparedRun, NotingOnce, RunComparison, finished_rows
from .names import comparison_name


@dataclass(frozen=True)
class FileStudio:
    observer: Observer

    def score(self, compared: ComparedRun, dataset: Dataset, settings: EvaluationSettings) -> Report:
        assert compared.run
        run = replace(
            compared.run, sources=dataset.sources, settings=replace(compared.run.settings, evaluation=settings)
        )
        return evaluate_run(run, self.observer, compared.row.path)

    def draw(
        self, compared: ComparedRun, weights: Path | None, prompts: Sequence[Prompt], dataset: Dataset | None
    ) -> Iterator[Tensor]:
        assert compared.run
        run, observer, files, file = compared.run, self.observer, compared.run.files, AdapterFile("", {})
        is_plain = not (run.settings.lllite or files.high_noise_model)
        require(is_plain, "A run of a ControlNet-LLLite or of two experts has only its previews to compare.")
        memory, device = run.settings.memory, pick_device(run.device)
        family, base, skeleton = open_merged(run, observer.note)
        if weights and run.settings.lora:
            file = fitted(open_adapter(weights, family, skeleton), family, skeleton, observer.note, 0)
        elif weights:
            base = open_model(weights, files.llm_adapter)[1]
        with claimed(device, memory.limit):
            codec = load_codec(needed(files.vae, "vae"), device, run.vae_chunk_size, space=family.latent_space)
            control = load_control_encoder(family, files, family.takes_control(skeleton), codec, device, observer)
            controls = encode_controls(prompts, dataset, control, observer.note) if dataset else {}
            adapters = [(open_adapter(path, family), Strengths(value)) for path, value in files.merged]
            texts = encode_prompts(
                prompts, load_text_encoder(family, files, [*adapters, (file, Strengths())], device, observer)
            )
            decode = decoder_of(codec)
            del control
            release()
            starts = [empty_latents(family, p.width, p.height, frames=p.frame_count) for p in prompts]
            largest, dtype, latents = max(starts, key=Tensor.numel), compute_dtype(memory.precision, device), []
            options = memory.attention, memory.quantize
            with sampling_model(
                family, base, [(file, Strengths())], largest, device, dtype, observer, *options
            ) as model:
                for p, start in zip(prompts, starts, strict=True):
                    settings = SampleSettings(p.sample_steps, p.scale, p.flow_shift, seed=p.seed)
                    both, own = ([texts[p.prompt]], [texts[p.negative_prompt]]), controls.get(control_key(p))
                    latents.append(
                        generate(family, model, *both, start, settings, dtype, observer, controls=[own] if own else [])
                    )
            del model
            release()
            yield from (decode(one)[0] for one in latents)


def compare_trained_runs(name: str, stem: Path, compared_runs: Sequence[ComparedRun], observer: Observer) -> Table:
    """The first run's settings say how all are scored, and its previews' prompts are the grid's."""
    first, observer = compared_runs[0].run, NotingOnce(observer)
    assert first
    family, settings, studio = open_run_model(first.files)[0], first.settings, FileStudio(observer)
    return RunComparison(
        name, compared_runs, family, settings.evaluation, settings.previews.prompts, studio, observer
    ).run(stem)


def _found(path: Path, flags: Mapping[str, Any], note: Callable[[str], None]) -> tuple[Path, Run | None]:
    """Find a run's result, and read its run file if it has one."""
    require(path.is_file(), f"{path} is no file. Name a run's {SUFFIX} file, or its run file.")
    if path.suffix.lower() == SUFFIX:
        file = (result := result_of(path.absolute())).with_suffix(".run.toml")
        return result, read_run(file, flags, note) if file.is_file() else None
    run = read_run(path, flags, note)
    return result_beside(path) or result_of_run(run).absolute(), run


def _as_holding(run: Run, result: Path) -> Run:
    """Lend a run's models and dataset to a file that has no run file, and may be of the other kind."""
    try:
        open_model(result, run.files.llm_adapter)
        lora = None
    except AnimaError:
        lora = LoraSettings()
    kept = {name: getattr(run.settings, name) for name in ("previews", "evaluation")}
    memory = run.settings.memory if bool(lora) == bool(run.settings.lora) else MemorySettings()
    return replace(run, settings=TrainSettings(lora=lora, memory=memory, **kept))


def compare_runs(
    paths: Sequence[Path],
    observer: Observer = QUIET,
    flags: Mapping[str, Any] | None = None,
    folder: Path | None = None,
) -> Table:
    """Compare finished runs, named by their results or their run files, and save the table and the grid in `folder`.

    `flags` override the run files' keys, as for a dataset that has moved. A result without one takes the first's.
    """
    observer = NotingOnce(observer)
    found = [_found(Path(path), flags or {}, observer.note) for path in paths]
    results = [result for result, _ in found]
    rows, name = finished_rows(results), comparison_name(results)
    first = next((run for _, run in found if run), None) or (flags and read_run(None, flags, observer.note))
    if not first:
        raise AnimaError(
            f"None of these has a run file beside it, such as {results[0].stem}.run.toml, to name the models and the "
            "dataset. Give them as flags: --pretrained_model_name_or_path, --qwen3, --vae and --train_data_dir."
        )
    frame_step = open_run_model(first.files)[0].latent_space.time_factor

    def dataset_of(run: Run) -> Dataset | None:
        try:
            dataset = scan(run.sources, observer, run.cache_folder, frame_step=frame_step)
            dataset.require_items()
        except AnimaError as error:
            observer.note(f"{error} If the images have moved, name a new dataset file with --dataset_config.")
            return None
        return dataset

    runs = [run or _as_holding(first, result) for result, run in found]
    datasets = {sources: dataset_of(run) for sources, run in {run.sources: run for run in runs}.items()}
    compared_runs = [ComparedRun(row, datasets[run.sources], run) for row, run in zip(rows, runs, strict=True)]
    return compare_trained_runs(name, (folder or results[0].parent) / name, compared_runs, observer)
