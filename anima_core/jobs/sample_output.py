"""The job behind `anima sample`: one prompt to an image or video file."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..base.errors import require
from ..base.files import require_replaceable
from ..base.marks import LATENTS, SAMPLE, marked
from ..data.media.video_output import IMAGE_SUFFIX, VIDEO_SUFFIX, write_sample
from ..families import open_model
from ..training.run import ModelFiles
from ..weights.lazy import Weights
from ..weights.tensor_file import write_weights
from .encoders import needed
from .sampling import sample_files


def sample_to_file(
    files: ModelFiles, prompt: str, out: Path, latents_out: Path | None, given: Mapping[str, Any], **options: Any
) -> None:
    """Check the output paths, sample, and save. `options` go to `sample_files`.

    `given` overrides the family's defaults for negative, width, height, frames, steps, cfg, shift and seed.
    """
    suffix, image = out.suffix.lower(), options.get("image")
    require(suffix in (IMAGE_SUFFIX, VIDEO_SUFFIX), f"--out must name a .png file, or an .mp4, not {out}.")
    require(not image or image.resolve() != out.resolve(), "--out names the start image.")
    if latents_out:
        inputs = files.model, files.text_encoder, files.vae, files.llm_adapter, files.image_encoder
        loras = (lora.path for lora in options.get("loras", ()))
        is_input = latents_out.resolve() in (path.resolve() for path in (*inputs, *loras) if path)
        require(not is_input, "--save-latents names a model's file.")
        require(latents_out.resolve() != out.resolve(), "--save-latents and --out name the same file.")
        require_replaceable(latents_out, marked(LATENTS))
    require_replaceable(out, marked(SAMPLE))
    family = open_model(needed(files.model, "a model"), files.llm_adapter)[0]
    sampler = family.sampler
    require(suffix == IMAGE_SUFFIX or bool(family.frame_rate), f"--out must name a .png file, not {out}.")
    frames = given.get("frames", sampler.frames if suffix == VIDEO_SUFFIX else 1)
    require(frames == 1 or suffix == VIDEO_SUFFIX, f"{frames} frames need a video model, and an .mp4 file as --out.")
    negative = given.get("negative", sampler.negative)
    size = given.get("width", sampler.size[0]), given.get("height", sampler.size[1])
    settings = replace(sampler.usual, **{key: given[key] for key in ("steps", "cfg", "shift", "seed") if key in given})
    latents, pixels = sample_files(files, [prompt], negative, size, settings, frames=frames, **options)
    if latents_out:
        write_weights(latents_out, Weights.of({"latents": latents}), {"comment": LATENTS}, overwrite=marked(LATENTS))
    write_sample(out, pixels[0], family.frame_rate, mark=SAMPLE)
