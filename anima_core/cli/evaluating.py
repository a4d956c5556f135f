"""The `anima evaluate` command."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from .terminal import Terminal


def evaluate_file(file: Path | None, flags: Mapping[str, Any], as_json: bool, terminal: Terminal) -> None:
    from ..jobs.evaluating import evaluate_run
    from ..jobs.launching import read_run
    from ..runs.folder import RunFolder

    with redirect_stdout(sys.stderr):  # whatever a library prints must not spoil the JSON
        run = read_run(file, flags, terminal.note)
        is_renamed = bool(flags.keys() & {"output_dir", "output_name"})
        folder = RunFolder.beside(file) if file and not is_renamed else None
        report = evaluate_run(run, terminal, folder.result if folder else None)
    print(json.dumps(report.as_json(), indent=1) if as_json else report.as_text())
