"""Taking in runs that were trained elsewhere. Each gets a free name, so no file is ever replaced."""

from __future__ import annotations

import filecmp
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from ...base.callbacks import QUIET
from ...base.errors import AnimaError, amount_of, require
from ...base.files import atomic, atomic_files, link_or_copy, numbered, sweep, work_folder
from ...data.intake.archive import UNREADABLE, Incoming, unpacked
from ...data.intake.uploads import UNPACKED_TIMES, require_room
from ...evaluation.scoring.store import copy_scores
from ...methods.contract import method_of
from ...runs.files import preview_files, weight_files
from ...runs.folder import RunFolder
from ...runs.record import RunRecord, records_named
from ...training.checkpoints.output_paths import choosing_names, is_free
from ...training.identity import method_in
from ...weights.tensor_file import SUFFIX, open_weights
from .listing import NOT_TRAINED, Listing, list_runs
from .validate import validate_run

MAX_FILES = 200_000
"""A zip of the whole exported folder has its dataset, cache and Python environment too."""
_SPARE_BYTES = 2_000_000
"""Parsed JSON takes up to 30 times its size in RAM, so a small zip must not unpack to much more."""
_CHUNK_BYTES = 8 << 20


@dataclass(frozen=True)
class Destination:
    output: Path
    """It has each method's folder."""
    scratch: Path
    """For the unpacked copies. On the same disk as the others, they need no second copy."""
    is_taken: Callable[[Path], bool] = lambda result: False
    """Whether a result's name should be avoided although its folder lacks it."""
    origin_of: Callable[[RunRecord], dict[str, Any]] = lambda record: {}


class Arrival(NamedTuple):
    run: RunFolder
    is_new: bool
    """If not, all its files were there already."""


@dataclass
class Returned:
    runs: list[Arrival] = field(default_factory=list)
    left_out: dict[str, list[str]] = field(default_factory=dict)
    """The names of the rejected files, by reason."""

    def leave_out(self, name: str, reason: str) -> None:
        self.left_out.setdefault(reason, []).append(name)


def _unpack(files: Mapping[str, Incoming], folder: Path) -> None:
    for name, file in files.items():
        try:
            with atomic(folder / name, overwrite=False) as target, file.open() as source:
                shutil.copyfileobj(source, target, _CHUNK_BYTES)
        except (*UNREADABLE, NotImplementedError):
            raise AnimaError(f"{file.name} is damaged in the zip. Copy the zip again.") from None


def _moves(record: RunRecord, result: Path) -> Iterator[tuple[Path, Path]]:
    """Each file with its place under another result's name."""
    previews = (path for _, _, path in preview_files(record.result))
    for path in (*weight_files(record.result), *previews, record.log):
        inside = path.relative_to(record.result.parent)
        yield path, result.parent / inside.with_name(result.stem + inside.name.removeprefix(record.result.stem))


def _is_there(record: RunRecord, other: RunRecord) -> bool:
    pairs = _moves(record, other.result)
    return other.id == record.id and all(b.is_file() and filecmp.cmp(a, b, shallow=False) for a, b in pairs)


def _place(record: RunRecord, destination: Destination) -> Arrival:
    saved = [path for path in weight_files(record.result) if path != record.state]
    method = method_of(open_weights(saved[0])) if saved else method_in(record.recipe)
    folder = destination.output / method.folder
    with choosing_names(folder, QUIET):
        sweep(folder)
        if known := next((run for run in records_named(folder, record.name) if _is_there(record, run)), None):
            RunFolder(known.result).mark_latest()
            return Arrival(RunFolder(known.result), is_new=False)
        record = replace(record, is_exported=False, origin=destination.origin_of(record))
        candidates = (replace(record, result=result) for result in numbered(folder, record.name, SUFFIX))
        placed = next(one for one in candidates if is_free(one) and not destination.is_taken(one.result))
        with atomic_files(folder, last=placed.log.name) as staged:  # a run is listed by its log
            copy = replace(placed, result=staged / placed.result.name)
            copy.save()
            for source, target in _moves(record, copy.result):
                link_or_copy(source, target)
            copy_scores(record.result, copy.result)
    return Arrival(RunFolder(placed.result), is_new=True)


def _take(listing: Listing, destination: Destination) -> Returned:
    returned = Returned(left_out=dict(listing.left_out))
    with work_folder(destination.scratch) as scratch:
        require_room(scratch, listing.files())
        records = []
        for number, ((_, stem), files) in enumerate(listing.runs.items()):
            try:
                _unpack(files, folder := scratch / str(number))
                records.append(validate_run(folder / f"{stem}{SUFFIX}", returned.leave_out))
                require(not records[-1].is_waiting, NOT_TRAINED)
            except AnimaError as error:
                if len(listing.runs) == 1:
                    raise
                returned.leave_out(stem, str(error).rstrip("."))
        ready = sorted((record for record in records if not record.is_waiting), key=RunRecord.last_step)
        returned.runs = [_place(record, destination) for record in ready]
    return returned


def take_back_files(files: Sequence[Incoming], title: str, destination: Destination) -> Returned:
    """Store the runs among a folder's files. The furthest of them is last."""
    return _take(list_runs(files, title), destination)


def take_back_zip(archive: Incoming, destination: Destination) -> Returned:
    """Like `take_back_files`. The limit on the unpacked size is for the runs' files, as no others are unpacked."""
    with unpacked(archive, MAX_FILES, 1 << 63) as members:
        listing = list_runs(members, archive.name)
        size = sum(file.size for file in listing.files())
        largest = max(listing.files(), key=lambda file: file.size)
        require(
            size <= archive.size * UNPACKED_TIMES + _SPARE_BYTES,
            f"{archive.name} has {amount_of(archive.size)} and unpacks to {amount_of(size)}, far more than a run's "
            f"files do. The largest is {largest.name}. It was not unpacked.",
        )
        return _take(listing, destination)
