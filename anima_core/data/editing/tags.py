"""Changing single tags of a caption. All else in it stays as it was written."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from ..sources.captions import TRIGGER_MARK, CaptionSettings
from ..sources.triggers import is_generic
from ..sources.weights import bare, ungrouped

_SHARED = 0.8
_MIN_IMAGES = 5
_FULL_STOP = re.compile(r"(?<=[^\W\d]{2})[.。]$")
"""That of a sentence, and not of a name such as `c.c.`"""


def _pieces(caption: str, wording: CaptionSettings) -> list[str]:
    """Split into tags, at the even places, and what stands between them."""
    marks = sorted(filter(None, {wording.keep_separator, wording.group_separator, wording.separator}), key=len)[::-1]
    return re.split(rf"([ \t]*(?:{'|'.join(map(re.escape, marks))}|\n)[ \t]*)", ungrouped(caption))


def tags_of(caption: str, wording: CaptionSettings) -> list[str]:
    """List them without their weights."""
    return list(dict.fromkeys(filter(None, map(bare, _pieces(caption, wording)[::2]))))


def without_tags(caption: str, tags: Sequence[str], wording: CaptionSettings) -> str:
    """Remove each with a plain separator next to it, so that lines and `|||` stay where they are."""
    unwanted = set(map(bare, tags))
    if unwanted.isdisjoint(tags_of(caption, wording)):
        return caption
    pieces = _pieces(caption, wording)
    plain = {wording.separator.strip(), wording.group_separator or None}
    for at in reversed(range(0, len(pieces), 2)):
        if bare(pieces[at]) in unwanted:
            sides = [n for n in (at + 1, at - 1) if 0 < n < len(pieces) and pieces[n].strip(" \t") in plain]
            side = next((n for n in sides if pieces[n].strip() == wording.group_separator), sides[0] if sides else at)
            pieces[min(at, side) : max(at, side) + 1] = [] if sides else [""]
    return "".join(pieces).strip()


def with_tags(caption: str, tags: Sequence[str], wording: CaptionSettings, first: bool = False) -> str:
    """Add those that are missing. With wildcards each line is a caption, and gets them."""

    def added(text: str) -> str:
        new = [tag for tag in dict.fromkeys(tags) if bare(tag) not in tags_of(text, wording)]
        own = text if first else _FULL_STOP.sub("", text.removesuffix(wording.separator))
        return wording.joiner.join(filter(None, [*new, own] if first else [own, *new])) if new else text

    return "\n".join(map(added, filter(None, caption.split("\n")))) if wording.wildcards and caption else added(caption)


def renamed(caption: str, old: str, new: str, wording: CaptionSettings) -> str:
    """Rename a tag, which keeps its weight. Where the new one is there already, the two become one."""

    old = bare(old)

    def replaced(piece: str) -> str:
        if bare(piece) != old:
            return piece
        return piece.replace(old, new, 1) if old in piece and bare(new) == new else new

    def changed(text: str) -> str:
        tags = tags_of(text, wording)
        if old not in tags:
            return text
        if bare(new) != old and bare(new) in tags:
            return without_tags(text, [old], wording)
        return "".join(piece if at % 2 else replaced(piece) for at, piece in enumerate(_pieces(text, wording)))

    return "\n".join(map(changed, caption.split("\n"))) if wording.wildcards else changed(caption)


def shared_tags(captions: Sequence[Sequence[str]], trigger: str) -> list[str]:
    """List the tags that nearly all captions have, but for everyday ones and the trigger word.

    Without a `trigger`, a tag that comes first in nearly all is taken for one.
    """
    captions = [tags for tags in captions if tags]
    enough = max(_SHARED * len(captions), _MIN_IMAGES)
    leading = {tag for tag, count in Counter(tags[0] for tags in captions).items() if count >= enough and not trigger}
    counts = Counter(tag for tags in captions for tag in tags if tag not in (trigger, TRIGGER_MARK, *leading))
    return [tag for tag, count in counts.most_common() if count >= enough and not is_generic(tag)]
