"""A dataset's trigger words. Only `trigger_word` names one: no rule can tell a made-up word from a rare tag."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import NamedTuple

from .captions import whole_word
from .dataset import Dataset, Item

_GENERIC = re.compile(
    r"""\d\+?(girl|boy|other)s?|score_\d\w*|\d+|year|newest|masterpiece|best|good|high|quality|highres|absurdres|safe|
    sensitive|nsfw|explicit|general|solo|no|humans|looking|viewer|simple|white|background|anime|digital|art|style|image|
    photo|picture|illustration|drawing|shows|depicts|character|girl|boy|woman|man|person|this|is|an?|the|of|on|in|at|
    with|and|to|by|her|his|she|he""",
    re.VERBOSE | re.IGNORECASE,
)


class Trigger(NamedTuple):
    word: str
    items: tuple[Item, ...]
    """The trained images that it stands for."""


def plain_caption(item: Item) -> str:
    """The text that an item is trained with, before any shuffling or dropout."""
    return item.source.wording.plain_text(item.caption)


def has_trigger(text: str, trigger: str) -> bool:
    return bool(re.search(whole_word(trigger), text, re.IGNORECASE))


def replace_trigger(text: str, trigger: str, replacement: str) -> str:
    """With an empty replacement, the comma or space that the trigger leaves behind goes too."""
    return tidy_commas(re.sub(whole_word(trigger), lambda _: replacement, text, flags=re.IGNORECASE))


def tidy_commas(text: str) -> str:
    """Close the gaps that removing words has left."""
    return re.sub(r" ?,(\s*,)+", ",", re.sub(r" {2,}", " ", text)).strip(", ")


def is_generic(tag: str) -> bool:
    """Whether it says nothing about a particular character or style."""
    return all(map(_GENERIC.fullmatch, tag.replace(".", " ").split()))


def trained_items(dataset: Dataset) -> list[Item]:
    """The items that a run should learn: neither regularisation images nor held-out ones."""
    return [item for item in dataset.items if not (item.held_out or item.source.is_reg)]


def triggers_of(dataset: Dataset) -> list[Trigger]:
    """List the triggers in the dataset's order."""
    items_by_word = defaultdict[str, list[Item]](list)
    for item in trained_items(dataset):
        if word := item.source.wording.trigger:
            items_by_word[word].append(item)
    return [Trigger(word, tuple(items)) for word, items in items_by_word.items()]
