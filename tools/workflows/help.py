"""The nodes' help pages. Each starts with handwritten text, and ends with generated lists of inputs and outputs."""

from __future__ import annotations

import re
from pathlib import Path

from .schema import WIDGET_TYPES, Input, Json, inputs_of, ours

FOLDER = Path(__file__).parents[2] / "nodes/web/docs"
MARK = "<!-- The rest is written by tools.workflows, from the node's tooltips. -->"


def _escaped(text: str) -> str:
    return re.sub(r"([\\|*<\[])", r"\\\1", text)


def _row(one: Input) -> str:
    parts = [_escaped(one.options["tooltip"])]
    if one.kind == "COMBO" and not one.lists_files:
        parts.append("One of " + ", ".join(f"`{choice}`" for choice in one.options["options"]) + ".")
    if one.kind not in WIDGET_TYPES:
        parts += [] if one.is_required else ["Optional."]
    elif not one.lists_files and (value := one.default) != "":
        written = ("off", "on")[value] if isinstance(value, bool) else f"{value:g}" if one.kind == "FLOAT" else value
        parts.append(f"Default: `{written}`.")
    return f"`{one.name}`: {' '.join(parts)}"


def _lists(schema: Json) -> str:
    """List the inputs and outputs as paragraphs, because the host's Info tab is too narrow for a table."""
    names = zip(schema["output_name"], schema["output_tooltips"], strict=True)
    rows = {"Inputs": list(map(_row, inputs_of(schema))), "Outputs": [f"`{n}`: {_escaped(t)}" for n, t in names]}
    return "\n\n".join(line for title, own in rows.items() if own for line in (f"## {title}", *own)) + "\n"


def help_pages(schemas: Json) -> dict[Path, str]:
    """Return each page's text. A node without a page gets one that starts with its description."""
    pages = {}
    for name, schema in ours(schemas).items():
        path = FOLDER / f"{name}.md"
        written = path.read_text(encoding="utf-8").partition(MARK)[0] if path.exists() else schema["description"]
        pages[path] = f"{written.strip()}\n\n{MARK}\n\n{_lists(schema)}"
    return pages
