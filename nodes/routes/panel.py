"""The routes that show and steer runs.

Pages ask for all that they show, and the socket only tells them when to. So one that is reloaded or opened on another
machine misses nothing.
"""

from __future__ import annotations

import asyncio
import math
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from ...anima_core import LiveRun
from ...anima_core.base.errors import AnimaError, require
from ...anima_core.base.values import AUTO
from ...anima_core.training.checkpoints.log import LOG_SUFFIX
from ...anima_core.training.checkpoints.run_files import metadata_of
from ...anima_core.training.checkpoints.run_record import FINISHED, number_of, record_of
from ...anima_core.training.checkpoints.saved import Checkpoint, checkpoints_of_run, runs_in, runs_named, spread
from ...anima_core.training.checkpoints.scores import report_of
from ...anima_core.training.settings import run_name
from ..host import fingerprints, paths
from ..host.origins import pruned, queued_as
from ..host.panel import RUNS, Shown, files_of
from .common import add_route

_MAX_LISTED, _MAX_CHECKPOINTS = 50, 30


@lru_cache(maxsize=2 * _MAX_LISTED)
def _recalled(result: Path, files: str) -> Shown:
    shown = Shown(LiveRun(), (result.parent.name, result.stem), files=files)
    shown.live.recall_ended(result)
    return shown


def _shown(result: Path) -> Shown:
    """From memory while that is true, since it has the notes. Else from the disk."""
    files = files_of(result)
    known = (run for run in reversed(list(RUNS)) if run.live.outset.result == result)
    return next((run for run in known if run.live.is_running or run.files == files), None) or _recalled(result, files)


def _chosen(kind: str, stem: str) -> Path | None:
    return next((result for result in runs_in(paths.output_folder(kind)) if result.stem == stem), None)


def _latest(kind: str, name: str) -> Shown | None:
    """A start that failed before its first step has left no log to be found by. A sweep's runs have other names."""
    named = [run for run in reversed(list(RUNS)) if run.name == (kind, name)]
    if running := next((run for run in named if run.live.is_running), None):
        return running
    results = runs_named(paths.output_folder(kind), name)
    asked_at = results[-1].with_suffix(LOG_SUFFIX).stat().st_mtime if results else 0
    if named and not number_of(named[0].live.outset.result.stem, name) and named[0].started_at >= asked_at:
        return named[0]
    return _shown(results[-1]) if results else None


def _find(query: Any) -> Shown | None:
    """The run that was chosen. Else what the node is training, even under another name. Else its name's latest."""
    kind, name, place = query.get("kind"), query.get("name"), (query.get("workflow", ""), query.get("node", ""))
    if kind not in paths.TRAINED_KINDS:
        return None
    with suppress(OSError):  # its files are being deleted
        if query.get("run") and (result := _chosen(kind, query["run"])):
            return _shown(result)
        here = next((run for run in reversed(list(RUNS)) if run.place == place and run.name[0] == kind), None)
        if name is None or (here and here.live.is_running):
            return here
        return _latest(kind, run_name(name))
    return None


def _file(path: Path) -> dict[str, Any] | None:
    try:
        return paths.view_of(path) | {"t": path.stat().st_mtime_ns // 10**6}
    except OSError:
        return None


@lru_cache(maxsize=8)
def _checkpoints_of(result: Path, fingerprint: str) -> list[Checkpoint]:
    return spread(checkpoints_of_run(result), _MAX_CHECKPOINTS)


def _checkpoints(result: Path) -> list[dict[str, Any]]:
    return [
        {"label": label, "validation": loss if loss is not None and math.isfinite(loss) else None, "file": file}
        for path, _, label, loss, _ in _checkpoints_of(result, fingerprints.of_files([result.parent]))
        if (file := _file(path))
    ]


def _measured_rate(result: Path) -> float | None:
    """The rate that a run chose for itself. Its note is gone after a restart, and its weights still say it."""
    if (record := record_of(result)) and record.recipe.get("learning_rate") == AUTO:
        with suppress(IndexError, KeyError, ValueError):
            latest = _checkpoints_of(result, fingerprints.of_files([result.parent]))[-1]
            return float(metadata_of(latest.path)["ss_learning_rate"])
    return None


def _view(query: Any) -> dict[str, Any] | None:
    if not (shown := _find(query)):
        return None
    live, result = shown.live, shown.live.outset.result
    if result.name and not live.is_running:  # it may have been scored since, or have lost a checkpoint
        live.report = report_of(result)
    report, view = live.report, live.snapshot()
    if report:
        view["recommended"], view["sheet"] = _file(report.recommended), report.sheet and _file(report.sheet)
    view |= {"id": shown.id, "drawn": f"{shown.id} {view['drawn']}"}
    if view["state"] == FINISHED and view["name"] and (record := record_of(result)):
        view["result"] = _file(record.saved)
    if view["name"] and not live.is_running:
        view["checkpoints"], view["measured_rate"] = _checkpoints(result), _measured_rate(result)
    for archive in filter(Path.exists, shown.exports):
        view["export"] = {"file": _file(archive), "bytes": archive.stat().st_size}
    if view["drawn"] != query.get("drawn"):  # a long run has thousands, so they are sent only when there are new ones
        view["previews"] = [
            {"step": step, "pictures": pictures, "prompts": live.prompts_at(step)}
            for step, own in live.previews().items()
            if (pictures := {index: found for index, path in own.items() if (found := _file(path))})
        ]
    return view


def _list(query: Any) -> list[dict[str, Any]]:
    kind = query.get("kind")
    results = runs_in(paths.output_folder(kind))[::-1][:_MAX_LISTED] if kind in paths.TRAINED_KINDS else []
    return [_shown(result).live.summary() for result in results]


def _origin(query: Any) -> dict[str, Any] | None:
    """None for a run that no workflow is recorded for."""
    result = _chosen(query["kind"], query.get("run", "")) if query.get("kind") in paths.TRAINED_KINDS else None
    if not (result and (record := record_of(result)) and (origin := pruned(record.origin))):
        return None
    ending = {run.prompt_id for run in list(RUNS) if run.live.outset.result == result and not run.live.is_running}
    require(not set(queued_as(origin)) - ending, f"{result.stem} is in the queue already.")
    return {"output": origin["prompt"], "workflow": origin["workflow"], "node": origin["node"]}


async def _steer(request: Any) -> None:
    for shown in list(RUNS):
        if shown.id == request.match_info["id"]:
            return shown.live.ask(request.match_info["request"])
    raise AnimaError("This run is not training now. Press Run to start it.")


def add_routes() -> None:
    add_route("GET", "run", lambda request: asyncio.to_thread(_view, request.query))
    add_route("GET", "runs", lambda request: asyncio.to_thread(_list, request.query))
    add_route("GET", "run/workflow", lambda request: asyncio.to_thread(_origin, request.query))
    add_route("POST", "run/{id}/{request}", _steer)
