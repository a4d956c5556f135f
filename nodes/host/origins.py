"""The workflow that a run was queued with. Its record keeps it, so that Resume has the run's own settings."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from comfy_execution.graph_utils import is_link
from comfy_execution.utils import get_executing_context
from server import PromptServer

from ...anima_core.base.hashing import key_of
from ...anima_core.training.checkpoints.run_record import records_named
from ...anima_core.training.checkpoints.saved import make_latest
from .queueing import Queued


def _without_export(prompt: dict[str, Any], node_id: str) -> dict[str, Any]:
    """Resume trains a run, and does not export it again."""
    if node_id not in prompt:
        return prompt
    inputs = {name: value for name, value in prompt[node_id].get("inputs", {}).items() if name != "export"}
    return prompt | {node_id: prompt[node_id] | {"inputs": inputs}}


def _key(prompt: dict[str, Any], node_id: str) -> str:
    """A hash of the node's inputs and all that leads to them."""
    prompt, found, waiting = _without_export(prompt, node_id), dict[str, Any](), [node_id]
    while waiting:
        if (one := waiting.pop()) in prompt and one not in found:
            inputs = sorted(prompt[one].get("inputs", {}).items())
            found[one] = [prompt[one].get("class_type"), inputs]
            waiting += (value[0] for _, value in inputs if is_link(value))
    return key_of(sorted(found.items()))


def origin_of(prompt: dict[str, Any] | None, png_info: Any) -> dict[str, Any]:
    """Of the running node, from its hidden inputs. The host's own additions would be taken as true when queued."""
    if not (prompt and (context := get_executing_context())):
        return {}
    plain = {name: {k: v for k, v in node.items() if k != "is_changed"} for name, node in prompt.items()}
    plain = _without_export(plain, context.node_id)
    workflow = png_info.get("workflow") if isinstance(png_info, dict) else None
    return {"prompt": plain, "workflow": workflow, "node": context.node_id, "key": _key(prompt, context.node_id)}


def note_request(node: Queued, folder: Path, name: str) -> None:
    """The host may answer from its cache. The panel must then still turn to the run that these settings describe."""
    key = _key(node.workflow, node.node_id)
    for record in [record for record in records_named(folder, name) if record.origin.get("key") == key][-1:]:
        make_latest(record)


def queued_as(origin: dict[str, Any]) -> Iterator[str]:
    """The ids of the running and waiting prompts that train with the same settings."""
    for part in PromptServer.instance.prompt_queue.get_current_queue_volatile():
        for _, prompt_id, prompt, *_ in part:
            with suppress(KeyError):
                if _key(prompt, origin["node"]) == origin["key"]:
                    yield prompt_id
