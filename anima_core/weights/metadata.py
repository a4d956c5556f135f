"""The metadata of trained files. People publish these files, so it contains no paths."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import partial
from typing import Any

import pydantic

from ..base.settings import Settings, setting

RUN_KEY, FORM_KEY, RECIPE_KEY = "anima_run", "anima_form", "anima_recipe"
"""They tie a file to its run: the run's identity, the file's save options, and the parts of that identity."""
PLANNED_KEY, ASKED_KEY = "anima_planned_steps", "anima_asked_for"
"""They mark a result that was finished early, and a checkpoint that the user asked for."""
RUN_ID_KEY = "anima_run_id"
"""It distinguishes runs that have the same identity."""
OWN_RUN_KEYS = RUN_ID_KEY, RUN_KEY, FORM_KEY, RECIPE_KEY, PLANNED_KEY, ASKED_KEY
SOURCE_KEY = "anima_source_digest"
"""The digest of the trained weights that a tool has made this file from."""
BLEND_KEY = "anima_blend"
"""A JSON list with the name, digest and strengths of each file that a blend was made from."""
DEPTH_KEY = "anima_blocks"
VALIDATION_KEY = "anima_validation_loss"
STEPS_KEY = "ss_steps"
MODEL_KEY = "ss_sd_model_name"
TAGS_KEY = "ss_tag_frequency"
TRIGGER_KEY = "modelspec.trigger_phrase"
TRIGGERS_KEY = "anima_triggers"
"""A JSON list with each subject's trigger. `TRIGGER_KEY` does not tell which of its words belong together."""
SLIDER_KEY = "anima_slider"
"""A JSON list with the words for a slider's negative and positive end."""
MIN_TIMESTEP_KEY = "ss_min_timestep"
MAX_TIMESTEP_KEY = "ss_max_timestep"
BOUNDARY_KEY = "ss_timestep_boundary"
"""Only a LoRA for two experts has it."""
RESOLUTION_KEY = "modelspec.resolution"
HASH_KEY = "sshs_model_hash"
SPEC_KEY, SPEC_VERSION = "modelspec.sai_model_spec", "1.0.0"
USAGE_KEYS = TRIGGER_KEY, TRIGGERS_KEY, TAGS_KEY, SLIDER_KEY, RESOLUTION_KEY, "ss_resolution"
"""They say how a result is used, and so hold for whatever is made from it."""
_text = partial(setting, "", affects_result=False)


@dataclass(frozen=True)
class About(Settings):
    """The metadata that is saved in the result. The texts are modelspec's fields, which LoRA managers show."""

    title: str = _text(key="metadata_title")
    """The title that LoRA managers show. Empty means the file's name."""
    author: str = _text(key="metadata_author")
    """The author that LoRA managers show."""
    description: str = _text(key="metadata_description")
    """The description that LoRA managers show."""
    license: str = _text(key="metadata_license")
    """The licence that LoRA managers show."""
    tags: str = _text(key="metadata_tags", widget=None)
    """Categories to find the file by."""
    usage_hint: str = _text(key="metadata_usage_hint", widget=None)
    """Advice on using the file."""
    merged_from: str = _text(key="metadata_merged_from", widget=None)
    """The models that it was merged from."""
    trigger_phrase: str = _text(key="metadata_trigger_phrase", widget=None)
    """Saved in place of the dataset's trigger words."""
    comment: str = _text(key="training_comment", widget=None)
    """Any text. It is saved as `ss_training_comment`."""
    caption_words: bool = setting(True, key="metadata_caption_words", affects_result=False)
    """Off leaves your captions' tags out of the file. The trigger words stay."""
    minimal: bool = setting(False, key="no_metadata", widget=None, affects_result=False)
    """Save only the metadata that loaders and resuming need."""

    def metadata(self) -> dict[str, str]:
        names = ("title", "author", "description", "license", "tags", "usage_hint", "merged_from", "trigger_phrase")
        texts = {f"modelspec.{name}": getattr(self, name) for name in names} | {"ss_training_comment": self.comment}
        return {key: text for key, text in texts.items() if text}


def stored(metadata: Mapping[str, str], key: str, kind: Any, default: Any) -> Any:
    """Read an entry that is JSON of some type. Anyone may have written the file, so it may be anything else."""
    with suppress(KeyError, ValueError):
        return pydantic.TypeAdapter(kind).validate_json(metadata[key])
    return default


def recipe_in(metadata: Mapping[str, str]) -> dict[str, str]:
    return stored(metadata, RECIPE_KEY, dict[str, str], {})


def tag_counts(metadata: Mapping[str, str]) -> list[Counter[str]]:
    """Read the tags of each folder."""
    return list(map(Counter, stored(metadata, TAGS_KEY, dict[str, dict[str, int]], {}).values()))


def trigger_words(triggers: Iterable[str]) -> list[str]:
    """Split triggers at their commas, and list each word once."""
    words = (word.strip() for trigger in triggers for word in trigger.split(","))
    return list(dict.fromkeys(filter(None, words)))


def trigger_metadata(triggers: Sequence[str], counts: Mapping[str, int]) -> dict[str, str]:
    """Name the triggers, also among the tag counts, which is all that some LoRA managers read.

    The counts are those of one made-up folder: LoRA Manager reads only the first, and real names may be private.
    """
    most = max(counts.values(), default=1)
    tags = {trigger: most for trigger in triggers if trigger not in counts} | dict(counts)
    metadata = {TAGS_KEY: json.dumps({"dataset": tags})} if tags else {}
    if triggers:
        metadata[TRIGGER_KEY] = ", ".join(trigger_words(triggers))
        metadata[TRIGGERS_KEY] = json.dumps(triggers)
    return metadata


def today() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


def run_metadata(
    *, name: str, base_name: str, depth: int, images: int, resolution: tuple[int, int], steps: int, epoch: int
) -> dict[str, str]:
    return {
        DEPTH_KEY: str(depth),
        STEPS_KEY: str(steps),
        "ss_epoch": str(epoch),
        "ss_output_name": name,
        MODEL_KEY: base_name,
        "ss_num_train_images": str(images),
        "ss_resolution": str(resolution),
        SPEC_KEY: SPEC_VERSION,
        "modelspec.title": name,
        RESOLUTION_KEY: "{}x{}".format(*resolution),
        "modelspec.date": today(),
    }
