"""What a model brings besides its weights: how its prompts are worded, the prompts, and a recipe for each kind."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from . import supplied_prompts as supplied
from .prompt_style import PromptStyle


class Choice(NamedTuple):
    value: object
    reason: str


class Steps(NamedTuple):
    per_image: int
    least: int
    most: int
    reason: str

    def for_images(self, images: int) -> int:
        return min(max(self.per_image * images, self.least), self.most)


class Recipe(NamedTuple):
    """How the automatic job trains one kind of LoRA."""

    steps: Steps
    choices: Mapping[str, Choice]
    """By the run file's keys."""

    @property
    def values(self) -> dict[str, object]:
        return {key: choice.value for key, choice in self.choices.items()}


@dataclass(frozen=True)
class Profile:
    style: PromptStyle
    rates: tuple[float, float] | None = None
    """The lowest and highest rate that suit a LoRA of rank and alpha 32. An automatic rate stays between them."""
    recipes: Mapping[str, Recipe] = field(default_factory=dict)
    """By the kind of LoRA."""
    tagger: str = ""
    """The repository of a tagger that knows what the model draws."""
    cfg: float | None = None
    """For scoring and published samples, in place of the family's."""
    preserved: Sequence[str] = tuple(supplied.PRESERVED)
    preserves_captions: bool = True
    """Whether the captions without their trigger are preserved too. The model must be able to tell those apart."""
    unrelated: Sequence[str] = supplied.UNRELATED
    places: Mapping[str, str] = field(default_factory=lambda: supplied.PLACES)
    poses: Sequence[str] = supplied.POSES
    outfits: Sequence[str] = supplied.OUTFITS
    samples: Sequence[str] = supplied.SAMPLES
