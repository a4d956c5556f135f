"""Translates the configs of diffusion-pipe, OneTrainer and ai-toolkit into runs."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ...base.errors import AnimaError, require
from ...base.toml_file import blaming
from ..dataset_file import Locate, beside_or_here
from ..guis.tools import tools_of
from ..run_file import read_run_file
from . import ai_toolkit, diffusion_pipe, onetrainer
from .documents import format_of, lower_keys, read_document
from .report import Imported
from .table import Leftovers, Table
from .translation import Translation

__all__ = ["Imported", "import_config", "other_tool"]


class _Tool(NamedTuple):
    name: str
    recognises: Callable[[Mapping[str, Any]], bool]
    translate: Callable[[Table, Translation], None]
    leftovers: Leftovers


_TOOLS = [
    _Tool(module.NAME, module.recognises, module.translate, module.LEFTOVERS)
    for module in (ai_toolkit, diffusion_pipe, onetrainer)
]


def _tool_of(document: object) -> _Tool | None:
    return next((tool for tool in _TOOLS if tool.recognises(lower_keys(document))), None)


def other_tool(path: Path) -> str | None:
    """Name the tool whose config this is. A run file or an unreadable file gives None."""
    with suppress(AnimaError):
        if tool := _tool_of(read_document(path, lambda note: None)):
            return tool.name
    return None


def _require_run_file(document: object, path: Path) -> None:
    """Name what else the file is, since a run file's reader would only list its keys as unknown."""
    first = lower_keys(document[0] if isinstance(document, list) and document else None)
    part = "concepts" if "path" in first else "samples" if "prompt" in first else ""
    require(not part, f"{path} holds only a list of {part}. Import the training config that names it.")
    require(
        not isinstance(lower_keys(document).get("directory"), list),
        f"{path} is diffusion-pipe's dataset file. Import the config that names it as its dataset.",
    )
    require(
        bool(lower_keys(document)) and format_of(path) != "YAML",
        f"{path} is not a training config of diffusion-pipe, OneTrainer, ai-toolkit or sd-scripts.",
    )


def _keys(table: Mapping[str, Any]) -> Iterator[str]:
    for key, value in table.items():
        yield from _keys(value) if isinstance(value, dict) else [key]


def _import_run_file(document: Any, path: Path, locate: Locate) -> Imported:
    _require_run_file(document, path)
    notes: list[str] = []
    run = read_run_file(path, notes.append, locate)
    idle = [note for note in notes if note.startswith(("No effect from", "This run trains without"))]
    named = {word for note in idle for word in re.findall(r"\w+", note.partition(": ")[0])}
    carried = ", ".join(key for key in dict.fromkeys(_keys(document)) if key not in named)
    tool = " and ".join(dict.fromkeys(gui.name for gui in tools_of(document))) or (
        "musubi-tuner" if run.family else "sd-scripts"
    )
    return Imported(run, tool, [carried], [note for note in notes if note not in idle], idle)


def import_config(path: Path, locate: Locate = beside_or_here) -> Imported:
    """Read another tool's config, or a run file. Every path in it goes through `locate`, and need not exist."""
    notes: list[str] = []
    document = read_document(path, notes.append)
    if not (tool := _tool_of(document)):
        return _import_run_file(document, path, locate)
    translation = Translation(tool.name, path, locate)
    translation.differs += notes
    with blaming(path):
        tool.translate(Table(document, "", translation), translation)
        return translation.finish(tool.leftovers)
