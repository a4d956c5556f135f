"""The nodes that a run was queued with. Its record keeps them, so that Resume has the run's own settings."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from comfy_execution.utils import get_executing_context
from server import PromptServer

from ...anima_core.base.hashing import key_of
from ...anima_core.interop.comfyui.pruning import needed_canvas, needed_prompt
from ...anima_core.runs.folder import RunFolder
from ...anima_core.runs.record import records_named
from ...anima_core.training.settings import OutputSettings
from . import age
from .queueing import Queued


def _without_export(prompt: dict[str, Any], node_id: str) -> dict[str, Any]:
    """Resume trains a run, and does not export it again."""
    if node_id not in prompt:
        return prompt
    inputs = {name: value for name, value in prompt[node_id].get("inputs", {}).items() if name != "export"}
    return prompt | {node_id: prompt[node_id] | {"inputs": inputs}}


def _key(prompt: dict[str, Any], node_id: str) -> str:
    """A hash of the node's inputs and all that leads to them."""
    needed = needed_prompt(_without_export(prompt, node_id), node_id)
    found = {one: [node.get("class_type"), sorted(node.get("inputs", {}).items())] for one, node in needed.items()}
    return key_of(sorted(found.items()))


def pruned(origin: dict[str, Any]) -> dict[str, Any]:
    """Keep only the trainer and the nodes that lead to it. Earlier releases recorded the whole workflow."""
    node_id = origin.get("node", "")
    prompt = needed_prompt(_without_export(origin.get("prompt", {}), node_id), node_id)
    if not prompt:
        return {}
    workflow = needed_canvas(origin.get("workflow"), prompt)
    return {"prompt": prompt, "workflow": workflow, "node": node_id, "key": _key(prompt, node_id)}


def origin_of(prompt: dict[str, Any] | None, png_info: Any) -> dict[str, Any]:
    """Of the running node, from its hidden inputs."""
    if not (prompt and (context := get_executing_context())):
        return {}
    workflow = png_info.get("workflow") if isinstance(png_info, dict) else None
    return pruned({"prompt": prompt, "workflow": workflow, "node": context.node_id})


def resumed_run(prompt: dict[str, Any] | None) -> str:
    """The run whose Resume button has queued the running node. The page marks the node with it."""
    with suppress(KeyError, TypeError, AttributeError):
        return str((prompt or {})[get_executing_context().node_id]["_meta"]["anima_resume"])
    return ""


def note_request(node: Queued, output: OutputSettings) -> None:
    """The host may answer from its cache. The panel must then still turn to the run that these settings describe."""
    key = _key(node.workflow, node.node_id)
    if asked := [record for record in records_named(output.folder, output.name) if record.origin.get("key") == key]:
        RunFolder(asked[-1].result).mark_latest()


def queued_as(origin: dict[str, Any]) -> Iterator[str]:
    """The ids of the running and waiting prompts that train with the same settings."""
    age.QUEUE.require()
    for part in PromptServer.instance.prompt_queue.get_current_queue_volatile():
        for _, prompt_id, prompt, *_ in part:
            with suppress(KeyError):
                if _key(prompt, origin["node"]) == origin["key"]:
                    yield prompt_id
