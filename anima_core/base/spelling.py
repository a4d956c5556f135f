"""Finding the key that a misspelt one stands for. A key that only looks similar is never suggested."""

from __future__ import annotations

import re
from collections.abc import Collection
from difflib import SequenceMatcher

_FILLERS = frozenset({"n", "num", "use", "enable", "path", "dir", "rate", "of"})


def _words(key: str) -> list[str]:
    words = re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", "_", key).lower())
    return [word.removesuffix("s") for word in words]


def _likeness(first: str, second: str) -> float:
    return SequenceMatcher(None, first, second).ratio()


def near_key(key: str, known: Collection[str]) -> str | None:
    """Find a known key with the same words, but for typing errors, abbreviations, plurals and their order.

    A word that other keys have is no typing error, so `lora_type` is not `loss_type`, and `min_x` is not `max_x`.
    """
    vocabulary = {word for one in known for word in _words(one)}
    typed = _words(key)

    def could_be(word: str, wanted: str) -> bool:
        if word == wanted or (len(word) > 3 and wanted.startswith(word)):
            return True
        return word not in vocabulary and (sorted(word) == sorted(wanted) or _likeness(word, wanted) >= 0.75)

    def means(one: str) -> bool:
        wanted = _words(one)
        return "".join(typed) == "".join(wanted) or (
            all(word in _FILLERS or any(could_be(word, other) for other in wanted) for word in typed)
            and all(other in _FILLERS or any(could_be(word, other) for word in typed) for other in wanted)
        )

    return max(filter(means, sorted(known)), key=lambda one: _likeness(key.lower(), one), default=None)
