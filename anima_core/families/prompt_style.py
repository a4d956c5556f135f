"""How the prompts that the library supplies are worded for a model, so that they draw nothing unasked for."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class PromptStyle:
    quality: str = ""
    """The tags that a good prompt starts with."""
    faults: str = ""
    """What every negative prompt starts with."""
    ratings: Mapping[str, str] = field(default_factory=dict)
    """The model's safety tags, from the safest up. Each has a pattern for the tags that state it in a caption."""

    @property
    def prefix(self) -> str:
        """The quality tags and the safest rating."""
        return _joined(self.quality, self.rating_of(""))

    @property
    def negative(self) -> str:
        """The negative for a prompt of the safest rating."""
        return self.negative_for("")

    def _stated_rating(self, text: str) -> str:
        tags = [tag.strip() for tag in re.split(r"[,.\n]", text.lower())]
        for rating, pattern in reversed(list(self.ratings.items())):
            if any(re.fullmatch(pattern, tag) for tag in tags):
                return rating
        return ""

    def rating_of(self, text: str) -> str:
        """The highest rating among a text's tags, or else the safest."""
        return self._stated_rating(text) or next(iter(self.ratings), "")

    def rated(self, text: str, caption: str = "") -> str:
        """Start a text that states no rating with that of the caption which it was made from, or the safest."""
        if self._stated_rating(text):
            return text
        return _joined(self.rating_of(caption), text)

    def negative_for(self, prompt: str) -> str:
        """The usual faults, and every rating above the prompt's own."""
        ratings = list(self.ratings)
        higher = ratings[ratings.index(self.rating_of(prompt)) + 1 :] if ratings else []
        return _joined(self.faults, *higher)


def _joined(*parts: str) -> str:
    return ", ".join(filter(None, parts))
