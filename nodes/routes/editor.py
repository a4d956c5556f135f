"""The routes of the dataset editor. Each open editor has a session, which holds what it has listed."""

from __future__ import annotations

import asyncio
import graphlib
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import pydantic
from aiohttp import web
from comfy_execution.graph_utils import is_link
from server import PromptServer

from ...anima_core.base.callbacks import LogObserver
from ...anima_core.base.errors import AnimaError, Cancelled, first_line, require, some_of
from ...anima_core.base.messages import form_of, say
from ...anima_core.data.editing.history import Conflict
from ...anima_core.data.sources.dataset import Source
from ...anima_core.jobs.captioners import known_tags
from ...anima_core.jobs.editing import DatasetEditor
from ..host import captioners, paths
from ..host.anima import count_tokens
from ..host.queueing import Queued, SettingsNode
from .common import add_route, json_object

EVENT = "anima_nodes.editor"
_MAX_SESSIONS = 4
_SIDES = (256, 1024)
_MALFORMED = "The workflow is malformed:"
_MAX_SETTINGS = 100
_ACTIONS = {
    action.__name__: pydantic.validate_call(cast(Any, action))
    for action in (
        DatasetEditor.set_caption,
        DatasetEditor.delete_captions,
        DatasetEditor.add_tags,
        DatasetEditor.remove_tags,
        DatasetEditor.rename_tag,
        DatasetEditor.strip_weights,
        DatasetEditor.unify_spellings,
        DatasetEditor.remove,
        DatasetEditor.retouch,
        DatasetEditor.retouchable,
        DatasetEditor.suggest_crop,
        DatasetEditor.take_stills,
        DatasetEditor.news,
        DatasetEditor.step,
        DatasetEditor.tokens_of,
    )
}
_decoders = ThreadPoolExecutor(4, "anima-thumbnails")


@dataclass
class _Session:
    editor: DatasetEditor
    lock: threading.Lock = field(default_factory=threading.Lock)


_sessions: dict[str, _Session] = {}


@dataclass
class _Progress(LogObserver):
    client: str
    request: Any = None
    """Work for it stops once the page has stopped waiting."""

    def should_stop(self) -> bool:
        return self.request is not None and self.request.transport is None

    def progress(self, stage: str, done: int, total: int, detail: str = "") -> None:
        if self.client and done % 20 == 0:
            PromptServer.instance.send_sync(
                EVENT, form_of(say("{stage}: {done} of {total}", stage=stage, done=done, total=total)), self.client
            )


class _Node(pydantic.BaseModel):
    class_type: str = ""
    """The page leaves it out for a node whose pack is not installed."""
    inputs: dict[str, Any]


class _Opening(pydantic.BaseModel):
    prompt: dict[str, _Node]
    nodes: list[str]
    client: str = ""


def _opened(sources: Sequence[Source], client: str) -> dict[str, Any]:
    outputs = [paths.output_folder(kind) for kind in paths.TRAINED_KINDS]
    may_write = paths.editing_check()
    editor = DatasetEditor(sources, count_tokens, paths.cache_folder(), paths.approved, may_write, outputs)
    editor.load(_Progress(client))
    locked = ""
    try:
        for source in sources:
            may_write(source.folder)
    except AnimaError as error:
        locked = str(error)
    _sessions[session := uuid.uuid4().hex] = _Session(editor)
    for old in list(_sessions)[:-_MAX_SESSIONS]:
        _sessions.pop(old, None)
    return editor.news() | {"session": session, "locked": locked, "known_tags": known_tags(captioners.roots())}


