"""A comparison's table as a page shows it, and the route that follows a sweep."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from typing import Any

from ...anima_core.base.errors import AnimaError
from ...anima_core.base.values import listed_lines
from ...anima_core.evaluation.table import TRAINING, Table
from ...anima_core.evaluation.table_files import latest_table
from ...anima_core.jobs.sweeps.names import comparison_name
from ...anima_core.runs.record import STOPPED
from ...anima_core.training.settings import run_name
from ..routes.common import add_route
from . import paths
from .panel import RUNS
from .runs import find_run


def view_of(table: Table, kind: str) -> dict[str, Any]:
    headings, *rows = table.cells()
    view: dict[str, Any] = {"headings": headings, "remarks": table.remarks(), "kind": kind, "saved_at": table.saved_at}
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
    kind = query.get("kind")
    name = run_name(query.get("name", ""))
    if kind not in paths.TRAINED_KINDS or not (table := latest_table(paths.output_folder(kind), name)):
        return None
    running = {shown.name for shown in list(RUNS) if shown.live.is_running}
    for row in table.runs:
        if row.status == TRAINING and running.isdisjoint({(kind, row.name), (kind, name)}):
            row.status = STOPPED
            table.notes.append("The sweep has stopped. Press Run to go on from where it was.")
    return view_of(table, kind)


def _comparison(query: Any) -> dict[str, Any] | None:
    """The saved table of the runs that are named, one on each line."""
    with suppress(AnimaError):
        runs = list(map(find_run, listed_lines(query.get("runs", ""))))
        for kind in paths.TRAINED_KINDS if len(runs) > 1 else ():
            if table := latest_table(paths.output_folder(kind), comparison_name(runs)):
                return view_of(table, kind)
    return None


def add_routes() -> None:
    add_route("GET", "comparison", lambda request: asyncio.to_thread(_comparison, request.query))
    add_route("GET", "sweep", lambda request: asyncio.to_thread(_sweep, request.query))
