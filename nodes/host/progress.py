"""The core's observer, inside a node."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import comfy.model_management
import comfy.utils
from comfy_api.latest import ui
from comfy_execution.graph_utils import ExecutionBlocker
from comfy_execution.utils import get_executing_context
from server import PromptServer

from ...anima_core.base.messages import form_of, joined

_SECONDS_BETWEEN_LINES = 0.5


def nothing_further(outputs: int) -> list[object]:
    """Outputs that keep the nodes after them from running, without an error."""
    return [ExecutionBlocker(None)] * outputs


def refused_output(reason: str) -> object:
    """An output that fails any node which is connected to it."""
    return ExecutionBlocker(reason)


class _Report(ui.PreviewText):
    def as_dict(self) -> dict[str, Any]:
        return super().as_dict() | {"anima_forms": [form_of(self.value)]}


class NodeObserver:
    """Drives the running node's bar and status line, and keeps notes for the node to show when it ends."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        self._stage: tuple[str, int] | None = None
        self._last_line = time.monotonic()  # quick jobs get a bar and no line
        self._has_line = False

    def _say(self, line: str) -> None:
        self._last_line = time.monotonic()
        self._has_line = True
        if context := get_executing_context():
            server = PromptServer.instance
            text = "\n".join([*self.notes[-3:], line]).strip() or " "  # the host's page ignores an empty one
            server.send_progress_text(text, context.node_id, server.client_id)

    def progress(self, stage: str, done: int, total: int, detail: str = "") -> None:
        if self._stage != (stage, total):
            self._stage = (stage, total)
            self._bar = comfy.utils.ProgressBar(total)
        self._bar.update_absolute(done)
        if done == total:
            if self._has_line:
                self._say("")
        elif time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._say(f"{stage} {done}/{total} {detail}")

    def note(self, message: str) -> None:
        logging.warning("Anima Nodes: %s", message)
        self.notes.append(message)
        self._say("")

    def should_stop(self) -> bool:
        """Raises the host's own exception on Cancel. With any other, the host would report a failure."""
        comfy.model_management.throw_exception_if_processing_interrupted()
        return False

    @contextmanager
    def one_step(self, stage: str) -> Iterator[None]:
        self.should_stop()
        self.progress(stage, 0, 1)
        yield
        self.progress(stage, 1, 1)

    def report(self, *lines: str) -> ui.PreviewText:
        return _Report(joined("\n", [*lines, *dict.fromkeys(self.notes)]))
