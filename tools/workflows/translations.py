"""Writes each language's `nodeDefs.json` from its `nodes.json`, which maps English texts to their translations."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path

from .schema import Json, inputs_of, ours

LOCALES = Path(__file__).parents[2] / "locales"


def _node_def(schema: Json, translate: Callable[[str], str]) -> Json:
    def socket(name: str, tooltip: str) -> Json:
        return {"name": translate(name), "tooltip": translate(tooltip)}

    outputs = zip(schema["output_name"], schema["output_tooltips"], strict=True)
    return {
        "display_name": translate(schema["display_name"]),
        "description": translate(schema["description"]),
        "inputs": {one.name: socket(one.name, one.options["tooltip"]) for one in inputs_of(schema)},
        "outputs": {str(index): socket(*output) for index, output in enumerate(outputs)},
    }


def node_texts(schemas: Json) -> list[str]:
    """List the English texts of all our nodes."""
    found = []

    def note(text: str) -> str:
        found.append(text)
        return text

    for schema in ours(schemas).values():
        _node_def(schema, note)
    return list(dict.fromkeys(found))


def _node_defs(schemas: Json, source: Path) -> str:
    known = json.loads(source.read_bytes())
    defs = {name: _node_def(schema, lambda text: known.get(text, text)) for name, schema in ours(schemas).items()}
    return json.dumps(defs, ensure_ascii=False, indent=1) + "\n"


def translated_node_defs(schemas: Json) -> dict[Path, str]:
    return {source.with_name("nodeDefs.json"): _node_defs(schemas, source) for source in LOCALES.glob("*/nodes.json")}
