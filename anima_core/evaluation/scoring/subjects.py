"""Making prompts that put a caption's subject into a new setting."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle

from ...data.sources.captions import CaptionSettings
from ...data.sources.triggers import has_trigger, is_generic, tidy_commas
from ...weights.metadata import trigger_words

_COMMON_SHARE = 0.6
_LEADING_TAGS = 2
_MAX_COMMON_TAGS = 12
_MAX_TAG_WORDS = 4

_PLACE = (
    r"\b(?:background|backdrop|indoor|outdoor|sky|day|night|sunset|beach|ocean|sea|underwater|forest|park|garden|field"
    r"|grass|snow|desert|city|street|\w*room|library|bookshelf|kitchen)s?"
)
_PLACE_TAG = re.compile(f"{_PLACE}$", re.IGNORECASE)
_PLACE_PHRASE = re.compile(
    r"\b(?:set )?(?:on|in|at|against|inside|under|over|with|in front of) (?:an?|the) "
    rf"(?:(?!(?:of|on|in|at|with)\b)[\w-]+,? ){{0,3}}?{_PLACE}(?=[,.;]|$| (?:and|with|at|on|in|under|while|near)\b)",
    re.IGNORECASE,
)
_BACKGROUND_SENTENCE = re.compile(r"(?<=\.) The background (?:is|has)\b[^.]*", re.IGNORECASE)
_ARTICLE = re.compile(r"\b(?:an?|the)\b", re.IGNORECASE)


def is_sentence(parts: Sequence[str]) -> bool:
    """Whether a caption's commas are punctuation, and not only the gaps between tags."""
    return any(len(part.split()) > _MAX_TAG_WORDS or _ARTICLE.match(part) for part in parts)


def _without_places(sentences: str) -> str:
    """Remove the phrases that name a place. All else stays, since any word may be the subject."""
    text = _PLACE_PHRASE.sub("", _BACKGROUND_SENTENCE.sub("", sentences))
    return tidy_commas(re.sub(r"[ ,.]*\.|\s+(?=,)", lambda gap: gap[0][-1].strip(), text)).strip(". ")


def _subject_tags(tags: Sequence[str], common: set[str], trigger: str) -> list[str]:
    """Keep the trigger, generic tags, the first tags that show something, and the common ones. Places go."""
    own = [tag for tag in tags if any(has_trigger(tag, word) for word in trigger_words([trigger]))]
    shown = [tag for tag in tags if tag not in own and not _PLACE_TAG.search(tag)]
    particular = [tag for tag in shown if not is_generic(tag)]
    shared = [tag for tag in particular[_LEADING_TAGS:] if tag in common]
    kept = {*own, *filter(is_generic, shown), *particular[:_LEADING_TAGS], *shared[:_MAX_COMMON_TAGS]}
    return [tag for tag in tags if tag in kept]


def subjects_of(captions: Sequence[str], wording: CaptionSettings, trigger: str) -> list[str]:
    """Cut each caption down to what it shows, without any place."""
    tag_lists = [wording.tags(caption) for caption in captions]
    counts = Counter(tag for tags in tag_lists for tag in set(tags))
    common = {tag for tag, count in counts.items() if count >= _COMMON_SHARE * len(captions)}
    subjects = []
    for tags in tag_lists:
        if is_sentence(tags):
            subject = _without_places(", ".join(tags))
        else:
            subject = ", ".join(_subject_tags(tags, common, trigger))
        if trigger and not has_trigger(subject, trigger):
            subject = tidy_commas(f"{trigger}, {subject}")
        subjects.append(subject)
    return subjects


def rare_in(captions: Sequence[str], requests: Mapping[str, str]) -> Iterator[str]:
    """Repeat the requests without end. Those whose pattern most captions match are left out."""

    def is_rare(pattern: str) -> bool:
        return sum(bool(re.search(pattern, caption, re.IGNORECASE)) for caption in captions) <= len(captions) / 2

    return cycle([request for request, pattern in requests.items() if is_rare(pattern)] or requests)
