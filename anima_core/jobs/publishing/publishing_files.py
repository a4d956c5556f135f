"""The job behind `anima publish`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

from ...base.callbacks import QUIET, Observer
from ...base.errors import require
from ...base.files import atomic_folder, sweep
from ...data.media.images import to_image
from ...evaluation.prompts import sampler_defaults
from ...interop.prompt_file import parse_prompts
from ...interop.run_file import read_run_file
from ...training.checkpoints.run_record import RECORD_SUFFIX
from ...training.checkpoints.saved import result_of
from ...training.run import ModelFiles
from ..evaluating_files import result_beside, result_of_run
from ..launching import read_run
from ..sampling import sample_prompts
from .choosing import LoraFile, recommended_file
from .publication import Publication
from .settings import PublishSettings

_HOW = "Give --model, --text-encoder and --vae to draw the samples, or --no-samples."


def _require_free(folder: Path) -> None:
    sweep(folder)
    is_free = not os.path.lexists(folder) or (folder.is_dir() and not any(folder.iterdir()))
    require(is_free, f"{folder} exists already, and is not an empty folder. Choose another name, or delete it.")


def _lora_file(path: Path, observer: Observer) -> LoraFile:
    """A run file stands for the file that its run recommends."""
    if path.suffix.lower() not in (".toml", ".json"):
        return LoraFile(path)
    if path.name.endswith(RECORD_SUFFIX):
        path = path.with_suffix(".toml")
    result = result_beside(path) or result_of_run(read_run(path, {}, lambda note: None), observer.note)
    lora = recommended_file(result)
    why = "which its scores recommend" if lora.digest else "its final weights, which have no scores"
    observer.note(f"Of the run {result.stem}, this takes {lora.path.name}, {why}.")
    return lora


def _model_files(lora: Path, given: Mapping[str, Path], observer: Observer) -> ModelFiles:
    """Those that are not given are the ones in the run file beside the LoRA."""
    files, run_file = ModelFiles(), result_of(lora).with_suffix(".run.toml")
    if not given.keys() >= {"model", "text_encoder", "vae"}:
        require(run_file.is_file(), f"{lora.name} has no {run_file.name} beside it to name its models. {_HOW}")
        files = read_run_file(run_file, lambda note: None).files
    files = replace(files, text_quantization=None, **given)  # type: ignore[arg-type]
    for path in (files.model, files.text_encoder, files.vae):
        require(bool(path and path.exists()), f"{path or 'A model of that run'} is not on this machine. {_HOW}")
    if files.merged or files.remark:
        observer.note("It was trained on a model with other LoRAs merged in. The samples are drawn without those.")
    if files.llm_adapter or any(path and path.is_dir() for path in (files.text_encoder, files.vae)):
        observer.note("ComfyUI's stock loaders take each model as one file. Choose those in the samples' workflow.")
    return files


def publish_lora(
    lora: Path,
    out: Path,
    settings: PublishSettings | None = None,
    prompts: str | None = "",
    sampling: Mapping[str, Any] | None = None,
    models: Mapping[str, Path] | None = None,
    device: str = "auto",
    observer: Observer = QUIET,
) -> list[Path]:
    """Write the folder `out`, and list its files. `lora` is a LoRA, or a run file.

    `prompts` has one on each line. Empty uses four built-in ones, and None draws no samples. `sampling` has fields of
    `Prompt` for all lines, and `models` has fields of `ModelFiles`.
    """
    _require_free(out)
    job = Publication(_lora_file(lora, observer), settings or PublishSettings(), observer)
    usual = sampler_defaults(job.family.sampler) | {"negative_prompt": job.family.prompts.negative}
    usual |= sampling or {}
    if prompts is not None:
        job.choose_prompts(prompts, lambda text: parse_prompts(text, observer.note, usual))
    files = _model_files(job.lora, models or {}, observer) if job.prompts else ModelFiles()

    def draw(path: Path, strength: float) -> list[Image.Image]:
        return [to_image(pixels) for pixels in sample_prompts(files, job.prompts, path, device, observer, strength)]

    with atomic_folder(out) as staged:
        job.write(staged, draw, [path for path in (files.model, files.text_encoder, files.vae) if path])
    if job.licensing.still_to_add:
        observer.note(job.licensing.still_to_add)
    return sorted(path for path in out.rglob("*") if path.is_file())
