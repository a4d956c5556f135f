"""Comparing a run's checkpoints in a labelled grid. The caller supplies the sampling, since it holds the models."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..base.callbacks import Observer, stop_if_asked
from ..base.encoders import Control, ControlEncoder
from ..base.errors import AnimaError
from ..evaluation.grid import ClipRow, Heading, cell_images, cell_of, grid_frames, require_room
from ..evaluation.preview_prompts import encode_control, first_image, read_image, sized
from ..evaluation.prompts import Prompt
from ..families.contract import Family
from ..training.checkpoints.saved import Checkpoint


def fitted_prompts(
    family: Family[Any], prompts: Iterable[Prompt], frames: int, takes_image: bool, note: Callable[[str], None]
) -> list[Prompt]:
    """Round the prompts' sizes and lengths to what the family can make. `frames` is for those that give none."""
    prompts = sized(prompts, family.sampler.size, family.size_multiple, note)
    if family.frame_rate:
        return [replace(p, frame_count=family.latent_space.whole_clip(p.frame_count or frames)) for p in prompts]
    if any(p.frame_count > 1 or (p.image_path and not takes_image) for p in prompts):
        note(f"No effect from {'--f' if takes_image else '--f and --i'}: this model makes still images.")
    return [replace(p, frame_count=1, image_path=p.image_path if takes_image else "") for p in prompts]


def start_controls(prompts: Iterable[Prompt], encoder: ControlEncoder, given: Tensor | None) -> dict[Prompt, Control]:
    """Encode each prompt's own start image, or else the first of the `given` IMAGE batch."""

    def image_of(prompt: Prompt) -> Image.Image:
        if prompt.image_path:
            return read_image(Path(prompt.image_path))
        if given is None:
            raise AnimaError("This model starts from an image. Connect start_image, or give each line --i.")
        return first_image(given)

    return {p: encode_control(encoder, image_of(p), (p.width, p.height), p.frame_count) for p in prompts}


def _heading(checkpoint: Checkpoint) -> Heading:
    loss = checkpoint.validation_loss
    return Heading(checkpoint.label, "" if loss is None else f"validation {loss:.4f}")


def as_batch(frames: Iterator[Image.Image], length: int) -> Tensor:
    """Stack images as `[frames, H, W, 3]` in 0..1."""
    first = torch.from_numpy(np.array(next(frames)))
    batch = first.float().repeat(length, 1, 1, 1)
    for index, frame in enumerate(frames, 1):
        batch[index] = torch.from_numpy(np.array(frame))
    return batch.div_(255)


@dataclass(frozen=True)
class Comparison:
    """A grid with a column for the base model and each checkpoint, and a row for each prompt and strength."""

    title: str
    checkpoints: Sequence[Checkpoint]
    prompts: Sequence[Prompt]
    strengths: list[float]
    cell_size: int

    def __post_init__(self) -> None:
        cells = [cell_of((p.width, p.height), self.cell_size) for p in self.prompts for _ in self.strengths]
        require_room(cells, 1 + len(self.checkpoints), self.frames)

    @property
    def frames(self) -> int:
        return max(prompt.frame_count for prompt in self.prompts)

    @property
    def total_steps(self) -> int:
        return (1 + len(self.checkpoints) * len(self.strengths)) * sum(p.sample_steps for p in self.prompts)

    def draw(
        self,
        sample: Callable[[Path | None, float], Sequence[Tensor]],
        decode: Callable[[Tensor], Tensor],
        observer: Observer,
    ) -> Tensor:
        """Return the grid as `[frames, H, W, 3]` in 0..1. All sampling comes first, so the VAE is loaded once.

        `sample` gives each prompt's latents for a checkpoint at a strength, or for the base model if given None.
        """
        base, rows = sample(None, 1), []
        columns = [[sample(checkpoint.path, value) for value in self.strengths] for checkpoint in self.checkpoints]

        def clip(latents: Tensor) -> list[Image.Image]:
            stop_if_asked(observer)
            return cell_images(decode(latents)[0], self.cell_size)

        for index, prompt in enumerate(self.prompts):
            first = clip(base[index])
            for place, strength in enumerate(self.strengths):
                label = f"strength {strength:g}: " * (self.strengths != [1]) + prompt.prompt
                rows.append(ClipRow(label, [first, *(clip(column[place][index]) for column in columns)]))
                observer.progress("Decoding", len(rows), len(self.prompts) * len(self.strengths))
        headings = [Heading("base model"), *map(_heading, self.checkpoints)]
        return as_batch(grid_frames(self.title, headings, rows), self.frames)
