"""The bytes that a job really holds on its device, to set beside the planner's estimate."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from anima_core.runtime import memory, transfer
from anima_core.runtime.counting import ByteCounter
from anima_core.runtime.devices import backend_of
from anima_core.runtime.upcasting import upcast


@contextmanager
def as_a_card() -> Iterator[None]:
    """Let a CPU follow a GPU's plans. What a GPU would send to RAM is then hidden from the count."""
    usual = transfer.ram_like

    def hidden(tensor: Tensor, device: torch.device) -> Tensor:
        with _disable_current_modes():
            return usual(tensor, device)

    with (
        mock.patch.object(memory, "has_own_memory", return_value=True),
        mock.patch.object(transfer, "ram_like", hidden),
    ):
        yield


class _WithWeights(ByteCounter):
    """Streamed weights come and go by resizing their storage, which is no operation that a counter sees."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.weights: list[Any] = [parameter.untyped_storage() for parameter in model.parameters()]

    def changed(self, size: int) -> None:
        self.live += size
        if size > 0:
            self.peak = max(self.peak, self.live + sum(storage.nbytes() for storage in self.weights))


def counted_peak(run: Callable[[], object], model: nn.Module, device: torch.device, dtype: torch.dtype) -> int:
    """On a GPU, its allocator's peak. On a CPU, the model's weights and every tensor that `run` makes."""
    if (backend := backend_of(device)).has_own_memory:
        backend.reset_peak_memory()
        run()
        return backend.peak_memory() or 0
    with upcast(device, dtype), _WithWeights(model) as counter:
        run()
    return counter.peak
