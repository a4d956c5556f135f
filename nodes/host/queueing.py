"""Refusing mistakes when a workflow is queued, and not an hour into it.

The host shows `validate_inputs` only the inputs that it names, turns its own checks off for those, and repeats a
refusal for each. So a node names one text input at most, and reads the rest from the workflow that is being queued.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from comfy_api.latest import io
from comfy_execution.graph_utils import is_link
from comfy_execution.utils import get_executing_context
from server import PromptServer

from ...anima_core import AnimaError
from ...anima_core.base.messages import form_of
from . import paths
from .schemas import node_class

EVENT = "anima_nodes.refused"
_PRIMITIVES = ("PrimitiveString", "PrimitiveStringMultiline", "PrimitiveInt", "PrimitiveFloat", "PrimitiveBoolean")
_request: ContextVar[Any] = ContextVar("anima_queue_request", default=None)


class _Unknown(Exception):
    """Only running the workflow tells."""


@dataclass(frozen=True)
class Queued:
    workflow: dict[str, Any]
    node_id: str

    @property
    def inputs(self) -> dict[str, Any]:
        return self.workflow[self.node_id]["inputs"]

    def value(self, name: str) -> Any:
        """None if absent. A link is followed into settings nodes and stock primitives, and else ends the check."""
        value: Any = self.inputs.get(name)
        if not is_link(value):
            return value
        source = Queued(self.workflow, value[0])
        kind = self.workflow[value[0]]["class_type"]
        if kind in _PRIMITIVES:
            return source.value("value")
        if issubclass(node := node_class(kind), SettingsNode):
            with suppress(AnimaError):  # that node reports it
                return node.tried(source)
        raise _Unknown

    def known_values(self) -> dict[str, Any]:
        """Leave out the inputs that only running the workflow would tell."""
        known = {}
        for name in self.inputs:
            with suppress(_Unknown):
                known[name] = self.value(name)
        return known

    def values(self, but: Collection[str] = ()) -> dict[str, Any]:
        return {name: self.value(name) for name in self.inputs if name not in but}


def clip_vision_file(workflow: dict[str, Any]) -> Path | None:
    """What the running node's `clip_vision` was loaded from. Unlike other models, it does not remember that itself."""
    with suppress(KeyError, TypeError, AttributeError, AnimaError, _Unknown):
        loader = Queued(workflow, workflow[get_executing_context().node_id]["inputs"]["clip_vision"][0])
        return paths.model_path("clip_vision", loader.value("clip_name"))
    return None


Check = Callable[[Queued], object]


def refusal(check: Check) -> bool | str:
    """True, or what is wrong with the one input that `validate_inputs` names."""
    request = _request.get()
    context = get_executing_context()
    if not (request and context):
        return True
    try:
        check(Queued(request["prompt"], context.node_id))
    except AnimaError as error:
        if client := request.get("client_id"):  # the host's page folds the message away, and ours shows it
            title = request["prompt"][context.node_id].get("_meta", {}).get("title", "")
            PromptServer.instance.send_sync(EVENT, {"title": title, "form": form_of(str(error))}, client)
        return str(error)
    except Exception:  # besides what is unknown: inputs that are missing or malformed, which the host itself reports
        logging.debug("Anima Nodes: a check was left to the run.", exc_info=True)
    return True


def validate_or_raise(check: Check) -> bool:
    """For what is wrong with a node as a whole."""
    if (fault := refusal(check)) is not True:
        raise AnimaError(fault)
    return True


class SettingsNode(io.ComfyNode):
    """Its output follows from its inputs at once, so it is tried when it is queued."""

    HANDED_ON: tuple[str, ...] = ()
    """The inputs that take models, which it only hands on. They are None when it is tried."""

    @classmethod
    def tried(cls, node: Queued) -> Any:
        return cls.execute(**node.values(but=cls.HANDED_ON), **dict.fromkeys(cls.HANDED_ON)).args[0]

    @classmethod
    def validate_inputs(cls) -> bool | str:
        return validate_or_raise(cls.tried)


def watch_prompts() -> None:
    """The host validates a workflow in the task in which it has shown it to these handlers."""

    def remember(request: dict[str, Any]) -> dict[str, Any]:
        _request.set(request)
        return request

    PromptServer.instance.add_on_prompt_handler(remember)
