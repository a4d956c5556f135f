"""Naming a sweep's runs. A name follows from the run's own values, so adding a value renames no other run."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from ...base.hashing import key_of
from ...interop.tries import Choice
from ...runs.folder import RunFolder

_MAX_BYTES, _MAX_VALUE = 100, 24
"""Windows allows 259 characters in a path, and a preview's adds about 45 to the name."""
_PLAIN = re.compile(r"[a-z0-9]+([.-][a-z0-9]+)*")
_AMBIGUOUS_END = re.compile(r"(-(step)?[0-9]{6,}|-best|\.safetensors|\.ckpt)$")
"""It would read as a checkpoint of another run, or as a file's suffix."""


def shortened(name: str) -> str:
    if len(encoded := name.encode(errors="replace")) <= _MAX_BYTES:
        return name
    return f"{encoded[: _MAX_BYTES - 9].decode(errors='ignore')}+{key_of(name)[:8]}"


def _spelled(value: object) -> str:
    if isinstance(value, list | tuple):
        return "x".join(map(_spelled, value))
    if isinstance(value, Path):
        return value.as_posix()
    if isinstance(value, bool | float):
        return str(value).lower().removesuffix(".0").replace("e+", "e")
    return str(value)


def _part(choice: Choice) -> str:
    """A value that a file name cannot hold, or that Windows would confuse by its case, gets a hash."""
    meaning = choice.meaning
    key = choice.key.rpartition(".")[2]
    text = _spelled(meaning[0] if choice.key == "resolution" and meaning[:1] == meaning[1:] else meaning)
    if len(text) > _MAX_VALUE or not _PLAIN.fullmatch(text) or _AMBIGUOUS_END.search(text):
        words = re.findall(r"[a-z0-9]+", (meaning.stem if isinstance(meaning, Path) else text).lower())
        text = f"{'-'.join(words)[:_MAX_VALUE]}+{key_of(text)[:6]}"
    return f"{key}={text}"


def run_name(name: str, choices: Iterable[Choice]) -> str:
    """Such as `cat-learning_rate=0.0001-network_dim=8`, in whichever order and spelling they were given."""
    return shortened("-".join([name, *map(_part, sorted(choices))]))


def sweep_stem(name: str, choices: Iterable[Choice]) -> str:
    """Name the table and the grid after the keys, so that a sweep of other keys does not replace them."""
    return shortened("-".join([name, *(choice.key.rpartition(".")[2] for choice in sorted(choices))]))


def comparison_name(runs: Sequence[RunFolder]) -> str:
    return shortened("-vs-".join(run.name for run in runs))
