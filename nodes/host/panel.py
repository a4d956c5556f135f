"""The runs that train in this host, as the live panel follows them."""

from __future__ import annotations

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import comfy.model_management
from comfy_execution.utils import get_executing_context
from server import PromptServer

from ...anima_core import LiveRun, OutputSettings
from ...anima_core.base.errors import AnimaError, Cancelled, first_line
from ...anima_core.data.media.video_files import is_video
from ...anima_core.runs.log import LOG_SUFFIX
from ...anima_core.runs.record import FAILED, FINISHED, PAUSED, STOPPED
from ...anima_core.training.callbacks.base import CallbackList
from . import fingerprints, paths
from .device import empty_gpu
from .origins import resumed_run
from .progress import NodeObserver

EVENT = "anima_nodes.run"
_SECONDS_BETWEEN_EVENTS = 0.4
_MAX_RUNS = 32


class _Notifier:
    """Tells every page that a run has changed: not too often, and always after the last change."""

    def __init__(self) -> None:
        self._is_due = False

    def notify(self) -> None:
        if not self._is_due:
            self._is_due = True
            loop = PromptServer.instance.loop
            loop.call_soon_threadsafe(loop.call_later, _SECONDS_BETWEEN_EVENTS, self._send)

    def _send(self) -> None:
        self._is_due = False
        PromptServer.instance.send_sync(EVENT, {})


@dataclass(eq=False)
class Shown:
    live: LiveRun
    name: tuple[str, str]
    """Its kind of output, and the name that it was given."""
    place: tuple[str, str] | None = None
    """Its workflow and its node."""
    files: str = ""
    """Changes when a run that has ended is deleted, or trained on by another program."""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    started_at: float = field(default_factory=time.time)
    prompt_id: str = ""
    resumes: str = ""
    """The run whose Resume button has started it."""


_notifier = _Notifier()
RUNS: list[Shown] = []


def refresh() -> None:
    """Have every panel ask again, after a run's files have changed outside its training."""
    _notifier.notify()


def files_of(result: Path) -> str:
    return fingerprints.of_files([result, result.with_suffix(LOG_SUFFIX)] if result.name else [])


class PanelObserver(NodeObserver, CallbackList):
    """The panel takes the place of the host's status line, which would turn users' text into links."""

    def __init__(self) -> None:
        NodeObserver.__init__(self)
        self.live = LiveRun(_notifier.notify)
        CallbackList.__init__(self, [self.live])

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
        """The node's UI output, with the last preview of each prompt for the host's history."""
        for line in lines:
            self.live.note(line)
        latest = {index: path for pictures in self.live.previews().values() for index, path in pictures.items()}
        videos = [path for path in latest.values() if is_video(path)]
        shown = {"images": list(map(paths.view_of, videos or latest.values()))} if latest else {}
        return self.report(*lines).as_dict() | shown | ({"animated": (True,)} if videos else {})


@contextmanager
def shown_in_panel(output: OutputSettings, hidden: Any) -> Iterator[PanelObserver]:
    """`hidden` has the node's hidden inputs. Pause leaves the block without an error."""
    observer = PanelObserver()
    context = get_executing_context()
    workflow = ""
    with suppress(KeyError, TypeError):
        workflow = str(hidden.extra_pnginfo["workflow"]["id"])
    place = (workflow, context.node_id.rpartition(":")[2]) if workflow and context else None
    shown = Shown(observer.live, (output.folder.name, output.name), place, resumes=resumed_run(hidden.prompt))
    state = FAILED
    shown.prompt_id = context.prompt_id if context else ""
    RUNS.append(shown)
    for ended in [run for run in RUNS if not run.live.is_running][:-_MAX_RUNS]:
        RUNS.remove(ended)
    _notifier.notify()
    try:
        yield observer
        state = FINISHED
    except Cancelled:
        state = PAUSED
        empty_gpu()
    except comfy.model_management.InterruptProcessingException:
        state = STOPPED
        raise
    except Exception as error:
        observer.live.note(str(error) if isinstance(error, AnimaError) else first_line(error))
        raise
    finally:
        RUNS.remove(shown)
        RUNS.append(shown)  # a sweep ends after its runs
        shown.files = files_of(observer.live.outset.result)
        observer.live.end(state)
