"""A publication as a zip, beside the folder that it holds."""

from __future__ import annotations

import os
import zipfile
from pathlib import Path

from ...base.files import atomic_files, numbered, sweep
from ...base.hashing import key_of
from ...pipeline.models import Models
from ...runs.files import steps_in
from ...runs.folder import source_name
from ..export.packing import write_zip
from .publication import Publication, stock_paths

_MARK = "Anima Nodes: published LoRA"


def write_archive(job: Publication, parent: Path, models: Models) -> Path:
    """Return the zip. It is named by its run, its step and a hash of all that made it, so an equal one is reused."""
    sweep(parent)
    paths = stock_paths(models) if job.prompts else []
    stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    for archive in numbered(
        parent, f"{source_name(job.lora, steps_in(job.own))}-{key_of(job.key, stamps)[:8]}", ".zip"
    ):
        if zipfile.is_zipfile(archive):
            return archive
        if not (os.path.lexists(archive) or os.path.lexists(archive.with_suffix(""))):
            break
    with atomic_files(parent, last=archive.name) as staged:
        folder = staged / archive.stem
        job.write(folder, models)
        files = sorted(path for path in folder.rglob("*") if path.is_file())
        members = {f"{job.name}/{path.relative_to(folder).as_posix()}": path for path in files}
        write_zip(staged / archive.name, members, _MARK, job.observer)
    return archive
