"""What the automatic job makes of a messy folder. It chooses settings, and changes no file."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...base.messages import say
from ...base.subjects import CHARACTER
from ...data.curation import fixes
from ...data.curation.choosing import BLANK, BLURRED, TINY
from ...data.sources.dataset import Dataset
from ...data.sources.triggers import trained_items
from ...data.sources.weights import without_weights
from ..curating import Review

IMAGE_KEYS = {"skip_unusable": True, "duplicates_as_one": True}
_SETTLED = (BLANK, BLURRED, TINY, fixes.DUPLICATES, fixes.WEIGHTS, fixes.SPELLINGS, fixes.VIDEOS)
"""By those keys and the captions', or named by the dataset's warnings."""


def caption_keys(dataset: Dataset, kind: str, note: Callable[[str], None]) -> dict[str, Any]:
    images = fixes.tagged(trained_items(dataset))
    captions = [image.tags for image in images]
    keys: dict[str, Any] = {}
    if any(without_weights(image.caption) != image.caption for image in images):
        keys["strip_weights"] = True
        note(say("Weights in the captions, such as (solo:0.9), are not trained."))
    if any("_" in tag + usual for tag, usual in fixes.respellings(captions).items()):
        keys["clean_underscores"] = True
        note(say("The captions spell some tags with underscores and with spaces. All are trained with spaces."))
    if kind == CHARACTER and (features := ", ".join(fixes.constant_features(captions))):
        keys["drop_tags"] = features
        note(
            say(
                "The trigger word learns the character's constant features, so their tags are not trained: {features}.",
                features=features,
            )
        )
    return keys


def left_to_the_user(review: Review) -> list[str]:
    """Say what only the user can decide."""
    lines = fixes.fix_lines(review.dataset, (fix for fix in review.fixes if fix.kind not in _SETTLED))
    return [say("Trained as it is, but worth fixing in the editor. {line}", line=line) for line in lines]
