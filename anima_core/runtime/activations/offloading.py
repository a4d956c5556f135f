"""Offloads checkpointed blocks' inputs to RAM between the forward and the backward pass."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from .. import transfer
from .recomputing import SavedTensor


class _OffloadedTensor:
    def __init__(
        self, tensor: Tensor, transfers: transfer.TransferStream, previous: weakref.ref[_OffloadedTensor] | None
    ) -> None:
        self.transfers = transfers
        self.previous = previous
        self.stride = tensor.stride()
        self.in_ram = transfer.ram_like(tensor, transfers.device)
        self.on_device: Tensor | None = tensor.detach()
        self.event: Any = transfers.start([(self.in_ram, self.on_device)])

    def free_vram(self) -> None:
        self.transfers.wait(self.event)
        self.on_device = self.event = None

    def fetch(self) -> Tensor:
        if self.on_device is None:
            shape = self.in_ram.shape
            dtype = self.in_ram.dtype
            self.on_device = torch.empty_strided(shape, self.stride, dtype=dtype, device=self.transfers.device)
            self.event = self.transfers.start([(self.on_device, self.in_ram)])
        return self.on_device

    def __call__(self) -> Tensor:
        """Return the tensor for the backward pass, and prefetch the previous block's, which is needed next."""
        tensor = self.fetch()
        if previous := self.previous and self.previous():
            previous.fetch()
        self.free_vram()
        return tensor

    def __del__(self) -> None:
        """Wait for a pending copy, so that after an error its memory is not reused too early."""
        self.transfers.wait(getattr(self, "event", None))


class Offloader:
    """Copies each block's input to RAM while that block computes."""

    def __init__(self, device: torch.device, transfers: transfer.TransferStream | None = None) -> None:
        self._transfers = transfers or transfer.TransferStream(device)
        self._last: weakref.ref[_OffloadedTensor] | None = None

    def keep(self, tensor: Tensor) -> SavedTensor:
        if last := self._last and self._last():
            last.free_vram()
        offloaded = _OffloadedTensor(tensor, self._transfers, self._last)
        self._last = weakref.ref(offloaded)
        return offloaded
