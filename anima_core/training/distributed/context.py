"""The processes that train together, and their collectives. With one process, nothing is sent."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ...base.callbacks import Observer
from ...base.errors import AnimaError
from ...weights.lazy import Entry, Weights

Value = TypeVar("Value")


@dataclass(frozen=True)
class DistributedContext:
    """This process's rank, and collectives. Every process must call its methods in the same order."""

    rank: int = 0
    processes: int = 1

    @property
    def world_size(self) -> int:
        return self.processes

    @property
    def is_main_process(self) -> bool:
        """Only the main process touches the run's files, so the machines need not share a disk."""
        return self.rank == 0

    def sum(self, value: float) -> float:
        if self.world_size == 1:
            return value
        tensor = torch.tensor(value, dtype=torch.float64, device="cpu")
        dist.all_reduce(tensor)
        return float(tensor)

    def any(self, flag: bool) -> bool:
        return self.sum(flag) > 0

    def broadcast(self, make: Callable[[], Value]) -> Value:
        """Call `make` in the main process, and give all processes its result."""
        box: list[Any] = [make() if self.is_main_process else None]
        if self.world_size > 1:
            dist.broadcast_object_list(box, device=torch.device("cpu"))
        return box[0]

    def broadcast_weights(self, open_them: Callable[[], Weights]) -> Weights:
        """Open weights in the main process. Reading a tensor broadcasts it."""
        if self.world_size == 1:
            return open_them()
        own = open_them() if self.is_main_process else None
        name, entries, metadata = self.broadcast(lambda: own and (own.name, own.entries, own.metadata)) or ("", {}, {})

        def read(key: str) -> torch.Tensor:
            entry: Entry = entries[key]
            tensor = own.read(key) if own else torch.empty(entry.shape, dtype=entry.dtype)
            dist.broadcast(tensor.view(-1).view(torch.uint8), 0)
            return tensor

        return Weights(name, entries, read, metadata)

    def write(self, weights: Weights, write: Callable[[Weights], Value]) -> Value:
        """Have the main process write weights that may take all processes to read. All get its result, or its error."""
        if self.world_size == 1:
            return write(weights)
        outcome: Any = None
        if self.is_main_process:
            try:
                outcome = write(replace(weights, read=lambda key: weights.read(self.broadcast(lambda: key))))
            except AnimaError as error:
                outcome = error
            self.broadcast(lambda: "")
        else:
            while key := self.broadcast(str):
                with suppress(AnimaError):
                    weights.read(key)
        outcome = self.broadcast(lambda: outcome)
        if isinstance(outcome, AnimaError):
            raise outcome
        return outcome


SINGLE_PROCESS = DistributedContext()


@dataclass(frozen=True)
class DistributedObserver:
    """An observer that reports only in the main process, and stops all processes at the same point."""

    observer: Observer
    distributed: DistributedContext
    can_stop: bool = True

    def unsynced(self) -> DistributedObserver:
        """An observer for work outside collectives. Several processes then stop at their next common check."""
        return replace(self, can_stop=False)

    def progress(self, stage: str, done: int, total: int, detail: str = "") -> None:
        if self.distributed.is_main_process:
            self.observer.progress(stage, done, total, detail)

    def note(self, message: str) -> None:
        if self.distributed.is_main_process:
            self.observer.note(message)

    def should_stop(self) -> bool:
        return (self.can_stop or self.distributed.world_size == 1) and self.distributed.any(self.observer.should_stop())
