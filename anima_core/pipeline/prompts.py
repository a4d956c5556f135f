"""A prompt to sample, with its size and sampler settings."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..base.errors import require
from ..data.media.clips import MAX_FRAMES
from ..data.sources.captions import TRIGGER_MARK
from ..data.sources.triggers import tidy_commas
from ..sampling.euler import Sampler, SampleSettings

MAX_PROMPTS = 200
LONGEST_SIDE = 8192
MAX_STEPS = 1000


@dataclass(frozen=True)
class Prompt:
    prompt: str
    negative_prompt: str = ""
    width: int = 0
    """0 uses the dataset's size."""
    height: int = 0
    seed: int = 0
    sample_steps: int = 30
    scale: float = 4.0
    flow_shift: float = 3.0
    frame_count: int = 0
    """0 uses the dataset's clip length."""
    image_path: str = ""
    """The start image or control image, for a model that takes one. Empty uses one from the dataset."""
    cfg_share: float = 1.0
    second_order: bool = False
    """These two are `SampleSettings`', and make scoring's images cheaper."""

    @property
    def sampling(self) -> SampleSettings:
        cheaper = self.cfg_share, self.second_order
        return SampleSettings(self.sample_steps, self.scale, self.flow_shift, 1, self.seed, *cheaper)

    @property
    def work(self) -> int:
        """The model's passes times the pixels of each, to estimate times."""
        return (self.sample_steps + self.sampling.guided_steps) * self.width * self.height * max(self.frame_count, 1)

    def __post_init__(self) -> None:
        for side in (self.width, self.height):
            require(0 <= side <= LONGEST_SIDE, f"A sample's sides must be from 1 to {LONGEST_SIDE}, not {side}.")
        require(0 <= self.seed < 2**64, f"A sample's seed must be from 0 to 2**64 - 1, not {self.seed}.")
        steps = self.sample_steps
        require(1 <= steps <= MAX_STEPS, f"A sample's steps must be from 1 to {MAX_STEPS}, not {steps}.")
        frames = self.frame_count
        require(0 <= frames <= MAX_FRAMES, f"A sample's frames must be from 1 to {MAX_FRAMES}, not {frames}.")
        require(self.scale >= 0 and self.flow_shift > 0, "A sample's CFG must be 0 or more, and its shift above 0.")


def as_prompt(word: str) -> str:
    """Escape brackets, which are literal in captions, and weights in prompts."""
    return re.sub(r"(?<!\\)([()])", r"\\\1", word.strip())


def with_trigger(text: str, trigger: str) -> str:
    """Replace `[trigger]`. Without a trigger it is removed, with its comma."""
    if TRIGGER_MARK not in text:
        return text
    filled = text.replace(TRIGGER_MARK, as_prompt(trigger))
    return filled if trigger.strip() else tidy_commas(filled)


def texts_of(prompts: Iterable[Prompt]) -> list[str]:
    """List each prompt and negative once."""
    return list(dict.fromkeys(text for prompt in prompts for text in (prompt.prompt, prompt.negative_prompt)))


def located(prompts: Iterable[Prompt], locate: Callable[[Path], Path]) -> tuple[Prompt, ...]:
    return tuple(replace(p, image_path=str(locate(Path(p.image_path)))) if p.image_path else p for p in prompts)


def sampler_defaults(sampler: Sampler) -> dict[str, Any]:
    """Return a family's sampling defaults as `Prompt`'s fields."""
    usual = sampler.usual
    return {
        "negative_prompt": sampler.negative,
        "sample_steps": usual.steps,
        "scale": usual.cfg,
        "flow_shift": usual.shift,
    }
