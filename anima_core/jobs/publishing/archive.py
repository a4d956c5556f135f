"""A publication as a zip, beside the folder that it holds."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Sequence
from pathlib import Path

from ...base.files import atomic_files, numbered, sweep
from ...base.hashing import key_of
from ..export.packing import write_zip
from .publication import Draw, Publication

_MARK = "Anima Nodes: published LoRA"


def write_archive(job: Publication, parent: Path, draw: Draw, models: Sequence[Path]) -> Path:
    """Return the zip. It is named by its run, its step and a hash of all that made it, so an equal one is reused."""
    sweep(parent)
    stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in models]
    for archive in numbered(parent, f"{job.source_name}-{key_of(job.key, stamps)[:8]}", ".zip"):
        if zipfile.is_zipfile(archive):
            return archive
        if not (os.path.lexists(archive) or os.path.lexists(archive.with_suffix(""))):
            break
    with atomic_files(parent, last=archive.name) as staged:
        folder = staged / archive.stem
        job.write(folder, draw, models)
        files = sorted(path for path in folder.rglob("*") if path.is_file())
        members = {f"{job.name}/{path.relative_to(folder).as_posix()}": path for path in files}
        write_zip(staged / archive.name, members, _MARK, job.observer)
    return archive