def _require_links(prompt: dict[str, _Node]) -> None:
    """Refuse a link to a node that is not there, a loop, and settings nodes that would take too long to follow."""
    links = {id: [value[0] for value in node.inputs.values() if is_link(value)] for id, node in prompt.items()}
    missing = set().union(*links.values()) - links.keys()
    require(not missing, f"{_MALFORMED} it links to the node {some_of(sorted(missing))}, which it does not have.")
    try:
        order = list(graphlib.TopologicalSorter(links).static_order())
    except graphlib.CycleError as error:
        raise AnimaError(f"{_MALFORMED} its links form a loop through the nodes {some_of(error.args[1])}.") from None
    settings = {node.__name__ for node in SettingsNode.__subclasses__()}
    visits = Counter[str]()
    for id in (id for id in order if prompt[id].class_type in settings):
        visits[id] = 1 + sum(visits[source] for source in links[id])
        require(
            visits[id] <= _MAX_SETTINGS, f"{_MALFORMED} node {id} has over {_MAX_SETTINGS} settings nodes before it."
        )


def _sources(sources_of: Callable[[Queued], Sequence[Source]], asked: _Opening) -> Iterator[Source]:
    """The host has not validated this workflow, so any input may be missing, unknown or of another type."""
    _require_links(asked.prompt)
    workflow = {id: dict(node) for id, node in asked.prompt.items()}
    for id in dict.fromkeys(asked.nodes):
        try:
            yield from sources_of(Queued(workflow, id))
        except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
            reason = f"an input of node {id}, or of its settings, is wrong ({first_line(error)})"
            raise AnimaError(f"{_MALFORMED} {reason}.") from error


async def _open(sources_of: Callable[[Queued], Sequence[Source]], request: Any) -> dict[str, Any]:
    try:
        asked = _Opening.model_validate(await json_object(request))
    except pydantic.ValidationError:
        raise AnimaError("The request needs a workflow as prompt, and the ids of its dataset nodes as nodes.") from None
    are_there = bool(asked.nodes) and all(id in asked.prompt for id in asked.nodes)
    require(are_there, say("This needs an Anima Dataset node that is connected, and neither muted nor bypassed."))
    return await asyncio.to_thread(lambda: _opened(list(_sources(sources_of, asked)), asked.client))


def _act(session: _Session, action: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """An edit may fail halfway, so its error comes with the news."""
    require(action in _ACTIONS, f"The editor cannot {action}.")
    with session.lock:
        session.editor.may_write = paths.editing_check()
        try:
            result = _ACTIONS[action](session.editor, **arguments)
            return result if isinstance(result, dict) else session.editor.news() | {"done": result}
        except pydantic.ValidationError:
            raise AnimaError(f"Those are not the arguments of {action}.") from None
        except AnimaError as error:
            return session.editor.news() | {"conflict" if isinstance(error, Conflict) else "error": str(error)}


async def _edit(request: Any) -> dict[str, Any]:
    if not (session := _sessions.get(request.match_info["session"])):
        return {"is_stale": True}
    return await asyncio.to_thread(_act, session, request.match_info["action"], await json_object(request))


async def _look_for_outliers(request: Any) -> dict[str, Any]:
    """It takes no lock, so editing goes on meanwhile."""
    if not (session := _sessions.get(request.match_info["session"])):
        return {"is_stale": True}
    asked = await json_object(request)
    progress = _Progress(str(asked.get("client", "")), request)
    with suppress(Cancelled):
        await asyncio.to_thread(session.editor.look_for_outliers, str(asked.get("kind", "")), progress)
    return {}


async def _thumbnail(request: Any) -> Any:
    session = _sessions.get(request.match_info["session"])
    side = _SIDES["large" in request.query]

    def made() -> bytes | None:
        is_wanted = session and request.transport  # not after it has scrolled out of view
        with suppress(AnimaError):
            return session.editor.thumbnail(request.match_info["id"], side) if session and is_wanted else None
        return None

    if not (data := await asyncio.get_running_loop().run_in_executor(_decoders, made)):
        raise web.HTTPNotFound
    return web.Response(body=data, content_type="image/jpeg", headers={"Cache-Control": "private, max-age=86400"})


def add_routes(sources_of: Callable[[Queued], Sequence[Source]]) -> None:
    add_route("POST", "editor", partial(_open, sources_of))
    add_route("POST", "editor/{session}/look_for_outliers", _look_for_outliers)
    add_route("POST", "editor/{session}/{action}", _edit)
    PromptServer.instance.routes.get("/anima_nodes/editor/{session}/image/{id}")(_thumbnail)
