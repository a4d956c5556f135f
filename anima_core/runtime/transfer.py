"""Copies between RAM and a card that the program does not wait for."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


def send(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Like `to`, which from ordinary RAM would wait for all that the card has queued."""
    if device.type != "cuda" or tensor.device.type != "cpu":
        return tensor.to(device, dtype)
    return in_ram(tensor, device).to(device, non_blocking=True).to(dtype or tensor.dtype)


def ram_like(tensor: Tensor, device: torch.device) -> Tensor:
    """Pinned for a CUDA card, as long as the system allows it. Ordinary RAM works too, without the overlap."""
    try:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=device.type == "cuda")
    except RuntimeError:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")


def in_ram(tensor: Tensor, device: torch.device, pinned: bool = True) -> Tensor:
    if not pinned:
        return tensor.cpu()
    if tensor.device.type == "cpu" and (device.type != "cuda" or tensor.is_pinned()):
        return tensor
    return ram_like(tensor, device).copy_(tensor)


class Lane:
    """A side stream. Device memory is taken and freed on the main one, which must `wait` before it uses or frees it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def start(self, copies: Iterable[tuple[Tensor, Tensor]]) -> Any:
        """Copy each `(target, source)` after all that is queued so far. Returns a ticket."""
        if self._stream is None:
            for target, source in copies:
                target.copy_(source)
            return None
        self._stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._stream):
            for target, source in copies:
                target.copy_(source, non_blocking=True)
        return self._stream.record_event()

    def wait(self, ticket: Any) -> None:
        """The device waits, and the program goes on."""
        if ticket is not None:
            torch.cuda.current_stream(self.device).wait_event(ticket)
