"""From a caption to the texts that are trained.

Text is always cached, so chance acts ahead of time: a caption has a fixed set of variants, and each showing picks
one. They follow from the caption alone, so every run shares them, and asking for more keeps those that exist.
"""

from __future__ import annotations

import itertools
import random
import re
from dataclasses import dataclass, replace

from ...base.errors import require

TRIGGER_MARK = "[trigger]"
MAX_VARIANTS = 1000
_CHOICE = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")
_SCORE_TAG = r"\bscore_\d+(?:_up)?\b"
_WORD = re.compile(r"[^\s,;{}|]+")
_TWO_LETTERS = re.compile(r"[^\W_]{2}")  # which no emoticon has


def tidy(caption: str) -> str:
    return "\n".join(line.strip() for line in caption.replace("\xa0", " ").split("\n")).strip()


def _whole(word: str) -> str:
    """Only Latin letters count as its neighbours, because Japanese and Chinese have no spaces between words."""
    return rf"(?<![A-Za-z0-9_]){re.escape(word)}(?![A-Za-z0-9_])"


def without_underscores(text: str, spare: str = "") -> str:
    """`long_hair` becomes `long hair`. Score tags, emoticons such as `^_^` and the word `spare` stay."""

    def spaced(word: re.Match[str]) -> str:
        return word[0].replace("_", " ") if _TWO_LETTERS.search(word[0]) else word[0]

    parts = re.split(f"({_SCORE_TAG}|{_whole(spare)})" if spare else f"({_SCORE_TAG})", text)
    return "".join(part if index % 2 else _WORD.sub(spaced, part) for index, part in enumerate(parts))


def _resolved(line: str, turn: int | None) -> str:
    """Choose from each `{a|b}`. Over successive turns no option comes twice before all have come. None is the first."""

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
class CaptionSettings:
    trigger: str = ""
    """Replaces `[trigger]`, and goes first in any text that lacks it."""
    prefix: str = ""
    suffix: str = ""
    separator: str = ","
    keep_tags: int = 0
    """So many leading tags, the prefix's included, are neither shuffled nor dropped."""
    keep_separator: str = ""
    """What precedes it is kept first, and what follows a second one is kept last."""
    group_separator: str = ""
    """Joins tags that are shuffled and dropped as one."""
    shuffle: bool = False
    tag_dropout: float = 0.0
    wildcards: bool = False
    """Each line is a caption of its own, and `{a|b}` is a choice."""
    clean_underscores: bool = False
    variants: int = 8

    def __post_init__(self) -> None:
        require(bool(self.separator), "The separator of tags (caption_separator) cannot be empty.")
        require(self.keep_tags >= 0, f"The number of kept tags (keep_tokens) must be 0 or more, not {self.keep_tags}.")
        require(0 <= self.tag_dropout <= 1, f"Tag dropout must be from 0 to 1, not {self.tag_dropout}.")
        require(
            1 <= self.variants <= MAX_VARIANTS,
            f"caption_variants must be from 1 to {MAX_VARIANTS}, not {self.variants}.",
        )

    @property
    def by_tag(self) -> bool:
        return self.shuffle or self.tag_dropout > 0

    def tags(self, text: str) -> list[str]:
        return [tag for line in text.split("\n") for tag in map(str.strip, line.split(self.separator)) if tag]

    def _cleaned(self, caption: str) -> str:
        caption = caption.replace(TRIGGER_MARK, self.trigger or TRIGGER_MARK)
        return without_underscores(caption, self.trigger) if self.clean_underscores else caption

    def caption_tags(self, caption: str) -> list[str]:
        """For counting: a caption's own tags, without the marks between them."""
        caption = self._cleaned(caption)
        for mark in filter(None, (self.keep_separator, self.group_separator)):
            caption = caption.replace(mark, "\n")
        return self.tags(caption)

    def lines(self, caption: str) -> list[str]:
        """The alternatives, each with the prefix and suffix."""
        caption = self._cleaned(caption)
        lines = [line for line in caption.split("\n") if line] if self.wildcards else [caption]
        return [" ".join(filter(None, (self.prefix.strip(), line, self.suffix.strip()))) for line in lines or [""]]

    def turns(self, lines: list[str]) -> int:
        """How many variants each line gets. It is the same for all, so that no line is favoured or left out."""
        by_chance = self.by_tag or (self.wildcards and any("|" in line for line in lines))
        return -(-self.variants // len(lines)) if by_chance else 1

    def texts(self, caption: str) -> tuple[str, ...]:
        """Equally likely variants, of which some may be the same."""
        lines = self.lines(caption)
        return tuple(self._variant(line, turn) for turn, line in itertools.product(range(self.turns(lines)), lines))

    def plain_text(self, caption: str) -> str:
        """One text with nothing left to chance: the first line and choices, with every tag in its place."""
        return replace(self, shuffle=False, tag_dropout=0)._variant(self.lines(caption)[0], None)

    def _variant(self, line: str, turn: int | None) -> str:
        text = _resolved(line, turn) if self.wildcards else line
        if self.by_tag or (self.keep_separator and self.keep_separator in text):
            text = ", ".join(self._arranged(text, random.Random(f"{turn} {line}")))
        if self.group_separator:
            text = text.replace(self.group_separator, self.separator)
        if self.trigger and not re.search(_whole(self.trigger), text):
            text = f"{self.trigger}, {text}" if text else self.trigger
        return text

    def _arranged(self, text: str, rng: random.Random) -> list[str]:
        if self.keep_separator and self.keep_separator in text:
            first, free, *rest = map(self.tags, text.split(self.keep_separator))
            last = [tag for part in rest for tag in part]
        else:
            tags = self.tags(text)
            first, free, last = tags[: self.keep_tags], tags[self.keep_tags :], []
        if self.trigger in free and self.by_tag:
            free.remove(self.trigger)
            first.append(self.trigger)
        if self.shuffle:
            rng.shuffle(free)
        return [*first, *(tag for tag in free if rng.random() >= self.tag_dropout), *last]
