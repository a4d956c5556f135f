"""Writes `workflows/` from `templates.py`, with the node definitions of a running ComfyUI that has the pack."""

from __future__ import annotations

import argparse
import json
import urllib.request
from pathlib import Path

from .graph import Json
from .templates import TEMPLATES

FOLDER = Path(__file__).parents[2] / "workflows"


def workflow_files(schemas: Json) -> dict[Path, Json]:
    files = {}
    for name, make in TEMPLATES.items():
        files[FOLDER / f"{name}.json"] = make().for_canvas(schemas)
        files[FOLDER / "api" / f"{name}.json"] = make().for_api(schemas)
    return files


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="such as http://127.0.0.1:8188")
    with urllib.request.urlopen(f"{parser.parse_args().url}/object_info") as response:
        schemas = json.load(response)
    for path, content in workflow_files(schemas).items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8", newline="\n")


if __name__ == "__main__":
    main()
