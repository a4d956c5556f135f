"""What the notes on the canvas say. They are plain notes, since Markdown would give the files' text a meaning."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...anima_core.interop.comfyui.graph import PLAIN_NOTE, Group


def shown(value: Any) -> str:
    """Format a value as a run file has it."""
    if value in (None, "", ()):
        return "not set"
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    return json.dumps(value, ensure_ascii=False, default=Path.as_posix)


@dataclass
class Notes:
    to_do: list[str] = field(default_factory=list)
    differs: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    carried: list[str] = field(default_factory=list)

    def compare(
        self, wanted: Mapping[str, Any], got: Mapping[str, Any], plain: Mapping[str, Any], of: str = ""
    ) -> None:
        """Say what became of each key. `got` is what the nodes make of it, and `plain` has the defaults."""
        for key, value in wanted.items():
            if got.get(key) == value:
                continue
            if got.get(key) == plain.get(key):
                self.left_out.append(f"{key} = {shown(value)}{of}: the nodes have no widget for it.")
            else:
                self.differs.append(f"{key} = {shown(value)}{of} is {shown(got.get(key))} on the nodes.")

    def add_to(self, group: Group, clean: Callable[[str], str]) -> None:
        """`clean` takes the server's temporary paths out of a line."""
        sections = {
            "Before you run" if self.to_do else "Ready": self.to_do or ["Press Run."],
            "What differs": self.differs,
            "Left out": self.left_out,
            "Carried over": self.carried,
        }
        for title, lines in sections.items():
            between = "\n" if lines is self.carried else "\n\n"
            if lines:
                group.add(PLAIN_NOTE, title, text=between.join(dict.fromkeys(map(clean, lines))))
