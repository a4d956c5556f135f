"""The first release's three protocols, each as a part of `Callback`."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from ...base.callbacks import Observer
from .base import Callback, RunStart


class Watcher(Protocol):
    """`Callback.on_log` and `on_preview`."""

    def numbers(self, step: int, values: Mapping[str, float]) -> None: ...

    def picture(self, step: int, index: int, path: Path) -> None: ...


class Steering(Protocol):
    """`Callback.on_plan`, `on_run_start`, `requests` and `on_request_done`."""

    def planned(self, description: str) -> None: ...

    def begun(self, outset: RunStart) -> None: ...

    def requests(self) -> Collection[str]: ...

    def met(self, request: str, path: Path | None) -> None: ...


def _adapted(source: object, **methods: str) -> Callback:
    callback = Callback()
    vars(callback).update({new: getattr(source, old) for new, old in methods.items()})
    return callback


def as_callbacks(observer: Observer, watchers: Sequence[Watcher], steering: Steering | None) -> list[Callback]:
    steered = {"on_plan": "planned", "on_run_start": "begun", "requests": "requests", "on_request_done": "met"}
    return [
        _adapted(observer, progress="progress", note="note", should_stop="should_stop"),
        *(_adapted(watcher, on_log="numbers", on_preview="picture") for watcher in watchers),
        *([_adapted(steering, **steered)] if steering else []),
    ]
