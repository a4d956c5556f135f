"""A tagger's table of tags, and the caption that its probabilities give, in Anima's order and spelling."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ...base.errors import AnimaError
from ...base.text_file import read_text
from .settings import CaptionerSettings

GENERAL = 0
CHARACTER = 4
RATING = 9
_SAFETY = {"general": "safe", "questionable": "nsfw"}
_KAOMOJI = re.compile(r"._.|<o>_<o>|<\|>_<\|>")
_SUBJECT_COUNT = re.compile(r"\d\+?(girl|boy|other)s?|multiple (girls|boys|others)|no humans")


class Tag(NamedTuple):
    name: str
    category: int


def spelled(name: str) -> str:
    """Lower case with spaces, except in kaomoji and score tags."""
    name = name.strip().lower()
    return name if _KAOMOJI.fullmatch(name) or re.fullmatch(r"score_\d", name) else name.replace("_", " ")


def read_tags(path: Path) -> list[Tag]:
    """Read `selected_tags.csv`, whose rows are in the order of the model's outputs."""
    try:
        rows = [
            (spelled(row["name"]), int(row["category"])) for row in csv.DictReader(io.StringIO(read_text(path).text))
        ]
    except (KeyError, ValueError, TypeError, AttributeError, csv.Error):
        raise AnimaError(f"{path} needs the columns name and category, between commas. Download it again.") from None
    return [Tag(_SAFETY.get(name, name) if kind == RATING else name, kind) for name, kind in rows]


def left_out(written: str) -> re.Pattern[str]:
    """Match the tags of a list that a user typed, in any spelling."""
    names = (spelled(re.sub(r"\\([()])", r"\1", name)) for name in re.split(r"[,\n]", written.replace("\xa0", " ")))
    return re.compile("|".join(re.escape(name).replace(r"\*", ".*") for name in names))


def caption_of(scores: Iterable[tuple[Tag, float]], settings: CaptionerSettings) -> str:
    """Order the tags: safety, subject count, characters, and the rest. In each group the likeliest come first."""
    ranked = sorted(scores, key=lambda pair: -pair[1])
    unwanted = left_out(settings.leave_out)
    safety = [tag.name for tag, _ in ranked if tag.category == RATING][: settings.rating]
    characters = [t.name for t, score in ranked if t.category == CHARACTER and score > settings.character_threshold]
    general = [t.name for t, p in ranked if t.category not in (RATING, CHARACTER) and p > settings.general_threshold]
    ordered = dict.fromkeys([*safety, *filter(_SUBJECT_COUNT.fullmatch, general), *characters, *general])
    return ", ".join(name for name in ordered if not unwanted.fullmatch(name))
