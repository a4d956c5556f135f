"""Turning a caption into the texts that are trained.

Text embeddings are always cached, so shuffling and tag dropout happen in advance: each caption has a fixed set of
variants, and each sample picks one. The variants depend only on the caption, so all runs share them, and raising their
number keeps those that are cached.
"""

from __future__ import annotations

import itertools
import random
import re
from dataclasses import dataclass, replace

from ...base.errors import require
from ...base.settings import Settings, Widget, setting
from .weights import bare, unescaped, without_weights

TRIGGER_MARK = "[trigger]"
TRIGGER_PLACEHOLDER = "(type your trigger word)"
"""What the templates ship with. It is never trained or drawn."""
MAX_VARIANTS = 1000
_CHOICE = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")
_SCORE_TAG = r"\bscore_\d+(?:_up)?\b"
_WORD = re.compile(r"[^\s,;{}|]+")
_TWO_LETTERS = re.compile(r"[^\W_]{2}")  # which no emoticon has
_INNER_SPACE = "\xa0"
"""Keeps a cleaned tag whole while tags are split at spaces. `tidy` leaves none in a caption."""


def require_typed(trigger: str) -> None:
    require(
        TRIGGER_PLACEHOLDER not in trigger,
        f"The trigger word is still {TRIGGER_PLACEHOLDER}. Replace that with the word that will call up your subject "
        "in prompts: one that means nothing else. For a LoRA that is always on, such as a style, clear it.",
    )


def tidy(caption: str) -> str:
    return "\n".join(line.strip() for line in caption.replace("\xa0", " ").split("\n")).strip()


def whole_word(word: str) -> str:
    """Match a whole word. Only Latin letters continue it, since Japanese and Chinese have no spaces between words."""
    return rf"(?<![A-Za-z0-9_]){re.escape(word)}(?![A-Za-z0-9_])"


def without_underscores(text: str, spare: str = "", space: str = " ") -> str:
    """`long_hair` becomes `long hair`. Score tags, emoticons such as `^_^` and the word `spare` stay."""

    def spaced(word: re.Match[str]) -> str:
        return word[0].replace("_", space) if _TWO_LETTERS.search(word[0]) else word[0]

    parts = re.split(f"({_SCORE_TAG}|{whole_word(spare)})" if spare else f"({_SCORE_TAG})", text)
    return "".join(part if index % 2 else _WORD.sub(spaced, part) for index, part in enumerate(parts))


def _spelling(tag: str) -> str:
    return unescaped(bare(tag.strip())).lower().replace("_", " ")


def _resolve_wildcards(line: str, turn: int | None) -> str:
    """Choose from each `{a|b}`. Successive turns use all options before repeating one. None takes the first."""

    def choose(group: re.Match[str]) -> str:
        if group[1] is None:
            return group[0][0]
        options = group[1].split("|")
        if turn is None:
            return options[0]
        random.Random(f"{group.start()} {turn // len(options)} {line}").shuffle(options)
        return options[turn % len(options)]

    return _CHOICE.sub(choose, line)


