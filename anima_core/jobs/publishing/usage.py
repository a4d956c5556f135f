"""How a LoRA is used: its triggers, and the ends of a slider."""

from __future__ import annotations

import ast
import json
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pydantic

from ...evaluation.prompts import as_prompt
from ...training.objectives.slider import PREVIEW_STRENGTHS
from ...weights.metadata import (
    BOUNDARY_KEY,
    MAX_TIMESTEP_KEY,
    MIN_TIMESTEP_KEY,
    RECIPE_KEY,
    SLIDER_KEY,
    TAGS_KEY,
    TRIGGER_KEY,
    TRIGGERS_KEY,
    trigger_words,
)

_FROM_THE_RECIPE = {
    "min_timestep": MIN_TIMESTEP_KEY,
    "max_timestep": MAX_TIMESTEP_KEY,
    "setting experts boundary": BOUNDARY_KEY,
}


def stored(metadata: Mapping[str, str], key: str, kind: Any, default: Any) -> Any:
    """Read an entry that is JSON of some type. Anyone may have written the file, so it may be anything else."""
    with suppress(KeyError, ValueError):
        return pydantic.TypeAdapter(kind).validate_json(metadata[key])
    return default


def tag_counts(metadata: Mapping[str, str]) -> list[Counter[str]]:
    """Read the tags of each folder."""
    return list(map(Counter, stored(metadata, TAGS_KEY, dict[str, dict[str, int]], {}).values()))


def _triggers_by_folder(metadata: Mapping[str, str]) -> list[str]:
    """Group the trigger phrase's words: those that all captions of a folder have belong together."""
    words = trigger_words([metadata.get(TRIGGER_KEY, "")])
    groups = []
    for counts in tag_counts(metadata):
        most = max(counts.values(), default=0)
        shared = trigger_words(tag for tag, count in counts.items() if count == most)
        groups.append(", ".join(word for word in words if word in shared))
    return groups if set(trigger_words(groups)) == set(words) else [", ".join(words)]


def upgraded(metadata: Mapping[str, str]) -> dict[str, str]:
    """Add the entries that older files and other trainers' lack, from their recipe and their tags."""
    recipe = stored(metadata, RECIPE_KEY, dict[str, str], {})
    added = {key: recipe[name] for name, key in _FROM_THE_RECIPE.items() if name in recipe}
    added[TRIGGERS_KEY] = json.dumps(_triggers_by_folder(metadata))
    if any(f"setting slider {name}" in recipe for name in ("positive", "negative", "pairs")):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            ends = [ast.literal_eval(recipe.get(f"setting slider {end}", "''")) for end in ("negative", "positive")]
            added[SLIDER_KEY] = json.dumps(ends)
    return added | dict(metadata)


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
    def of(cls, metadata: Mapping[str, str], typed_triggers: str) -> Usage:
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
