"""Finding what a run has left on disk: its checkpoints and previews, in the order of their steps."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..formats.metadata import RUN_KEY, VALIDATION_KEY
from ..formats.tensor_file import SUFFIX
from .log import LOG_SUFFIX
from .places import STATE_SUFFIX, metadata_of, steps_in
from .previews import FOLDER

_PART = re.compile(r"(?P<run>.+)-(?:step(?P<step>[0-9]{6,12})|(?P<epoch>[0-9]{6})|(?P<best>best))")
_PREVIEW = re.compile(r"(?P<run>.+)-step(?P<step>[0-9]{6,12})-(?P<number>[0-9]{2,3})-seed[0-9]+\.(png|mp4)")
_NUMBER = re.compile(r"_([0-9]{1,6})$")


class Checkpoint(NamedTuple):
    path: Path
    step: int
    """0 where the file does not say."""
    label: str
    validation_loss: float | None = None
    is_best: bool = False


def result_of(path: Path) -> Path:
    """From any of a run's files, also sd-scripts'. A file with a log is a result, whatever its name ends in."""
    match = _PART.fullmatch(path.stem)
    return path.with_stem(match["run"]) if match and not path.with_suffix(LOG_SUFFIX).exists() else path


def runs_named(folder: Path, name: str) -> list[Path]:
    """The results' paths of `name`, `name_2` and so on that have begun. The one that trained last is last."""
    logs = {log: log.name.removesuffix(LOG_SUFFIX) for log in folder.glob(f"*{LOG_SUFFIX}")}
    own = sorted((log.stat().st_mtime_ns, stem) for log, stem in logs.items() if name in (stem, _NUMBER.sub("", stem)))
    return [folder / f"{stem}{SUFFIX}" for _, stem in own]


def _own_files(result: Path) -> list[Path]:
    return [path for path in sorted(result.parent.glob(f"*{SUFFIX}")) if result in (path, result_of(path))]


def _identity(result: Path) -> str | None:
    files = [result, result.with_suffix(STATE_SUFFIX), *_own_files(result)]
    return next(filter(None, (metadata_of(path).get(RUN_KEY) for path in files)), None)


def lineage(result: Path, identity: str | None = None) -> list[Path]:
    """It, and then the results that it may extend: those of the same run under lower numbers."""
    match = _NUMBER.search(result.stem)
    identity = match and (identity or _identity(result))
    if not (match and identity):
        return [result]
    name = result.stem[: match.start()]
    numbers = {run: int(run.stem[len(name) + 1 :] or 1) for run in runs_named(result.parent, name)}
    lower = sorted((run for run in numbers if numbers[run] < int(match[1])), key=numbers.__getitem__, reverse=True)
    return [result, *(run for run in lower if _identity(run) == identity)]


def _checkpoint(path: Path, result: Path, is_last: bool) -> Checkpoint:
    metadata, part = metadata_of(path), None if path == result else _PART.fullmatch(path.stem)
    step = int(part["step"]) if part and part["step"] else steps_in(metadata)
    label = f"epoch {int(part['epoch'])}" if part and part["epoch"] else f"step {step}" if step else path.stem
    try:
        loss = float(metadata[VALIDATION_KEY])
    except (KeyError, ValueError):
        loss = None
    return Checkpoint(path, step, label + ", final" * (is_last and not part), loss, bool(part and part["best"]))


def checkpoints_of_run(result: Path) -> list[Checkpoint]:
    """One for each step, with the result last. It need not exist yet."""
    found: list[Checkpoint] = []
    for run in lineage(result):
        own = [_checkpoint(path, run, run == result) for path in _own_files(run)]
        first = min((c.step for c in found if not c.is_best), default=None)
        has_best = any(c.is_best for c in found)
        found += [c for c in own if (first is None or c.step < first) and not (c.is_best and has_best)]
    best = {c.step for c in found if c.is_best}
    by_step = {c.step or c.path: c for c in sorted(found, key=lambda c: (c.path == result, not c.is_best))}
    ordered = sorted(by_step.values(), key=lambda c: (c.path == result, c.step, c.path.name))
    return [c._replace(label=f"{c.label}, best", is_best=True) if c.step in best else c for c in ordered]


def spread(checkpoints: list[Checkpoint], most: int) -> list[Checkpoint]:
    """The last, the best, and an even choice of the rest."""
    count = len(checkpoints)
    if count <= most:
        return checkpoints
    chosen = [round((index + 1) * count / most) - 1 for index in range(most)]
    for best in (index for index, one in enumerate(checkpoints) if one.is_best and index not in chosen and most > 1):
        chosen[min(range(most - 1), key=lambda place: abs(chosen[place] - best))] = best
    return [checkpoints[index] for index in sorted(chosen)]


def previews_of_run(result: Path, identity: str | None = None) -> Iterator[tuple[int, int, Path]]:
    """Each with its step and its prompt's index. Of two for the same place, the later one counts."""
    runs = {run.stem for run in lineage(result, identity)}
    found = ((_PREVIEW.fullmatch(path.name), path) for path in (result.parent / FOLDER).glob("*-step*"))
    own = [(match, path) for match, path in found if match and match["run"] in runs]
    for match, path in sorted(own, key=lambda pair: pair[1].stat().st_mtime_ns):
        yield int(match["step"]), int(match["number"]) - 1, path
