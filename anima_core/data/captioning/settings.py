"""How images are captioned."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from PIL import Image

from ...base.settings import Settings, Widget, setting

INSTRUCTION = "Write a short caption that describes the subject, colors and background of this image."


@dataclass(frozen=True)
class CaptionerSettings(Settings):
    """What a tagger or a vision-language model writes."""

    general_threshold: float = setting(0.35, gt=0, le=1, widget=Widget(min=0.01))
    """For a tagger: the least probability of a general tag. Lower gives more tags, and more wrong ones."""
    character_threshold: float = setting(0.85, gt=0, le=1, widget=Widget(min=0.01))
    """For a tagger: the least probability of a known character's name. 1 writes none."""
    leave_out: str = ""
    """For a tagger: tags that are never written, between commas. `*` stands for any text, as in `* hair`."""
    rating: bool = True
    """For a tagger: start with the safety tag, which is safe, sensitive, nsfw or explicit."""
    instruction: str = INSTRUCTION
    """For a vision-language model: what it is asked about each image."""
    max_tokens: int = setting(120, ge=8, le=2048)
    """For a vision-language model: the longest answer. A sentence that this cuts off is left out."""
    batch_size: int = setting(8, ge=1, le=256)
    """How many images are captioned at once. It is halved whenever memory runs out."""


TAGGER_ONLY = "general_threshold", "character_threshold", "leave_out", "rating"
SENTENCES_ONLY = "instruction", "max_tokens"


class Captioner(Protocol):
    @property
    def side(self) -> int:
        """The longest side at which it needs an image."""

    @property
    def max_batch_size(self) -> int: ...

    def caption(self, images: Sequence[Image.Image]) -> list[str]: ...
