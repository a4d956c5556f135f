"""Opening the files that were dropped together: a workflow for each config, or all that is wrong with it."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...anima_core import AnimaError
from ...anima_core.base.errors import require, some_of
from ...anima_core.base.notes import Kind, as_note
from ...anima_core.interop.importers import Imported, import_config, other_tool
from ...anima_core.runs.folder import RunFolder
from .draft import Draft
from .files import DroppedFiles, store
from .notes import Notes
from .workflow import workflow_of

_CONFIG = re.compile(r"\.(toml|jsonc?|ya?ml)(\.txt)?$", re.IGNORECASE)


@dataclass
class _Config:
    path: Path
    files: DroppedFiles
    imported: Imported | None = None
    problem: str = ""


def _read(path: Path, folder: Path, stored: Sequence[Path]) -> _Config:
    files = DroppedFiles(folder, (other for other in stored if other != path))
    try:
        return _Config(path, files, import_config(path, files.locate, fill_in=True))
    except AnimaError as error:
        return _Config(path, files, problem=str(error))


def _notes(config: _Config, imported: Imported, unused: list[str]) -> Notes:
    to_do = []
    for note in map(as_note, imported.to_do):  # the importers advise on the command line
        if note.kind is Kind.MISSING_FILE:
            to_do.append(f"{note.cause} Drop it on the canvas now, which opens this workflow again with it.")
        elif note.kind not in (Kind.STAND_IN, Kind.MISSING_KEY):  # the nodes' own notes cover those
            to_do.append(note.cause)
    guessed = config.files.guessed.items()
    to_do += [f"Check that {found.as_posix()} is the config's {written.as_posix()}." for found, written in guessed]
    left_out = [f"{some_of(unused)}: {config.path.name} names no such file."] if unused else []
    carried = list(imported.carried) if other_tool(config.path) else []
    return Notes(to_do, list(imported.differs), [*left_out, *imported.no_counterpart], carried)


def _workflow(config: _Config, imported: Imported, unused: list[str]) -> dict[str, Any]:
    draft = Draft(config.files, _notes(config, imported, unused))
    workflow = workflow_of(imported.run, draft, f"From {imported.tool}")
    return {"name": _CONFIG.sub("", config.path.name) or "config", "workflow": workflow}


def open_drop(dropped: Sequence[tuple[str, bytes]]) -> dict[str, Any]:
    """A file that another one names is a part of that one. `missing` has the names that were looked for in vain."""
    with tempfile.TemporaryDirectory(prefix="anima-") as temporary:
        folder = Path(temporary)
        stored = store(folder, dropped)
        read = [_read(path, folder, stored) for path in stored if _CONFIG.search(path.name)]
        parts = {part for config in read for part in config.files.named}
        # Of files that all name each other, such as two versions of one config, the latest counts.
        configs = [config for config in read if config.path not in parts] or [_read(stored[-1], folder, [])]
        unused = [path.name for path in stored if path not in parts and not _CONFIG.search(path.name)]
        workflows = []
        for config in configs:
            try:
                workflows += [_workflow(config, config.imported, unused)] if config.imported else []
            except AnimaError as error:
                config.problem = f"{config.path.name}: {error}"
        return {
            "workflows": workflows,
            "problems": [config.files.clean(config.problem) for config in configs if config.problem],
            "missing": sorted({p.name for config in configs for p in config.files.named if config.files.is_absent(p)}),
        }


def workflow_of_run(run: RunFolder) -> dict[str, Any]:
    """The nodes that cache, train, evaluate and publish one of the host's runs, from its own files."""
    require(run.run_file.is_file() and run.dataset_file.is_file(), f"{run.run_file.name} or its dataset file is gone.")
    with tempfile.TemporaryDirectory(prefix="anima-") as temporary:
        stored = store(Path(temporary), [(file.name, file.read_bytes()) for file in (run.run_file, run.dataset_file)])
        files = DroppedFiles(Path(temporary), stored[1:])
        imported = import_config(stored[0], files.locate, fill_in=True)
        draft = Draft(files, Notes([], [], [], []), is_own_run=True)
        return {"name": run.name, "workflow": workflow_of(imported.run, draft, f"The run {run.name}")}
