"""The result of an import: the run, and what became of each of the config's keys."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass, field

from ...training.run import Run

_WIDTH = 118


@dataclass(frozen=True)
class Imported:
    run: Run
    tool: str
    carried: list[str]
    differs: list[str]
    no_counterpart: list[str]
    """Settings that changed the tool's result come first."""
    to_do: list[str] = field(default_factory=list)
    """What the config could not supply, such as a model file or a dataset."""

    def report(self) -> str:
        sections = {
            f"Carried over from {self.tool}": self.carried,
            "Differs": self.differs,
            "No counterpart": self.no_counterpart,
            "Before you train": self.to_do,
        }
        return "\n\n".join("\n".join([f"{title}:", *map(_item, lines)]) for title, lines in sections.items() if lines)


def _item(line: str) -> str:
    printable = "".join(character if character.isprintable() else " " for character in line)
    return textwrap.fill(
        printable, _WIDTH, initial_indent="- ", subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
