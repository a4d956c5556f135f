"""The routes that show and steer runs.

Pages ask for all that they show, and the socket only tells them when to. So one that is reloaded or opened on another
machine misses nothing.
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import pydantic
from aiohttp import web
from server import PromptServer

from ...anima_core import LiveRun
from ...anima_core.base.errors import AnimaError, require
from ...anima_core.base.messages import say
from ...anima_core.base.values import AUTO
from ...anima_core.data.media.images import png_bytes
from ...anima_core.evaluation.table_files import latest_table
from ...anima_core.jobs.auto.request import name_for
from ...anima_core.runs.files import metadata_of
from ...anima_core.runs.folder import Checkpoint, RunFolder, spread
from ...anima_core.runs.overview import latest_zip
from ...anima_core.runs.record import FINISHED, PAUSED, STOPPED, TRAINING, number_of, record_of
from ...anima_core.training.settings import run_name
from ..host import fingerprints, paths
from ..host.origins import pruned, queued_as
from ..host.panel import RUNS, Shown, files_of
from ..host.results import EXPORTS, PUBLISHED
from ..importing.drop import workflow_of_run
from .common import add_route, json_object

MAX_LISTED = 50
_MAX_CHECKPOINTS = 30


@lru_cache(maxsize=2 * MAX_LISTED)
def _recalled(result: Path, files: str) -> Shown:
    shown = Shown(LiveRun(), (result.parent.name, result.stem), files=files)
    shown.live.recall_ended(RunFolder(result))
    return shown


def shown_run(result: Path) -> Shown:
    """From memory while that is true, since it has the notes. Else from the disk."""
    files = files_of(result)
    known = (run for run in reversed(list(RUNS)) if run.live.outset.result == result)
    return next((run for run in known if run.live.is_running or run.files == files), None) or _recalled(result, files)


def _chosen(kind: str, stem: str) -> Path | None:
    return next((run.result for run in RunFolder.all_in(paths.output_folder(kind)) if run.name == stem), None)


def _swept(folder: Path, name: str, since: float) -> Shown | None:
    """The run that a sweep of this name has reached, or else its best, if its table was saved after that time."""
    table = latest_table(folder, name)
    if not table or table.saved_at < since:
        return None
    rows = [row for row in table.runs if row.status == TRAINING] or table.ranked or table.runs[::-1]
    runs = (RunFolder.latest(folder, row.name) for row in rows)
    return next((shown_run(run.result) for run in runs if run.log.exists()), None)


def _latest(kind: str, name: str) -> Shown | None:
    """A start that failed before its first step has left no log to be found by. A sweep's runs have other names."""
    folder = paths.output_folder(kind)
    runs = RunFolder.named(folder, name)
    asked_at = runs[-1].log.stat().st_mtime if runs else 0
    last = next((run for run in reversed(list(RUNS)) if run.name == (kind, name)), None)
    if last and last.live.is_running:
        trial = _swept(folder, name, last.started_at)
        return trial if trial and trial.live.is_running else last
    if last and not number_of(last.live.outset.result.stem, name) and last.started_at >= asked_at:
        return (_swept(folder, name, last.started_at) if last.live.state in (PAUSED, STOPPED) else None) or last
    return _swept(folder, name, asked_at) or (shown_run(runs[-1].result) if runs else None)


def _find(query: Any) -> Shown | None:
    """The run that was chosen. Else what the node is training, even under another name. Else its name's latest."""
    kind = query.get("kind")
    name = query.get("name")
    if name == "" and "trigger" in query:  # the automatic node's
        name = None if query.get("each") == "true" else name_for(query.get("subject", ""), query["trigger"].strip())
    place = (query.get("workflow", ""), query.get("node", ""))
    if kind not in paths.TRAINED_KINDS:
        return None
    with suppress(OSError):  # its files are being deleted
        resumed = [run for run in list(RUNS) if query.get("resumed") and run.resumes == query.get("run")]
        if resumed:
            return resumed[-1] if resumed[-1].live.is_running else _latest(*resumed[-1].name)
        if query.get("run") and (result := _chosen(kind, query["run"])):
            return shown_run(result)
        here = next((run for run in reversed(list(RUNS)) if run.place == place and run.name[0] == kind), None)
        if name is None or (here and here.live.is_running):
            return here
        return _latest(kind, run_name(name))
    return None


