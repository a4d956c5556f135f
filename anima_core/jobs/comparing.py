"""Comparing a run's checkpoints in a labelled grid."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..base.callbacks import Observer, StepCounter
from ..evaluation.grid import ClipRow, Heading, cell_images, cell_of, grid_frames, require_room
from ..pipeline.pipeline import Pipeline
from ..pipeline.prompts import Prompt
from ..runs.folder import Checkpoint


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


def compare_checkpoints(
    title: str,
    checkpoints: Sequence[Checkpoint],
    pipeline: Pipeline,
    prompts: Sequence[Prompt],
    strengths: Sequence[float],
    cell_size: int,
    observer: Observer,
) -> Tensor:
    """Draw a column for the base model and each checkpoint, and a row for each prompt and strength.

    Returns the grid as `[frames, H, W, 3]` in 0..1.
    """
    frames = max(prompt.frame_count for prompt in prompts)
    cells = [cell_of((prompt.width, prompt.height), cell_size) for prompt in prompts for _ in strengths]
    require_room(cells, 1 + len(checkpoints), frames)
    steps = sum(prompt.sample_steps for prompt in prompts)
    counter = StepCounter(observer, "Drawing", (1 + len(checkpoints) * len(strengths)) * steps)

    def clips(own: Pipeline) -> list[list[Image.Image]]:
        return [cell_images(pixels, cell_size) for pixels in own.draw(prompts, counter)]

    drawn = {value: [clips(pipeline.with_result(one.path, value)) for one in checkpoints] for value in strengths}
    base = clips(pipeline)
    rows = []
    for index, prompt in enumerate(prompts):
        for value, columns in drawn.items():
            label = prompt.prompt if list(strengths) == [1] else f"strength {value:g}: {prompt.prompt}"
            rows.append(ClipRow(label, [base[index], *(column[index] for column in columns)]))
    headings = [Heading("base model"), *map(_heading, checkpoints)]
    return as_batch(grid_frames(title, headings, rows), frames)
