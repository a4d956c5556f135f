"""The grid that compares runs: a column for each, headed by the settings that differ."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import torch
from PIL import Image
from torch import Tensor

from ..base.errors import require
from ..base.marks import SHEET
from ..data.media.images import png_bytes, to_pixels
from ..data.media.video_output import mp4_bytes, suffix_for
from ..pipeline.prompts import Prompt
from .grid import MAX_CLIP_PIXELS, MAX_PIXELS, ClipRow, Heading, cell_images, cell_of, grid_frames, require_room
from .table import RunRow, Table


class RunsGrid:
    def __init__(self, table: Table, prompts: Sequence[Prompt], runs: int, cell_size: int) -> None:
        """Images are made smaller than `cell_size` where the grid would be too large."""
        frames = max(prompt.frame_count for prompt in prompts)
        room = (MAX_CLIP_PIXELS if frames > 1 else MAX_PIXELS) // (2 * (runs + 1) * len(prompts) * max(frames, 1))
        self.table = table
        self.prompts = prompts
        self.cell_size = min(cell_size or room, math.isqrt(room))
        require_room([cell_of((p.width, p.height), self.cell_size) for p in prompts], runs + 1, frames)
        self.columns: list[tuple[RunRow | None, list[list[Image.Image]]]] = []

    def add(self, row: RunRow | None, pixels: Iterable[Tensor]) -> None:
        """Add a column, with `[3, frames, H, W]` pixels for each prompt. None is the base model."""
        self.columns.append((row, [cell_images(one, self.cell_size) for one in pixels]))

    def _heading(self, row: RunRow | None) -> Heading:
        if row is None:
            return Heading("base model")
        lines = [f"{key.rpartition('.')[2]}={value}" for key, value in row.settings.items()]
        is_unique = sum(other.settings == row.settings for other in self.table.runs) == 1
        step = row.recommended_step or row.steps
        is_best = row is self.table.best
        score = [] if row.overall is None else [f"overall {row.overall:.3f}" + (", best" if is_best else "")]
        title = "\n".join(lines if lines and is_unique else [row.name, *lines])
        return Heading(title, "\n".join(([f"step {step}"] if step else []) + score), is_best)

    def frames(self) -> list[Image.Image]:
        require(bool(self.columns), "No image could be drawn.")
        rows = [ClipRow(p.prompt, [clips[index] for _, clips in self.columns]) for index, p in enumerate(self.prompts)]
        return list(grid_frames(self.table.name, [self._heading(row) for row, _ in self.columns], rows))

    @staticmethod
    def encoded(frames: Sequence[Image.Image], rate: int) -> tuple[str, bytes]:
        """Return a suffix, and the bytes of a PNG or an MP4."""
        if len(frames) == 1:
            return suffix_for(1), png_bytes(frames[0], SHEET)
        even = (frame.crop((0, 0, frame.width // 2 * 2, frame.height // 2 * 2)) for frame in frames)  # as H.264 needs
        return suffix_for(len(frames)), mp4_bytes(torch.cat([to_pixels(f).half() for f in even], dim=1), rate, SHEET)
