"""The job behind `anima publish`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...base.callbacks import QUIET, Observer
from ...base.errors import require
from ...data.media.images import to_image
from ...evaluation.prompts import sampler_defaults
from ...interop.prompt_file import parse_prompts
from ...interop.run_file import read_run_file
from ...training.checkpoints.saved import result_of
from ...training.run import ModelFiles
from ..sampling import sample_prompts
from .publication import Publication, require_free
from .settings import PublishSettings

_HOW = "Give --model, --text-encoder and --vae to draw the samples, or --no-samples."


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
    """Write the folder `out`, and list its files.

    `prompts` has one on each line. Empty uses four built-in ones, and None draws no samples. `sampling` has fields of
    `Prompt` for all lines, and `models` has fields of `ModelFiles`.
    """
    require_free(out)
    job = Publication(lora, settings or PublishSettings(), observer)
    usual = (
        sampler_defaults(job.family.sampler) | {"negative_prompt": job.family.prompts.negative} | dict(sampling or {})
    )
    if prompts is not None:
        job.choose_prompts(prompts, lambda text: parse_prompts(text, observer.note, usual))
    if not job.prompts:
        return job.write(out, [])
    files = _model_files(lora, models or {}, observer)
    images = [to_image(pixels) for pixels in sample_prompts(files, job.prompts, lora, device, observer)]
    return job.write(out, images, [path.name for path in (files.model, files.text_encoder, files.vae) if path])
