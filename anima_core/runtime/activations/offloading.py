"""Checkpointed blocks' inputs, parked in RAM between the forward and the backward pass."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from .. import transfer
from .recomputing import Kept


class _Parked:
    def __init__(self, tensor: Tensor, lane: transfer.TransferStream, earlier: weakref.ref[_Parked] | None) -> None:
        self.transfers, self.earlier = lane, earlier
        self.stride, self.in_ram = tensor.stride(), transfer.ram_like(tensor, lane.device)
        self.on_device: Tensor | None = tensor.detach()
        self.ticket: Any = lane.start([(self.in_ram, self.on_device)])

    def leave(self) -> None:
        self.transfers.wait(self.ticket)
        self.on_device = self.ticket = None

    def fetch(self) -> Tensor:
        if self.on_device is None:
            shape, dtype = self.in_ram.shape, self.in_ram.dtype
            self.on_device = torch.empty_strided(shape, self.stride, dtype=dtype, device=self.transfers.device)
            self.ticket = self.transfers.start([(self.on_device, self.in_ram)])
        return self.on_device

    def __call__(self) -> Tensor:
        """The block before this one is next, so its input travels while this one computes."""
        tensor = self.fetch()
        if earlier := self.earlier and self.earlier():
            earlier.fetch()
        self.leave()
        return tensor

    def __del__(self) -> None:
        """After an error, the memory must not be reused under a copy."""
        self.transfers.wait(getattr(self, "ticket", None))


class Offloader:
    """An input leaves the device while its own block computes."""

    def __init__(self, device: torch.device, lane: transfer.TransferStream | None = None) -> None:
        self._lane = lane or transfer.TransferStream(device)
        self._last: weakref.ref[_Parked] | None = None

    def keep(self, tensor: Tensor) -> Kept:
        if last := self._last and self._last():
            last.leave()
        parked = _Parked(tensor, self._lane, self._last)
        self._last = weakref.ref(parked)
        return parked
