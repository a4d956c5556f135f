"""Freeing the room that finished runs' states and unchosen checkpoints take."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..base.callbacks import QUIET
from ..base.errors import amount_of
from ..base.files import delete
from ..base.locks import is_held
from ..base.messages import say
from ..runs.files import best_path
from ..runs.folder import RunFolder
from ..runs.overview import files_of, size_of
from ..runs.record import RunRecord, name_lock
from ..training.checkpoints.output_paths import choosing_names
from ..weights.metadata import ASKED_KEY
from ..weights.tensor_file import SUFFIX


class Tidying(NamedTuple):
    paths: Sequence[Path]
    size: int
    is_done: bool

    def as_text(self) -> str:
        if not self.paths:
            return say("There is nothing to delete.")
        files = say("{count} file{s}", count=len(self.paths), s="" if len(self.paths) == 1 else "s")
        if self.is_done:
            return say("Deleted {files}, which frees {size}.", files=files, size=amount_of(self.size))
        return say(
            "Deleting {files} would free {size}: finished runs' states and unchosen checkpoints. Those "
            "runs could then no longer be extended.",
            files=files,
            size=amount_of(self.size),
        )


def _needed(run: RunFolder) -> Iterator[Path]:
    """An unfinished run needs all that it has, and all of the runs that it extends."""
    if not (run.is_finished and run.record) or is_held(name_lock(run.result.parent, run.record.name)):
        yield from (path for result, _ in run.lineage for path in files_of(RunFolder(result)))
        return
    yield run.final
    if not run.final.exists():  # its result was moved away, and may be lost
        yield from (checkpoint.path for checkpoint in run.checkpoints()[-1:])
    if report := run.report():
        yield report.recommended
    if not run.current_report():
        yield best_path(run.result)


def _is_spare(record: RunRecord, path: Path) -> bool:
    """Only a file that carries the run's id is its own."""
    if path.is_symlink() or not (
        path == record.state or (path.suffix == SUFFIX and path.stem.startswith(f"{record.result.stem}-"))
    ):
        return False
    metadata = record.own_metadata(path)
    return bool(metadata) and (path == record.state or ASKED_KEY not in metadata)


def _spare_in(folder: Path) -> list[tuple[RunRecord, Path]]:
    runs = RunFolder.all_in(folder)
    needed = {path for run in runs for path in _needed(run)}
    own = ((run.record, path) for run in runs if run.record for path in sorted(files_of(run)))
    return [(record, path) for record, path in own if path not in needed and _is_spare(record, path)]


def tidy(folders: Sequence[Path], for_real: bool) -> Tidying:
    """Without `for_real`, only say what would go."""
    paths = []
    size = 0
    for folder in filter(Path.is_dir, folders):
        with choosing_names(folder, QUIET):  # no run starts to extend one of these meanwhile
            for record, path in _spare_in(folder):
                own = size_of([path])
                if for_real:
                    delete(path, record.owns)
                if not (for_real and path.exists()):
                    paths.append(path)
                    size += own
    return Tidying(paths, size, for_real)
