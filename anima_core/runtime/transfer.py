"""Asynchronous copies between RAM and a GPU."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ..base.callbacks import QUIET
from ..base.errors import first_line
from .devices import backend_of
from .devices.pinned import POOL
from .devices.streams import CopyStream
from .memory import is_out_of_memory


def send(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Copy a tensor through pinned RAM. From pageable RAM, `Tensor.to` would wait for all queued GPU work."""
    if not (tensor.is_cpu and backend_of(device).has_streams):
        return tensor.to(device, dtype)
    source = in_ram(tensor, device)
    return source.to(device, non_blocking=source.is_pinned()).to(dtype or tensor.dtype)


def ram_like(tensor: Tensor, device: torch.device) -> Tensor:
    """Allocate a like tensor in RAM, pinned if the device benefits and the limit allows it."""
    pinned = POOL.empty_like(tensor, backend_of(device))
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu") if pinned is None else pinned


def in_ram(tensor: Tensor, device: torch.device, pinned: bool = True) -> Tensor:
    """Move a tensor to RAM, pinned if possible. One that is there already is copied only to pin it."""
    backend = backend_of(device)
    if not (pinned and backend.has_streams) or tensor.is_pinned():
        return tensor.cpu()
    buffer = POOL.empty_like(tensor, backend)
    return tensor.cpu() if buffer is None else buffer.copy_(tensor)


class TransferStream(CopyStream):
    """A `CopyStream` that tells the user when it falls back. Out-of-memory errors are raised, for the planner."""

    def __init__(self, device: torch.device, note: Callable[[str], None] = QUIET.note) -> None:
        super().__init__(backend_of(device))
        self._note = note

    def announce(self, reason: str) -> None:
        self._note(f"Overlapped copies failed ({reason}), so the run goes on with blocking ones.")

    def _give_up(self, error: RuntimeError) -> None:
        if is_out_of_memory(error):
            raise error
        super()._give_up(error)
        self.announce(first_line(error))