@dataclass(frozen=True)
class CaptionSettings(Settings):
    """How captions are shuffled, shortened and extended."""

    trigger: str = setting("", key="trigger_word", widget=Widget("trigger_word", node="the dataset node"))
    """Replaces `[trigger]`, and goes first in every caption that lacks it."""
    prefix: str = setting("", key="caption_prefix")
    """Goes before each caption, followed by a space."""
    suffix: str = setting("", key="caption_suffix")
    """Goes after each caption and a space."""
    separator: str = setting(",", key="caption_separator")
    """The text between two tags."""
    keep_tags: int = setting(0, key="keep_tokens", ge=0, widget=Widget(max=1000))
    """This many leading tags, including those of the prefix, are neither shuffled nor dropped."""
    keep_separator: str = setting("", key="keep_tokens_separator")
    """Such as `|||`. Tags before it stay first, and tags after a second one stay last."""
    group_separator: str = setting("", key="secondary_separator")
    """Such as `;;;`. Tags that it joins are shuffled and dropped together."""
    shuffle: bool = setting(False, key="shuffle_caption")
    """Put the tags in a random order."""
    tag_dropout: float = setting(0.0, key="caption_tag_dropout_rate", ge=0, le=1)
    """The probability of dropping each tag."""
    wildcards: bool = setting(False, key="enable_wildcard")
    """Each line is a caption of its own, and `{a|b}` is a random choice."""
    clean_underscores: bool = False
    """`long_hair` becomes `long hair`. Score tags, emoticons and the trigger word stay as they are."""
    variants: int = setting(8, key="caption_variants", ge=1, le=MAX_VARIANTS)
    """How many versions of each caption are cached for shuffling, tag dropout and wildcards. Each takes about 2 KB a
    token."""
    strip_weights: bool = False
    """`(solo:0.91)` and `((solo))` become `solo`. `name (series)` stays as it is."""
    drop_tags: str = ""
    """Tags that are left out of every caption, between commas, in any spelling."""

    def __post_init__(self) -> None:
        self._check()
        require(bool(self.separator), "The separator of tags (caption_separator) cannot be empty.")

    @property
    def by_tag(self) -> bool:
        return self.shuffle or self.tag_dropout > 0

    @property
    def joiner(self) -> str:
        """What is put between tags: the separator, and a space unless it ends in one."""
        return self.separator if self.separator[-1].isspace() else f"{self.separator} "

    def tags(self, text: str) -> list[str]:
        return [tag for line in text.split("\n") for tag in map(str.strip, line.split(self.separator)) if tag]

    def _cleaned(self, caption: str) -> str:
        caption = caption.replace(TRIGGER_MARK, self.trigger or TRIGGER_MARK)
        if self.strip_weights:
            caption = without_weights(caption)
        if self.drop_tags:
            dropped = {_spelling(tag) for tag in self.drop_tags.split(",")} - {_spelling(self.trigger)}
            lines = (self.tags(line) for line in caption.split("\n"))
            caption = "\n".join(self.joiner.join(t for t in tags if _spelling(t) not in dropped) for tags in lines)
        space = _INNER_SPACE if self.separator == " " else " "
        return without_underscores(caption, self.trigger, space) if self.clean_underscores else caption

    def caption_tags(self, caption: str) -> list[str]:
        """List a caption's own tags, without separators, for tag statistics."""
        caption = self._cleaned(without_weights(caption))
        for mark in filter(None, (self.keep_separator, self.group_separator)):
            caption = caption.replace(mark, "\n")
        return [tag.replace(_INNER_SPACE, " ") for tag in self.tags(caption)]

    def lines(self, caption: str) -> list[str]:
        """List the caption's alternatives, each with the prefix and suffix."""
        caption = self._cleaned(caption)
        lines = [line for line in caption.split("\n") if line] if self.wildcards else [caption]
        return [" ".join(filter(None, (self.prefix.strip(), line, self.suffix.strip()))) for line in lines or [""]]

    def turns(self, lines: list[str]) -> int:
        """Count the variants of each line. The number is the same for all, so that no line is favoured or left out."""
        is_random = self.by_tag or (self.wildcards and any("|" in line for line in lines))
        return -(-self.variants // len(lines)) if is_random else 1

    def texts(self, caption: str) -> tuple[str, ...]:
        """List the equally likely variants. Some may be identical."""
        lines = self.lines(caption)
        return tuple(self._variant(line, turn) for turn, line in itertools.product(range(self.turns(lines)), lines))

    def plain_text(self, caption: str) -> str:
        """Return the text without randomness: the first line and the first choices, with every tag in its place."""
        return replace(self, shuffle=False, tag_dropout=0)._variant(self.lines(caption)[0], None)

    def _variant(self, line: str, turn: int | None) -> str:
        text = _resolve_wildcards(line, turn) if self.wildcards else line
        if self.by_tag or (self.keep_separator and self.keep_separator in text):
            text = self.joiner.join(self._shuffle_and_drop(text, random.Random(f"{turn} {line}")))
        if self.separator == " ":
            text = text.replace(_INNER_SPACE, " ")
        if self.group_separator:
            text = text.replace(self.group_separator, self.separator)
        if self.trigger and not re.search(whole_word(self.trigger), text):
            text = self.trigger + self.joiner + text if text else self.trigger
        return text

    def _shuffle_and_drop(self, text: str, rng: random.Random) -> list[str]:
        if self.keep_separator and self.keep_separator in text:
            first, free, *rest = map(self.tags, text.split(self.keep_separator))
            last = [tag for part in rest for tag in part]
        else:
            tags = self.tags(text)
            first = tags[: self.keep_tags]
            free = tags[self.keep_tags :]
            last = []
        if self.trigger in free and self.by_tag:
            free.remove(self.trigger)
            first.append(self.trigger)
        if self.shuffle:
            rng.shuffle(free)
        return [*first, *(tag for tag in free if rng.random() >= self.tag_dropout), *last]
