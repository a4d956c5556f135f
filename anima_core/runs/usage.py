"""How a LoRA is used: its triggers, and the ends of a slider."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ..pipeline.prompts import as_prompt
from ..weights.metadata import (
    SLIDER_KEY,
    TRIGGERS_KEY,
    stored,
    trigger_words,
)

PREVIEW_STRENGTHS = (-2, -1, 0, 1, 2)
"""Those that a slider is drawn at."""


def _tidied(triggers: Iterable[str]) -> tuple[str, ...]:
    phrases = (", ".join(trigger_words([trigger])) for trigger in triggers)
    return tuple(dict.fromkeys(filter(None, phrases)))


@dataclass(frozen=True)
class Usage:
    triggers: tuple[str, ...]
    """One for each subject. Each is one word, or several between commas that are written together."""
    slider: tuple[str, str] | None
    """The words for a slider's negative and positive end. Both are empty if it learned from pairs of images."""

    @classmethod
    def of(cls, metadata: Mapping[str, str], typed_triggers: str = "") -> Usage:
        triggers = _tidied(typed_triggers.split("|")) or _tidied(stored(metadata, TRIGGERS_KEY, list[str], []))
        return cls(triggers, stored(metadata, SLIDER_KEY, tuple[str, str], None))

    @property
    def prompt_triggers(self) -> list[str]:
        """The triggers as they are written in a prompt."""
        return list(map(as_prompt, self.triggers))

    @property
    def strengths(self) -> tuple[float, ...]:
        """Those that each sample's prompt is drawn at."""
        return PREVIEW_STRENGTHS if self.slider else (1,)
