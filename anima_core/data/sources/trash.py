"""Where the editor puts the files that it removes: `.trash/<edit>/` in their dataset's folder."""

from __future__ import annotations

import os
from pathlib import Path

TRASH = ".trash"
ADDED = ".added"
"""In an edit's folder, for the images that it has added while it is undone."""


def trash_path(folder: Path, edit: int, name: str) -> Path:
    return folder / TRASH / str(edit) / name


def even_if_removed(folder: Path, path: Path) -> Path:
    """Find a scanned file, so that a job which is under way can still read one that has been removed since."""
    if os.path.lexists(path) or not path.is_relative_to(folder):
        return path
    edits = sorted((folder / TRASH).glob("*"), reverse=True)
    places = (edit / inner / path.relative_to(folder) for edit in edits for inner in ("", ADDED))
    return next(filter(Path.is_file, places), path)
