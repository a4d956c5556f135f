"""A comparison's table as a page shows it, and the route that follows a sweep."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from typing import Any

from ...anima_core.evaluation.table import TRAINING, Table
from ...anima_core.evaluation.table_files import latest_table
from ...anima_core.training.checkpoints.run_record import STOPPED
from ...anima_core.training.settings import run_name
from ..routes.common import add_route
from . import paths
from .panel import RUNS


def view_of(table: Table, kind: str) -> dict[str, Any]:
    headings, *rows = table.cells()
    view: dict[str, Any] = {"headings": headings, "remarks": table.remarks(), "kind": kind}
    view["rows"] = [
        {"cells": cells, "run": row.name, "status": "best" if row is table.best else row.status}
        for cells, row in zip(rows, table.runs, strict=True)
    ]
    for name, path in (("grid", table.grid), ("text", table.text_file)):
        with suppress(OSError):  # only its name counts, as the folder may have moved
            if path:
                own = paths.output_folder(kind) / path.name
                view[name] = paths.view_of(own) | {"t": own.stat().st_mtime_ns // 10**6}
    return view


def _sweep(query: Any) -> dict[str, Any] | None:
    """The saved table says which run was training, and the host knows whether it still is."""
    kind, name = query.get("kind"), run_name(query.get("name", ""))
    if kind not in ("loras", "diffusion_models") or not (table := latest_table(paths.output_folder(kind), name)):
        return None
    running = {shown.name for shown in list(RUNS) if shown.live.is_running}
    for row in table.runs:
        if row.status == TRAINING and running.isdisjoint({(kind, row.name), (kind, name)}):
            row.status = STOPPED
            table.notes.append("The sweep has stopped. Press Run to go on from where it was.")
    return view_of(table, kind)


def add_routes() -> None:
    add_route("GET", "sweep", lambda request: asyncio.to_thread(_sweep, request.query))
