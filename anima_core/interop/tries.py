"""A sweep's `KEY=A,B`: the values to try for a run-file key, or for one entry of its lists of arguments."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ..base.errors import AnimaError, Problems, require
from ..base.settings import settings_of, walk
from ..base.values import unknown_key
from ..data.cache.settings import CacheSettings
from ..data.media.views import PictureSettings
from ..data.sources.captions import CaptionSettings
from ..methods.lora.network_args import NETWORK_KEYS
from ..training.settings import TrainSettings
from .flags import ARGUMENT_LISTS, flag_value
from .guis.translation import usual_name
from .literals import literal
from .run_keys import RUN_KEYS

MAX_RUNS = 64
_QUOTES = {"'": "'", '"': '"', "“": "”"}
_OPENING = "(["
_CLOSING = ")]"
_DATASET_INPUTS = {"repeats": "dataset_repeats", "caption_dropout": "caption_dropout_rate", "buckets": "enable_bucket"}
_OPTIMIZER_ENTRIES = ("weight_decay", "betas", "eps", "d_coef")
_PLACES = ("output_name", "output_dir", "cache_dir", "device")


class Choice(NamedTuple):
    """One value of one key."""

    key: str
    """As in a run file. An entry of a list of arguments is written like `optimizer_args.weight_decay`."""
    label: str
    """The key as it was typed."""
    text: str
    """The value as it was typed, without quotes."""

    def __str__(self) -> str:
        return f"{self.label}={self.text}"

    @property
    def value(self) -> Any:
        """As a flag gives it."""
        if "." in self.key:
            return self.text
        listed = literal(self.text) if self.text.startswith(tuple(_OPENING)) else None
        return list(listed) if isinstance(listed, list | tuple) else flag_value(self.key, [self.text])

    @property
    def meaning(self) -> Any:
        """The value as it is read, which is the same for `1e-4` and `0.0001`."""
        if "." in self.key:
            return literal(self.text)
        with suppress(KeyError, ValueError, AnimaError):  # reading the run reports it
            return RUN_KEYS.fields[self.key].parser(self.value)
        return self.value

    @property
    def names_a_file(self) -> bool:
        meaning = self.meaning
        return any(isinstance(one, Path) for one in (meaning if isinstance(meaning, tuple) else [meaning]))


Try = tuple[Choice, ...]
"""The values of one key."""


@cache
def _short_names() -> dict[str, str]:
    """Map the nodes' inputs, and the bare entries of the lists of arguments, to keys. Of equal names the first wins."""
    pairs = [
        (declared.widget.name, f"network_args.{declared.key}" if declared.in_network_args else declared.key)
        for cls in (TrainSettings, CacheSettings, CaptionSettings, PictureSettings)
        for _, group, _ in walk("", cls)
        for declared in settings_of(group)
        if declared.widget and declared.widget.name.isidentifier()
    ]
    names = {name: f"network_args.{name}" for name in NETWORK_KEYS.fields}
    names |= {name: key for name, key in reversed(pairs) if name != "auto_learning_rate"}
    return names | _DATASET_INPUTS | {name: f"optimizer_args.{name}" for name in _OPTIMIZER_ENTRIES}


def _key_of(label: str) -> str:
    name, dot, entry = label.replace("-", "_").partition(".")
    if dot:
        require(
            name in ARGUMENT_LISTS and entry.isidentifier(),
            f"{label} is no key. An entry is written like network_args.rank_dropout or optimizer_args.weight_decay.",
        )
        return f"{name}.{entry}"
    key = name if name in RUN_KEYS.known else _short_names().get(name) or usual_name(name, RUN_KEYS)
    if "." not in key and key not in RUN_KEYS.known:
        raise unknown_key(label, RUN_KEYS.known | _short_names().keys(), RUN_KEYS.hints)
    require(key not in _PLACES, f"{label} cannot be tried: it says where a run goes, and not what it learns.")
    return key


def _split(written: str) -> Iterator[str]:
    """Split at the commas outside brackets and quotes. An apostrophe within a word opens no quote."""
    start = 0
    depth = 0
    closing = ""
    for place, character in enumerate(written):
        if closing:
            closing = "" if character == closing else closing
        elif character in _QUOTES and written[start:place].rstrip()[-1:] in ("", ",", *_OPENING):
            closing = _QUOTES[character]
        elif character == "," and not depth:
            yield written[start:place].strip()
            start = place + 1
        else:
            depth = max(depth + (character in _OPENING) - (character in _CLOSING), 0)
    require(not (depth or closing), f"{written.strip()} has a bracket or a quote that is not closed.")
    yield written[start:].strip()


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and _QUOTES.get(text[0]) == text[-1] else text


def _parse(written: str) -> Try:
    match = re.fullmatch(r"\s*-*([\w.-]+)\s*=(.*)", written, re.S)
    if not match:
        raise AnimaError(f"{written.strip()!r} must be a key and its values, like learning_rate=1e-4,2e-4.")
    label = match[1]
    key = _key_of(match[1])
    texts = list(_split(match[2]))
    require(all(texts), f"{label} has an empty value. Remove the spare comma, or write '' to leave the key unset.")
    choices = tuple(Choice(key, label, _unquoted(text)) for text in texts)
    for first, second in itertools.combinations(choices[: MAX_RUNS + 1], 2):
        require(first.meaning != second.meaning, f"{label} has one value twice: {first.text} and {second.text}.")
    require(
        key != "optimizer_args.betas" or not any(isinstance(choice.meaning, int | float) for choice in choices),
        "Put each pair of betas in brackets, like betas=(0.9,0.99),(0.9,0.999).",
    )
    return choices


def parse_tries(written: Iterable[str]) -> list[Try]:
    """Parse texts such as `learning_rate=1e-4,2e-4`. A value that has commas is in brackets or quotes."""
    tries = list[Try]()
    problems = Problems()
    for one in written:
        with problems.collecting():
            choices = _parse(one)
            is_new = all(choices[0].key != other[0].key for other in tries)
            require(is_new, f"{choices[0].label} is tried twice. List all its values in one place.")
            tries.append(choices)
    problems.raise_any()
    count = math.prod(map(len, tries))
    require(count > 1, "A sweep needs a key with two values or more, like learning_rate=1e-4,2e-4.")
    require(
        count <= MAX_RUNS,
        f"Every combination is trained, which would be {count:,} runs. The limit is {MAX_RUNS}. Try fewer values.",
    )
    return tries


def combinations(tries: Sequence[Try]) -> list[tuple[Choice, ...]]:
    """List every combination. The first key changes slowest."""
    return list(itertools.product(*tries))
