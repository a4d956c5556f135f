"""What the notes on the canvas say. They are plain notes, since Markdown would give the files' text a meaning."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...anima_core.interop.comfyui.graph import PLAIN_NOTE, Group

Values = Mapping[str, Any]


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
    """An importer's own account. Without one, the note lists what `compare` found on the nodes."""
    _kept: list[str] = field(default_factory=list, init=False)
    _lost: list[str] = field(default_factory=list, init=False)

    def compare(self, of: str, wanted: Values, got: Values, plain: Values, harmless: Collection[str] = ()) -> None:
        """Say what became of each key. `got` is what the nodes make of it, and `plain` has the defaults."""
        kept = []
        changed = []
        for key, value in wanted.items():
            if got.get(key) == value:
                kept += [f"{key} = {shown(value)}"] if value != plain.get(key) and not isinstance(value, Path) else []
                continue
            if got.get(key) == plain.get(key):
                self._lost.append(f"{of}: no widget takes {key} = {shown(value)}.")
            else:
                self.differs.append(
                    f"{of}: {key} is {shown(got.get(key))}, since the node does not support {shown(value)}."
                )
            changed += [key] if key not in harmless else []
        self._kept += [f"{of}: {', '.join(kept)}."] if kept else []
        if changed:
            self.to_do.append(
                f"Check {', '.join(changed)} in the notes below. The nodes cannot follow the file there, which can "
                "change what is learned. The command `anima train` can."
            )

    def add_to(self, group: Group, clean: Callable[[str], str]) -> None:
        """`clean` takes the server's temporary paths out of a line."""
        sections = {
            "Before you run" if self.to_do else "Ready": self.to_do or ["Press Run."],
            "What differs": self.differs,
            "Left out": self._lost + self.left_out,
            "Carried over": self.carried or self._kept,
        }
        for title, lines in sections.items():
            if lines:
                group.add(PLAIN_NOTE, title, text="\n".join(f"- {line}" for line in dict.fromkeys(map(clean, lines))))
