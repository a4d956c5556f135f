"""A workflow while it is being filled in."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...anima_core.base.paths import is_from_windows
from ...anima_core.interop.comfyui.graph import Graph
from ...anima_core.interop.comfyui.schemas import WIDGET_TYPES, Input, inputs_of
from ...anima_core.interop.importers.translation import NO_FOLDER
from ..host import paths
from ..host.schemas import Schemas, node_class
from .files import DroppedFiles, may_read
from .notes import Notes

MAX_INTEGER = 2**53 - 1
"""The page would round a larger one."""
_APPROVE = "approve its folder under Settings > Anima Nodes > Dataset folders"


def _fitted(one: Input, value: Any) -> Any:
    """Find the nearest value that a widget takes."""
    if one.kind in ("INT", "FLOAT"):
        most = min(one.options.get("max", math.inf), MAX_INTEGER)
        value = min(max(value, one.options.get("min", -MAX_INTEGER)), most)
        return round(value) if one.kind == "INT" else value
    return one.default if one.kind == "COMBO" and value not in one.options["options"] else value


@dataclass
class Draft:
    files: DroppedFiles
    notes: Notes
    graph: Graph = field(default_factory=Graph)
    schemas: Schemas = field(default_factory=Schemas)
    is_own_run: bool = False
    """It is of a run that the automatic node has made here, so it ends in a zip too."""

    def widgets(self, kind: str, values: Mapping[str, Any]) -> dict[str, Any]:
        """Give each of a node's widgets the value of its name, or else its default."""
        widgets = (one for one in inputs_of(self.schemas[kind]) if one.kind in WIDGET_TYPES)
        return {one.name: _fitted(one, values.get(one.name, one.default)) for one in widgets}

    def output(self, kind: str, inputs: Mapping[str, Any]) -> Any:
        """Run a settings node."""
        return node_class(kind).execute(**inputs).args[0]

    def path_text(self, path: Path, what: str, otherwise: str) -> str:
        """Spell a path for a widget. If a workflow cannot read it, a note says so, and advises `otherwise`."""
        if self.files.is_on_host(path):
            root = paths.input_folder()
            return (path.relative_to(root) if root in path.parents else path).as_posix()
        if (written := self.files.as_written(path)) == NO_FOLDER:
            self.notes.to_do.append(f"Choose {what}. {otherwise}")
            return ""
        if is_from_windows(written) or written.name in ("", ".."):
            self.notes.to_do.append(f"Choose {what}. The file has {written.as_posix()}, which is not here. {otherwise}")
            return ""
        if may_read(written):
            advice = f"{written.as_posix()} is not in ComfyUI's input folder, or in an approved one. {otherwise}"
        else:
            advice = f"Workflows may not read {written.as_posix()}. If it is on this machine, {_APPROVE}. If not, "
            advice += f"clear the widget and {otherwise[0].lower()}{otherwise[1:]}"
        self.notes.to_do.append(f"Choose {what}. {advice}")
        return written.as_posix()
