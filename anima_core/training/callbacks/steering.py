"""Asking things of a run while it trains."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from ...evaluation.prompts import Prompt

SAVE, PREVIEW, FINISH = REQUESTS = "save", "preview", "finish"


class RunStart(NamedTuple):
    """Where a stretch of training starts. The log beside the result has the steps before it."""

    result: Path
    step: int
    total: int
    steps_per_epoch: int
    prompts: Sequence[Prompt]
    identity: str | None = None


class Steering(Protocol):
    """The other end of a run's buttons. Several processes must all be given one, and only the first's is called."""

    def planned(self, description: str) -> None:
        """The memory plan, and again whenever it changes."""

    def begun(self, outset: RunStart) -> None: ...

    def requests(self) -> Collection[str]:
        """Those of `REQUESTS` that are new. It is asked between steps, and they are met before the next."""

    def met(self, request: str, path: Path | None) -> None:
        """`path` is the checkpoint, if one was written."""
