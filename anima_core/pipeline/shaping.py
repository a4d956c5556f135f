"""Giving prompts a size and a length that the family can make."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from ..data.media.clips import USUAL_FRAMES
from ..data.sources.dataset import Dataset
from ..families.contract import Family
from .prompts import Prompt


def sized(
    prompts: Iterable[Prompt], usual: tuple[int, int], multiple: int, note: Callable[[str], None]
) -> list[Prompt]:
    fitted = []
    for prompt in prompts:
        asked = prompt.width or usual[0], prompt.height or usual[1]
        width, height = (max(side // multiple, 1) * multiple for side in asked)
        if (width, height) != asked:
            note("A sample of {}x{} will be {}x{}, in multiples of {}.".format(*asked, width, height, multiple))
        fitted.append(replace(prompt, width=width, height=height))
    return fitted


def shaped(
    prompts: Iterable[Prompt],
    family: Family[Any],
    dataset: Dataset | None,
    note: Callable[[str], None],
    usual_frames: int = USUAL_FRAMES,
) -> list[Prompt]:
    """Give each prompt a size and a length that the family can make, by default the dataset's most common."""
    if dataset is None:
        size = family.sampler.size
        length = usual_frames if family.frame_rate else 1
    else:
        shapes = Counter(item.shape for item in dataset.items if item.frames > 1)
        size, length = shapes.most_common(1)[0][0] if shapes else (dataset.sources[0].buckets.resolution, 1)
    fitted = []
    for prompt in sized(prompts, size, family.size_multiple, note):
        asked = prompt.frame_count or length
        frames = family.latent_space.whole_clip(asked) if family.frame_rate else 1
        if frames != asked:
            step = family.latent_space.time_factor
            why = f"clips have {step}n + 1" if family.frame_rate else f"the {family.name} family makes images"
            note(f"A sample of {asked} frames will have {frames}, since {why}.")
        fitted.append(replace(prompt, frame_count=frames))
    return fitted
