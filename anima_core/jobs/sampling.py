"""Sampling prompts with the models from files."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from ..base.callbacks import QUIET, Observer
from ..base.errors import require
from ..base.files import require_replaceable
from ..base.marks import LATENTS, SAMPLE, marked
from ..data.media.video_output import IMAGE_SUFFIX, VIDEO_SUFFIX, write_sample
from ..pipeline.file_models import FileModels
from ..pipeline.model_files import ModelFiles
from ..pipeline.pipeline import Pipeline
from ..pipeline.prompts import Prompt
from ..sampling.euler import SampleSettings
from ..weights.lazy import Weights
from ..weights.tensor_file import write_weights


def sample_files(
    files: ModelFiles,
    prompts: list[str],
    negative: str,
    size: tuple[int, int],
    settings: SampleSettings,
    *,
    lora: Path | None = None,
    frames: int = 1,
    image: Path | None = None,
) -> tuple[Tensor, Tensor]:
    """Sample one image or clip for each prompt. Returns the normalised latents and their pixels."""
    pipeline = Pipeline(FileModels(files))
    if lora:
        pipeline = pipeline.with_result(lora)
    shared = prompt_for(negative, size, settings, frames, image)
    return sample_batch(pipeline, [replace(shared, prompt=text) for text in prompts])


def prompt_for(
    negative: str, size: tuple[int, int], settings: SampleSettings, frames: int = 1, image: Path | None = None
) -> Prompt:
    """Make a prompt that lacks only its text."""
    require(settings.denoise == 1, "A denoise below 1 needs an image to start from.")
    return Prompt(
        "", negative, *size, settings.seed, settings.steps, settings.cfg, settings.shift, frames, str(image or "")
    )


def sample_batch(pipeline: Pipeline, prompts: Sequence[Prompt], observer: Observer = QUIET) -> tuple[Tensor, Tensor]:
    """Like `sample_files`, for prompts that differ only in their texts."""
    models = pipeline.models
    if prompts[0].image_path:
        takes_image = models.takes_control or models.family.may_take_start_image
        require(takes_image, f"{models.name} takes no start image. Leave --image out.")
    else:
        require(not models.takes_control, f"{models.name} needs an image. Give it as --image.")
    latents = pipeline.sample(prompts, observer, batched=True)
    return torch.cat(latents), torch.stack([models.decoder(item, observer) for item in latents])


def sample_to_file(
    pipeline: Pipeline, prompt: Prompt, out: Path, latents_out: Path | None, observer: Observer = QUIET
) -> None:
    """Check the output paths, sample, and save."""
    family = pipeline.models.family
    is_video = out.suffix.lower() == VIDEO_SUFFIX
    require(is_video or out.suffix.lower() == IMAGE_SUFFIX, f"--out must name a .png file, or an .mp4, not {out}.")
    require(not is_video or bool(family.frame_rate), f"--out must name a .png file, not {out}.")
    frames = prompt.frame_count
    require(frames == 1 or is_video, f"{frames} frames need a video model, and an .mp4 file as --out.")
    require(Path(prompt.image_path).resolve() != out.resolve(), "--out names the start image.")
    if latents_out:
        inputs = [*vars(pipeline.models.files).values(), *(result.path for result in pipeline.results)]
        is_input = latents_out.resolve() in (path.resolve() for path in inputs if isinstance(path, Path))
        require(not is_input, "--save-latents names a model's file.")
        require(latents_out.resolve() != out.resolve(), "--save-latents and --out name the same file.")
        require_replaceable(latents_out, marked(LATENTS))
    require_replaceable(out, marked(SAMPLE))
    latents, pixels = sample_batch(pipeline, [prompt], observer)
    if latents_out:
        write_weights(latents_out, Weights.of({"latents": latents}), {"comment": LATENTS}, overwrite=marked(LATENTS))
    write_sample(out, pixels[0], family.frame_rate, mark=SAMPLE)
