"""Translates the configs of diffusion-pipe, OneTrainer and ai-toolkit into runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ...base.errors import AnimaError
from ...base.toml_file import blaming
from ..dataset_file import Locate, beside_or_here
from . import ai_toolkit, diffusion_pipe, onetrainer
from .documents import lower_keys, read_document
from .report import Imported
from .run_files import import_run_file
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


def import_config(path: Path, locate: Locate = beside_or_here, fill_in: bool = False) -> Imported:
    """Read another tool's config, or a run file. Every path in it goes through `locate`.

    Another tool's config gets stand-ins for the files that it lacks, and with `fill_in` so does a run file.
    """
    notes: list[str] = []
    document = read_document(path, notes.append)
    if not (tool := _tool_of(document)):
        return import_run_file(document, path, locate, fill_in)
    translation = Translation(tool.name, path, locate)
    translation.differs += notes
    with blaming(path):
        tool.translate(Table(document, "", translation), translation)
        return translation.finish(tool.leftovers)
