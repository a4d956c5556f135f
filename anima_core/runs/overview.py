"""What has become of each run in a folder. They may be on different datasets, so they are not ranked."""

from __future__ import annotations

import glob
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..base.errors import amount_of, require
from ..base.files import delete, write_bytes
from ..base.locks import is_held
from ..base.messages import say
from ..weights.tensor_file import SUFFIX
from .files import metadata_of, preview_files, steps_in
from .folder import RunFolder, result_of, source_name
from .log import LOG_SUFFIX, read_log
from .record import FAILED, FINISHED, TRAINING, name_lock
from .validation import is_worse, validation_losses

_FAILURE_SUFFIX = ".failure.json"
_FAILURE_KEY = "anima_failure"


@dataclass(frozen=True)
class RunSummary:
    name: str
    status: str
    verdict: str
    score: float | None = None
    size: int = 0
    """In bytes, with its state, checkpoints and previews."""
    recommended: Path | None = None
    thumbnail: Path | None = None
    sheet: Path | None = None
    zip: Path | None = None

    def as_json(self) -> dict[str, Any]:
        return {key: str(value) if isinstance(value, Path) else value for key, value in asdict(self).items()}

    def as_text(self) -> str:
        score = "" if self.score is None else f", score {self.score:.2f}"
        links = {"LoRA": self.recommended, "sheet": self.sheet, "zip": self.zip}
        lines = [self.verdict, *(f"{label}: {path}" for label, path in links.items() if path)]
        return "\n  ".join([f"{self.name}: {self.status}{score}, {amount_of(self.size)}", *lines])


def _failure_in(path: Path) -> str:
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(path.read_bytes())
        return str(stored["error"]) if stored[_FAILURE_KEY] == 1 else ""
    return ""


def record_failure(folder: Path, name: str, error: str) -> None:
    """Keep why a job has failed, which may be before it has a run. An empty error clears that."""
    path = folder / f"{name}{_FAILURE_SUFFIX}"

    def is_own(there: Path) -> bool:
        return bool(_failure_in(there))

    if error:
        write_bytes(path, json.dumps({_FAILURE_KEY: 1, "error": error}).encode(), overwrite=is_own)
    else:
        delete(path, is_own)


def failures_in(folder: Path) -> list[RunSummary]:
    errors = {path.name.removesuffix(_FAILURE_SUFFIX): _failure_in(path) for path in folder.glob(f"*{_FAILURE_SUFFIX}")}
    return [RunSummary(name, FAILED, error) for name, error in sorted(errors.items()) if error]


def files_of(run: RunFolder) -> Iterator[Path]:
    """List the files that are named after a run."""
    stem = glob.escape(run.name)
    yield from run.result.parent.glob(f"{stem}.*")
    yield from (path for path in run.result.parent.glob(f"{stem}-*{SUFFIX}") if result_of(path) == run.result)
    yield from (path for _, _, path in preview_files(run.result))


def size_of(paths: Iterable[Path]) -> int:
    size = 0
    for path in paths:
        with suppress(OSError):
            size += path.stat().st_size
    return size


def latest_zip(weights: Iterable[tuple[Path, int]], folders: Iterable[Path]) -> Path | None:
    """Find a publication of any of these files, each with its step. One that is older is that of a deleted run."""
    archives = [archive for folder in folders for archive in folder.glob("*.zip")]
    with suppress(OSError):
        own = [
            archive
            for path, step in weights
            for archive in archives
            if archive.name.startswith(f"{source_name(path, step)}-")
            and archive.stat().st_mtime >= path.stat().st_mtime
        ]
        return max(own, key=lambda archive: archive.stat().st_mtime_ns, default=None)
    return None


def is_training(run: RunFolder) -> bool:
    record = run.record
    return bool(record and record.status == TRAINING and is_held(name_lock(run.result.parent, record.name)))


def _unscored_verdict(run: RunFolder) -> str:
    if not run.is_finished:
        if not (record := run.record):
            return ""
        return say("It has reached step {step} of {total}.", step=record.last_step(), total=record.planned_steps)
    if is_worse(validation_losses(read_log(run.log))):
        return say("Ruined: by its validation loss, it has made the model worse.")
    return say("Not scored. Evaluate it, or compare its images.")


def summary_of(run: RunFolder, zip_folders: Sequence[Path]) -> RunSummary:
    status = TRAINING if is_training(run) else run.status
    report = run.current_report()
    recommended = run.final if status == FINISHED and run.final.exists() else None
    if report:
        recommended = report.recommended
    step = steps_in(metadata_of(recommended)) if recommended else 0
    previews = sorted(run.previews(), key=lambda preview: (preview[0] != step, -preview[0], preview[1]))
    return RunSummary(
        run.name,
        status,
        report.in_short if report else _unscored_verdict(run),
        report.best.scores.overall if report else None,
        size_of(files_of(run)),
        recommended,
        previews[0][2] if previews else None,
        report.sheet if report else None,
        latest_zip([(recommended, step)] if recommended else [], zip_folders),
    )


def run_folders(root: Path) -> list[Path]:
    """List `root` and the folders up to two levels below it that have runs, such as `output/loras`."""
    require(root.is_dir(), f"There is no folder {root}.")
    patterns = (f"{level}*{suffix}" for level in ("", "*/", "*/*/") for suffix in (LOG_SUFFIX, _FAILURE_SUFFIX))
    return sorted({path.parent for pattern in patterns for path in root.glob(pattern)})


def overview(root: Path) -> list[RunSummary]:
    """Summarise the runs in a folder, by name."""
    summaries = list[RunSummary]()
    for folder in run_folders(root.absolute()):
        zip_folders = [folder, *(other for other in folder.parent.glob("anima_*") if other.is_dir())]
        own = {run.name: summary_of(run, zip_folders) for run in RunFolder.all_in(folder)}
        summaries += (own | {failure.name: failure for failure in failures_in(folder)}).values()
    return sorted(summaries, key=lambda summary: summary.name)