def file_view(path: Path) -> dict[str, Any] | None:
    try:
        return paths.view_of(path) | {"t": path.stat().st_mtime_ns // 10**6}
    except OSError:
        return None


@lru_cache(maxsize=8)
def _checkpoints_of(result: Path, fingerprint: str) -> list[Checkpoint]:
    return spread(RunFolder(result).checkpoints(), _MAX_CHECKPOINTS)


def _checkpoints(result: Path) -> list[dict[str, Any]]:
    return [
        {"label": label, "validation": loss if loss is not None and math.isfinite(loss) else None, "file": file}
        for path, _, label, loss, _ in _checkpoints_of(result, fingerprints.of_files([result.parent]))
        if (file := file_view(path))
    ]


def _measured_rate(result: Path) -> float | None:
    """The rate that a run chose for itself. Its note is gone after a restart, and its weights still say it."""
    if (record := record_of(result)) and record.recipe.get("learning_rate") == AUTO:
        with suppress(IndexError, KeyError, ValueError):
            latest = _checkpoints_of(result, fingerprints.of_files([result.parent]))[-1]
            return float(metadata_of(latest.path)["ss_learning_rate"])
    return None


def _latest_zip(archives: Iterable[Path]) -> dict[str, Any] | None:
    with suppress(OSError, ValueError):
        archive = max(archives, key=lambda path: path.stat().st_mtime_ns)
        return {"file": file_view(archive), "bytes": archive.stat().st_size}
    return None


def _latest_export(name: str) -> dict[str, Any] | None:
    return _latest_zip(
        path for path in paths.output_folder(EXPORTS).glob("*.zip") if number_of(path.stem, run_name(name))
    )


def _latest_publication(result: Path) -> dict[str, Any] | None:
    checkpoints = _checkpoints_of(result, fingerprints.of_files([result.parent]))
    weights = [(checkpoint.path, checkpoint.step) for checkpoint in checkpoints]
    if report := RunFolder(result).report():
        weights.append((report.recommended, report.best.step))
    return _latest_zip(filter(None, [latest_zip(weights, [paths.output_folder(PUBLISHED)])]))


def _view(query: Any) -> dict[str, Any] | None:
    export = _latest_export(query.get("name", ""))
    if not (shown := _find(query)):
        return {"export": export} if export else None
    live = shown.live
    result = shown.live.outset.result
    if result.name and not live.is_running:  # it may have been scored since, or have lost a checkpoint
        live.report = RunFolder(result).report()
    report = live.report
    view = live.snapshot()
    if report:
        view["recommended"] = file_view(report.recommended)
        view["sheet"] = report.sheet and file_view(report.sheet)
        view["report"] = replace(report, sheet=None).as_text()
    view |= {"id": shown.id, "drawn": f"{shown.id} {view['drawn']}"}
    if view["state"] == FINISHED and view["name"] and (record := record_of(result)):
        view["result"] = file_view(record.saved)
    if view["name"] and not live.is_running:
        view["checkpoints"] = _checkpoints(result)
        view["measured_rate"] = _measured_rate(result)
        view["published"] = _latest_publication(result)
    view["export"] = export
    if view["drawn"] != query.get("drawn"):  # a long run has thousands, so they are sent only when there are new ones
        view["previews"] = [
            {"step": step, "pictures": pictures, "prompts": live.prompts_at(step)}
            for step, own in live.previews().items()
            if (pictures := {index: found for index, path in own.items() if (found := file_view(path))})
        ]
    return view


def _origin(query: Any) -> dict[str, Any] | None:
    """None for a run that no workflow is recorded for."""
    result = _chosen(query["kind"], query.get("run", "")) if query.get("kind") in paths.TRAINED_KINDS else None
    if not (result and (record := record_of(result)) and (origin := pruned(record.origin))):
        return None
    ending = {run.prompt_id for run in list(RUNS) if run.live.outset.result == result and not run.live.is_running}
    require(not set(queued_as(origin)) - ending, say("{stem} is in the queue already.", stem=result.stem))
    return {"output": origin["prompt"], "workflow": origin["workflow"], "node": origin["node"], "name": record.name}


def _full_workflow(query: Any) -> dict[str, Any]:
    result = _chosen("loras", query.get("run", ""))
    require(bool(result), say("Press Run first. The workflow is made from the run's own files."))
    assert result
    return workflow_of_run(RunFolder(result))


def _live(request: Any) -> LiveRun:
    for shown in list(RUNS):
        if shown.id == request.match_info["id"]:
            return shown.live
    raise AnimaError(say("This run is not training now. Press Run to start it."))


async def _steer(request: Any) -> None:
    _live(request).ask(request.match_info["request"])


class _Trial(pydantic.BaseModel):
    prompt: str = pydantic.Field(max_length=10_000)
    seed: int = pydantic.Field(0, ge=0, lt=2**64)


async def _try(request: Any) -> None:
    try:
        asked = _Trial.model_validate(await json_object(request))
    except pydantic.ValidationError:
        raise AnimaError("Give a prompt of up to 10,000 characters, and a whole seed of 0 or more.") from None
    _live(request).ask_to_try(asked.prompt, asked.seed)


async def _tried_image(request: Any) -> Any:
    with suppress(AnimaError, IndexError, ValueError):
        if tried := _live(request).tried:
            data = await asyncio.to_thread(png_bytes, tried.images[int(request.match_info["number"])])
            return web.Response(body=data, content_type="image/png")
    raise web.HTTPNotFound


def add_routes() -> None:
    add_route("GET", "run", lambda request: asyncio.to_thread(_view, request.query))
    add_route("GET", "run/workflow", lambda request: asyncio.to_thread(_origin, request.query))
    add_route("GET", "run/nodes", lambda request: asyncio.to_thread(_full_workflow, request.query))
    PromptServer.instance.routes.get("/anima_nodes/run/{id}/tried/{number}")(_tried_image)
    add_route("POST", "run/{id}/try", _try)
    add_route("POST", "run/{id}/{request}", _steer)
