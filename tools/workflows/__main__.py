"""Writes the templates, help pages, manual tables, nodeDefs.json and schema.json, from a ComfyUI with the pack."""

from __future__ import annotations

import argparse
import json
import sys
import urllib.request
from pathlib import Path

from .canvas import for_canvas
from .help import help_pages
from .manual import manual_pages
from .schema import RECORD, Json, breaks, read_record, record_of, record_text
from .templates import TEMPLATES
from .thumbnails import thumbnail
from .translations import translated_node_defs

FOLDER = Path(__file__).parents[2] / "workflows"


def generated_files(schemas: Json) -> dict[Path, str]:
    files = {RECORD: record_text(record_of(schemas)), **help_pages(schemas), **manual_pages()}
    files |= translated_node_defs(schemas)
    for name, make in TEMPLATES.items():
        files[FOLDER / f"{name}.json"] = json.dumps(for_canvas(make(), schemas), indent=1) + "\n"
        files[FOLDER / "api" / f"{name}.json"] = json.dumps(make().for_api(schemas), indent=1) + "\n"
    return files


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="such as http://127.0.0.1:8188")
    with urllib.request.urlopen(f"{parser.parse_args().url}/object_info") as response:
        schemas = json.load(response)
    if faults := list(breaks(read_record(), record_of(schemas))):
        sys.exit("\n".join(["Nothing is written, because saved workflows would break:", *faults]))
    for path, text in generated_files(schemas).items():
        path.write_text(text, encoding="utf-8", newline="\n")
    for name in TEMPLATES:
        thumbnail(name).save(FOLDER / f"{name}.jpg", quality=88)


if __name__ == "__main__":
    main()
