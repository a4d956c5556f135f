"""Naming a new model file so that the host's loaders find it, and not another file of that name."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import torch

from ...anima_core import AnimaError
from ...anima_core.base.callbacks import ignore
from ...anima_core.base.files import numbered, require_file_name
from ...anima_core.base.messages import say
from ...anima_core.runs.lora_file import LoraFile
from ...anima_core.weights.lazy import Weights
from ...anima_core.weights.tensor_file import SUFFIX, open_weights
from . import fingerprints, paths

EXPORTS = "anima_runs"
"""The folder in `output` for exported runs."""
PUBLISHED = "anima_published"
TRAINED = fingerprints.Ledger()
"""The training nodes' files, by the run's name."""


def shadowing_file(kind: str, path: Path) -> Path | None:
    """The file that a loader would take for the name of `path`, if that is another one."""
    first = next(iter(paths.model_copies(kind, path.name)), path)
    return None if first.resolve() == path.resolve() else first


class ListedName(str):
    """A file's name for the host's loaders. Another folder may have that name too, so our nodes go by the rest."""

    file: LoraFile


def name_for_loaders(file: LoraFile, note: Callable[[str], None] = ignore) -> ListedName:
    """Find the name that the loaders list a file under, and note if they would take another file for it."""
    path = file.path
    kind = file.method.folder
    listed = (name for name in paths.model_names(kind) if Path(name).name == path.name)
    name = ListedName(next((name for name in listed if path in paths.model_copies(kind, name)), path.name))
    name.file = file
    if (other := next(iter(paths.model_copies(kind, name)), path)).resolve() != path.resolve():
        note(
            say("Loaders take {other} for the name {name}. Rename that file to load this one.", other=other, name=name)
        )
    return name


def lora_file(name: str) -> LoraFile:
    """The file that one of our nodes has handed on, or else the one that a loader takes for the name."""
    return name.file if isinstance(name, ListedName) else LoraFile(paths.model_path("loras", name))


def _candidates(kind: str, name: str) -> Iterator[Path]:
    return (path for path in numbered(paths.output_folder(kind), name, SUFFIX) if not shadowing_file(kind, path))


def _holds(path: Path, weights: Weights) -> bool:
    with suppress(AnimaError):
        stored = open_weights(path)
        is_alike = stored.entries == weights.entries
        return is_alike and all(torch.equal(stored.read(key), weights.read(key).cpu()) for key in weights.entries)
    return False


class ResultName:
    """Chooses a tool's file once its weights are known. A file that holds them already is used again."""

    def __init__(self, kind: str, given: str, derived: str, with_rank: bool = False) -> None:
        self.kind = kind
        self.name = given.removesuffix(SUFFIX) or derived
        require_file_name(say("The name"), self.name)
        self.with_rank = with_rank and not given.removesuffix(SUFFIX)
        self.path = next(path for path in _candidates(kind, self.name) if not path.exists())

    def choose(self, weights: Weights, rank: int) -> Path:
        name = f"{self.name}_rank{rank}" if self.with_rank and rank else self.name
        self.path = next(path for path in _candidates(self.kind, name) if not path.exists() or _holds(path, weights))
        return self.path
