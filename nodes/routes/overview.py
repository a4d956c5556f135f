"""The routes that list an output folder's runs, and tidy it."""

from __future__ import annotations

import asyncio
from pathlib import Path
from typing import Any

from ...anima_core.base.errors import require_choice
from ...anima_core.jobs.tidying import tidy
from ...anima_core.runs.folder import RunFolder
from ...anima_core.runs.overview import RunSummary, failures_in, summary_of
from ..host import panel, paths
from ..host.results import PUBLISHED
from .common import add_route
from .panel import MAX_LISTED, file_view, shown_run


def _row(summary: RunSummary) -> dict[str, Any]:
    row = {key: file_view(value) if isinstance(value, Path) else value for key, value in vars(summary).items()}
    return row | {"state": row.pop("status")}


def _list(query: Any) -> list[dict[str, Any]]:
    if query.get("kind") not in paths.TRAINED_KINDS:
        return []
    folder = paths.output_folder(query["kind"])
    rows = {failure.name: _row(failure) for failure in failures_in(folder)}
    for run in RunFolder.all_in(folder)[::-1][:MAX_LISTED]:
        row = _row(summary_of(run, [paths.output_folder(PUBLISHED)])) | shown_run(run.result).live.summary()
        rows.setdefault(run.name, row)
    return list(rows.values())


def _tidy(request: Any) -> dict[str, Any]:
    require_choice("The kind", request.query.get("kind"), paths.TRAINED_KINDS)
    result = tidy([paths.output_folder(request.query["kind"])], for_real=request.method == "DELETE")
    panel.refresh()
    return {"text": result.as_text(), "files": len(result.paths)}


def add_routes() -> None:
    add_route("GET", "runs", lambda request: asyncio.to_thread(_list, request.query))
    for method in ("GET", "DELETE"):
        add_route(method, "tidy", lambda request: asyncio.to_thread(_tidy, request))
