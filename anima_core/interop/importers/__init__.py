"""Translates the configs of diffusion-pipe, OneTrainer and ai-toolkit into runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ...base.errors import AnimaError, require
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
    needed_key: str
    """The dotted key without which nothing else in its config can be read."""
    translate: Callable[[Table, Translation], None]
    leftovers: Leftovers


_TOOLS = [
    _Tool(module.NAME, module.recognises, module.NEEDED_KEY, module.translate, module.LEFTOVERS)
    for module in (ai_toolkit, diffusion_pipe, onetrainer)
]


def _has(document: object, dotted: str) -> bool:
    for key in dotted.split("."):
        document = lower_keys(document).get(key)
    return document not in (None, "")


def _tool_of(document: object, path: Path) -> _Tool | None:
    tool = next((tool for tool in _TOOLS if tool.recognises(lower_keys(document))), None)
    if tool:
        require(
            _has(document, tool.needed_key), f"{path} looks like a config of {tool.name}. It needs {tool.needed_key}."
        )
    return tool


def other_tool(path: Path) -> str | None:
    """Name the tool whose config this is, or raise if it lacks that tool's main key.

    A run file or an unreadable file gives None.
    """
    try:
        document = read_document(path, lambda note: None)
    except AnimaError:
        return None
    tool = _tool_of(document, path)
    return tool.name if tool else None


def import_config(path: Path, locate: Locate = beside_or_here, fill_in: bool = False) -> Imported:
    """Read another tool's config, or a run file. Every path in it goes through `locate`.

    Another tool's config gets stand-ins for the files that it lacks, and with `fill_in` so does a run file.
    """
    notes: list[str] = []
    document = read_document(path, notes.append)
    if not (tool := _tool_of(document, path)):
        return import_run_file(document, path, locate, fill_in)
    translation = Translation(tool.name, path, locate)
    translation.differs += notes
    with blaming(path):
        tool.translate(Table(document, "", translation), translation)
        return translation.finish(tool.leftovers)
