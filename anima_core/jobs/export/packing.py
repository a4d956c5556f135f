"""Writing the zips that go to another machine and come back."""

from __future__ import annotations

import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from ...base.callbacks import Observer, stop_if_asked
from ...base.files import atomic, work_folder
from ...base.marks import marked
from ...base.paths import readable
from ...data.sources.outputs import SHEET_SUFFIX
from ...evaluation.scoring.store import SCORES_SUFFIX, scores_path, sheet_path
from ...runs.files import preview_files, weight_files
from ...runs.folder import RunFolder
from ...runs.record import RunRecord

EXPORT_MARK, RESULTS_MARK = "Anima Nodes: exported run", "Anima Nodes: results"
_CHUNK_BYTES = 8 << 20


def write_zip(path: Path, files: Mapping[str, Path], mark: str, observer: Observer) -> None:
    """Images and weights hardly compress, so files are stored. It replaces only a zip with the same `mark`."""
    done = 0
    total = sum(file.stat().st_size for file in files.values() if file.is_file())
    with atomic(path, overwrite=marked(mark)) as stream, zipfile.ZipFile(stream, "w") as archive:
        archive.comment = mark.encode()
        for name, file in files.items():
            member = zipfile.ZipInfo.from_file(file, readable(name), strict_timestamps=False)
            if member.is_dir():
                archive.writestr(member, b"")
                continue
            with file.open("rb") as source, archive.open(member, "w") as target:
                while chunk := source.read(_CHUNK_BYTES):
                    stop_if_asked(observer)
                    done += target.write(chunk)
                    observer.progress("Packing", min(done, total), total, path.name)


def _files_of(run: RunRecord) -> Iterator[tuple[str, Path]]:
    """Each with its name in the zip. A result that had to be saved under another name gets its own back."""
    previews = sorted(path for _, _, path in preview_files(run.result))
    files = {path: path for path in (run.log, *weight_files(run.result), *previews)} | {run.result: run.saved}
    files |= {run.result.with_suffix(SCORES_SUFFIX): scores_path(run.result)}
    files |= {run.result.with_suffix(SHEET_SUFFIX): sheet_path(run.result)}
    return ((name.relative_to(run.result.parent).as_posix(), file) for name, file in files.items() if file.exists())


def pack_results(output: Path, path: Path, observer: Observer) -> list[RunRecord]:
    """Zip the runs in an output folder that have trained there, and return them. With none, no zip is written."""
    records = filter(None, (run.record for run in RunFolder.all_in(output)))
    runs = [run for run in records if not run.is_waiting and (run.last_step() > run.first_step or run.saved.exists())]
    with work_folder(path.parent) as work:
        files: dict[str, Path] = {}
        for run in runs:
            record = replace(run, result=work / run.result.name, origin={})  # a workflow stays on its machine
            record.save()
            files |= {record.path.name: record.path, **dict(_files_of(run))}
        if files:
            write_zip(path, {f"{path.stem}/{name}": file for name, file in files.items()}, RESULTS_MARK, observer)
    return runs
