"""Which files are a run's: `name` or `name_2` and so on, and whether it is finished, can go on, or starts anew."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ..errors import AnimaError
from ..formats.files import numbered
from ..formats.metadata import FORM_KEY, PLANNED_KEY, RECIPE_KEY, RUN_KEY, STEPS_KEY
from ..formats.tensor_file import SUFFIX, open_weights
from .identity import Identity

STATE_SUFFIX = ".state"
"""It is a safetensors file, under a name that ComfyUI's loaders do not list."""
TO_GO_ON = "To train it further, set another number of steps."
_MOST_NUMBERS = 100_000


class Place(NamedTuple):
    result: Path
    is_finished: bool = False
    state: Path | None = None
    """What to go on from. It is another result's, if that one is being extended."""
    message: str = ""
    ends_at: int | None = None
    """Where the run was finished early, if it is only saved anew."""


def metadata_of(path: Path) -> Mapping[str, str]:
    try:
        return open_weights(path).metadata
    except AnimaError:
        return {}


def steps_in(metadata: Mapping[str, str]) -> int:
    written = metadata.get(STEPS_KEY, "")
    return int(written) if written.isdecimal() else 0


def checkpoint_path(result: Path, step: int) -> Path:
    return result.with_name(f"{result.stem}-step{step:06}{SUFFIX}")


def best_path(result: Path) -> Path:
    return result.with_name(f"{result.stem}-best{SUFFIX}")


def checkpoints_of(result: Path) -> dict[int, Path]:
    """By their steps, in order."""
    pattern = re.compile(re.escape(result.stem) + r"-step([0-9]{6,})")
    found = ((pattern.fullmatch(path.stem), path) for path in result.parent.glob(f"*-step*{SUFFIX}"))
    return dict(sorted((int(match[1]), path) for match, path in found if match))


def _used(folder: Path, name: str) -> list[Path]:
    """The results' paths under this name that have a result or a state, in order."""
    pattern = re.compile(rf"{re.escape(name)}(?:_([0-9]+))?")
    files = (path for suffix in (SUFFIX, STATE_SUFFIX) for path in folder.glob(f"*{suffix}"))
    numbers = {path.stem: int(match[1] or 1) for path in files if (match := pattern.fullmatch(path.stem))}
    return [folder / f"{stem}{SUFFIX}" for stem in sorted(numbers, key=numbers.__getitem__)]


def _is_free(result: Path, key: str) -> bool:
    if result.exists() or result.with_suffix(STATE_SUFFIX).exists():
        return False
    beside = [*checkpoints_of(result).values(), *filter(Path.exists, [best_path(result)])]
    return all(metadata_of(path).get(RUN_KEY) == key for path in beside)


def _why_anew(used: list[Path], identity: Identity, total: int) -> str:
    files = [path for result in used for path in (result.with_suffix(STATE_SUFFIX), result) if path.exists()]
    known = {path: metadata_of(path) for path in files}
    for path, metadata in known.items():
        if path.suffix == STATE_SUFFIX and not metadata:
            return f"{path.name} cannot be read"
        if metadata.get(RUN_KEY) == identity.key:
            if steps_in(metadata) > total:
                return f"{path.name} is past step {total} already, and a run cannot go back"
            return f"{path.name} has no {path.stem}{STATE_SUFFIX} to go on from"
    for path in sorted(files, key=lambda path: -path.stat().st_mtime_ns):
        with suppress(KeyError, ValueError, TypeError):
            return f"since {path.stem}, {identity.differences(dict(json.loads(known[path][RECIPE_KEY])))}"
    return "the name is another run's"


def find_place(folder: Path, name: str, identity: Identity, form: str, total: int) -> Place:
    """`form` stands for how the result is saved. No file of another run is ever touched."""
    used = _used(folder, name)
    own = {result: m for result in used if (m := metadata_of(result)).get(RUN_KEY) == identity.key}
    done = {result: steps_in(m) for result, m in own.items() if str(total) in (m.get(STEPS_KEY), m.get(PLANNED_KEY))}
    for result in sorted(done, key=lambda result: -done[result]):
        if own[result].get(FORM_KEY) == form:
            early = f"This run was finished early, at step {done[result]} of {total}: {result}. {TO_GO_ON}"
            return Place(
                result, True, None, early if done[result] < total else f"This run is already finished: {result}"
            )

    free = next(path for path in islice(numbered(folder, name, SUFFIX), _MOST_NUMBERS) if _is_free(path, identity.key))
    states = {result: metadata_of(result.with_suffix(STATE_SUFFIX)) for result in used}
    usable = {r: steps_in(m) for r, m in states.items() if m.get(RUN_KEY) == identity.key and steps_in(m) <= total}
    if not usable:
        anew = f"This starts as a new run, {free.stem}: {_why_anew(used, identity, total)}."
        return Place(free, message=anew if used or free.stem != name else "")
    earlier = max(usable, key=lambda result: (usable[result], not result.exists()))
    state, step = earlier.with_suffix(STATE_SUFFIX), usable[earlier]
    if not earlier.exists():
        return Place(earlier, False, state, f"Resuming {earlier.stem} from step {step} of {total}.")
    if step < total and done.get(earlier) == step:
        return Place(free, False, state, f"Saving {earlier.name} anew, as {free.name}.", ends_at=step)
    doing = f"Extending {earlier.name} from step {step} to {total}" if step < total else f"Saving {earlier.name} anew"
    return Place(free, False, state, f"{doing}, as {free.name}.")
