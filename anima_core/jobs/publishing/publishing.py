"""The job behind `anima publish`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...base.callbacks import QUIET, Observer, ignore
from ...base.errors import require
from ...base.files import atomic_folder, sweep
from ...interop.run_file import read_run_file
from ...pipeline.file_models import FileModels
from ...pipeline.model_files import ModelFiles
from ...runs.folder import RunFolder
from ...runs.lora_file import LoraFile
from ..launching import read_run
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
    if not (run := RunFolder.beside(path)):
        output = read_run(path, {}, ignore).settings.output
        run = RunFolder.latest(output.folder, output.name, observer.note)
    lora = LoraFile.recommended(run)
    why = "which its scores recommend" if lora.digest else "its final weights, which have no scores"
    observer.note(f"Of the run {run.name}, this takes {lora.path.name}, {why}.")
    return lora


def _model_files(lora: Path, given: Mapping[str, Path], observer: Observer) -> ModelFiles:
    """Those that are not given are the ones in the run file beside the LoRA."""
    files = ModelFiles()
    run_file = RunFolder.of(lora).run_file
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
    return replace(files, merged=(), remark="")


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
    if prompts is not None:
        job.choose_prompts(prompts, sampling or {})
    opened = FileModels(_model_files(job.lora, models or {}, observer), device, observer) if job.prompts else None
    with atomic_folder(out) as staged:
        job.write(staged, opened)
    if job.licensing.still_to_add:
        observer.note(job.licensing.still_to_add)
    return sorted(path for path in out.rglob("*") if path.is_file())
