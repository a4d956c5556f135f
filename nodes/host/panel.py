"""The server's side of the live panel: the runs that it knows, and the routes that show and steer them.

Pages ask for all that they show, and the socket only tells them when to. So one that is reloaded or opened on another
machine misses nothing.
"""

from __future__ import annotations

import asyncio
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import comfy.model_management
from comfy_execution.utils import get_executing_context
from server import PromptServer

from ...anima_core.data.video_files import is_video
from ...anima_core.errors import AnimaError, Cancelled, first_line
from ...anima_core.formats.tensor_file import SUFFIX
from ...anima_core.training.live import FAILED, FINISHED, PAUSED, STOPPED, LiveRun
from ...anima_core.training.log import LOG_SUFFIX
from ...anima_core.training.saved import runs_named
from ...anima_core.training.settings import OutputSettings
from . import fingerprints, paths
from .device import empty_gpu
from .progress import NodeObserver
from .routes import add_route

EVENT = "anima_nodes.run"
_KINDS = ("loras", "diffusion_models")
_SECONDS_BETWEEN_EVENTS, _MOST_RUNS = 0.4, 32


class _Bell:
    """Tells every page that a run has changed: not too often, and always after the last change."""

    def __init__(self) -> None:
        self._is_due = False

    def ring(self) -> None:
        if not self._is_due:
            self._is_due, loop = True, PromptServer.instance.loop
            loop.call_soon_threadsafe(loop.call_later, _SECONDS_BETWEEN_EVENTS, self._send)

    def _send(self) -> None:
        self._is_due = False
        PromptServer.instance.send_sync(EVENT, {})


@dataclass
class _Shown:
    live: LiveRun
    name: tuple[str, str]
    """Its kind of output, and the name that it was given."""
    place: tuple[str, str] | None = None
    """Its workflow and its node."""
    files: str = ""
    """Changes when a run that has ended is deleted, or trained on by another program."""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)


_bell, _runs = _Bell(), deque[_Shown](maxlen=_MOST_RUNS)


def _files(result: Path) -> str:
    return fingerprints.of_files([result, result.with_suffix(LOG_SUFFIX)] if result.name else [])


class PanelObserver(NodeObserver):
    """The panel takes the place of the host's status line, which would turn users' text into links."""

    def __init__(self) -> None:
        super().__init__()
        self.live = LiveRun(_bell.ring)

    def _say(self, line: str) -> None:
        return None

    def progress(self, stage: str, done: int, total: int, detail: str = "") -> None:
        super().progress(stage, done, total, detail)
        self.live.progress(stage, done, total, detail)

    def note(self, message: str) -> None:
        super().note(message)
        self.live.note(message)

    def should_stop(self) -> bool:
        return super().should_stop() or self.live.should_stop()

    def ending(self, *lines: str) -> dict[str, Any]:
        """The node's last words, with the last preview of each prompt for the host's history."""
        for line in lines:
            self.live.note(line)
        latest = {index: path for pictures in self.live.previews().values() for index, path in pictures.items()}
        videos = [path for path in latest.values() if is_video(path)]
        shown = {"images": list(map(paths.view_of, videos or latest.values()))} if latest else {}
        return self.report(*lines).as_dict() | shown | ({"animated": (True,)} if videos else {})


@contextmanager
def shown_in_panel(output: OutputSettings, png_info: Any) -> Iterator[PanelObserver]:
    """`png_info` is the node's hidden input. Pause ends the workflow as Cancel does, so the host keeps no result."""
    observer, context, workflow = PanelObserver(), get_executing_context(), ""
    with suppress(KeyError, TypeError):
        workflow = str(png_info["workflow"]["id"])
    place = (workflow, context.node_id.rpartition(":")[2]) if workflow and context else None
    shown, state = _Shown(observer.live, (output.folder.name, output.name), place), FAILED
    _runs.append(shown)
    _bell.ring()
    try:
        yield observer
        state = FINISHED
    except Cancelled:
        state = PAUSED
        empty_gpu()
        raise comfy.model_management.InterruptProcessingException from None
    except comfy.model_management.InterruptProcessingException:
        state = STOPPED
        raise
    except Exception as error:
        observer.live.note(str(error) if isinstance(error, AnimaError) else first_line(error))
        raise
    finally:
        shown.files = _files(observer.live.outset.result)
        observer.live.end(state)


@lru_cache(maxsize=_MOST_RUNS)
def _recalled(result: Path, files: str) -> _Shown:
    shown = _Shown(LiveRun(), (result.parent.name, result.stem), files=files)
    shown.live.recall(result)
    shown.live.end(FINISHED if result.exists() else STOPPED)
    return shown


def _from_disk(kind: str, name: str) -> _Shown | None:
    """A run from before the host was started."""
    with suppress(OSError):  # its files are being deleted
        for result in runs_named(paths.output_folder(kind), name)[-1:] if kind in _KINDS else ():
            return _recalled(result, _files(result))
    return None


def _find(kind: str, name: str | None, place: tuple[str, str]) -> _Shown | None:
    """What the node is training, even if its name has been edited since. Else the last run under its name."""
    runs = list(_runs)[::-1]
    here = next((run for run in runs if run.place == place and run.name[0] == kind), None)
    if name is None or (here and here.live.is_running):
        return here
    named = sorted((run for run in runs if run.name == (kind, name)), key=lambda run: not run.live.is_running)
    if named and (named[0].live.is_running or named[0].files == _files(named[0].live.outset.result)):
        return named[0]
    return _from_disk(kind, name)


def _file(path: Path) -> dict[str, Any] | None:
    try:
        return paths.view_of(path) | {"t": path.stat().st_mtime_ns // 10**6}
    except OSError:
        return None


def _view(query: Any) -> dict[str, Any] | None:
    name, place = query.get("name"), (query.get("workflow", ""), query.get("node", ""))
    if not (shown := _find(query.get("kind", ""), name and name.removesuffix(SUFFIX), place)):
        return None
    view = shown.live.snapshot()
    view |= {"id": shown.id, "drawn": f"{shown.id} {view['drawn']}"}
    if view["state"] == FINISHED and view["name"]:
        view["result"] = _file(shown.live.outset.result)
    if view["drawn"] != query.get("drawn"):  # a long run has thousands, so they are sent only when there are new ones
        view["previews"] = [
            {"step": step, "pictures": pictures}
            for step, own in shown.live.previews().items()
            if (pictures := {index: found for index, path in own.items() if (found := _file(path))})
        ]
    return view


async def _show(request: Any) -> dict[str, Any] | None:
    return await asyncio.to_thread(_view, request.query)


async def _steer(request: Any) -> None:
    for shown in list(_runs):
        if shown.id == request.match_info["id"]:
            return shown.live.ask(request.match_info["request"])
    raise AnimaError("This run is not training now. Press Run to start it.")


def add_routes() -> None:
    add_route("GET", "run", _show)
    add_route("POST", "run/{id}/{request}", _steer)
