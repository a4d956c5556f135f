"""A dataset's trigger words: those that its sources name, or else what the captions of a folder share."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .captions import whole_word
from .dataset import Dataset, Item

_SHARED, _MAX_TAG_WORDS = 0.9, 4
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
    is_guessed: bool


def plain_caption(item: Item) -> str:
    """The text that an item is trained with, before any shuffling or dropout."""
    return item.source.wording.plain_text(item.caption)


def has_trigger(text: str, trigger: str) -> bool:
    return bool(re.search(whole_word(trigger), text, re.IGNORECASE))


def replace_trigger(text: str, trigger: str, replacement: str) -> str:
    """With an empty replacement, the comma or space that the trigger leaves behind goes too."""
    replaced = re.sub(whole_word(trigger), lambda _: replacement, text, flags=re.IGNORECASE)
    return re.sub(r" ?,(\s*,)+", ",", re.sub(r" {2,}", " ", replaced)).strip(", ")


def is_generic(tag: str) -> bool:
    """Whether it says nothing about a particular character or style."""
    return all(map(_GENERIC.fullmatch, tag.replace(".", " ").split()))


def _shared(items: Sequence[Item]) -> str:
    """Find the first short tag, or else the first word, that nearly all captions have and that is no everyday one."""

    def tags(item: Item) -> list[str]:
        return [tag for tag in item.source.wording.tags(plain_caption(item)) if len(tag.split()) <= _MAX_TAG_WORDS]

    def words(item: Item) -> list[str]:
        return re.findall(r"@?\w[\w'-]*", plain_caption(item))

    splitters: list[Callable[[Item], list[str]]] = [tags, words]
    for split in splitters:
        counts = Counter(part for item in items for part in dict.fromkeys(split(item)))
        for part, count in counts.items():
            if count >= _SHARED * len(items) and not is_generic(part):
                return part
    return ""


def triggers_of(dataset: Dataset) -> list[Trigger]:
    """List the triggers in the dataset's order. Regularisation images and held-out ones have none."""
    named, unnamed = defaultdict[str, list[Item]](list), defaultdict[object, list[Item]](list)
    for item in dataset.items:
        if not (item.held_out or item.source.is_reg):
            word = item.source.wording.trigger
            (named[word] if word else unnamed[item.path.parent]).append(item)
    declared = set(named)
    for items in unnamed.values():
        if word := _shared(items):
            named[word] += items
    return [Trigger(word, tuple(items), word not in declared) for word, items in named.items()]
