"""Streams frozen weights from RAM to the GPU just before their block runs, like sd-scripts' block swapping.

A streamed parameter stays the same tensor, and only its storage is resized to zero, as in FSDP. So references saved by
autograd or a compiled graph are valid again once it is back. Read it only in its module's forward and backward pass.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from . import transfer
from .devices.pinned import POOL, pinned_bytes

WINDOW = 2
"""Streamed blocks on the device at once: the one that computes, and the next."""
MAX_PINNED_BYTES = 8e9
"""Pinning makes a second copy beside ComfyUI's. A larger model stays pageable, and is staged block by block."""
_WEIGHTS_SHARE = 0.75
"""The weights' share of the pinned RAM limit. The rest is for batches and offloaded activations."""


def streamable(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if not parameter.requires_grad and parameter.ndim > 1]


def spread(count: int, depth: int) -> list[int]:
    """Pick `count` evenly spaced blocks, so that the compute of those between them hides the copies."""
    return [index * depth // count for index in range(count)]


class Streamed:
    """One module's frozen weights, with their copies in RAM."""

    def __init__(self, module: nn.Module, transfers: transfer.TransferStream, pinned: bool = True) -> None:
        self._transfers = transfers
        self._is_on_device = False
        self._event: Any = None
        self._parameters = streamable(module)
        self._copies: list[tuple[Tensor, Tensor]] = []
        for parameter in self._parameters:
            parameter.data = source = transfer.in_ram(parameter.data, transfers.device, pinned)
            target = torch.empty(source.shape, dtype=source.dtype, device=transfers.device)
            target.untyped_storage().resize_(0)
            self._copies.append((target, source))
        for parameter, (target, _) in zip(self._parameters, self._copies, strict=True):  # now nothing can fail
            parameter.data = target

    def fetch(self) -> None:
        if not self._is_on_device:
            for target, source in self._copies:
                target.untyped_storage().resize_(source.nbytes)
            self._event = self._transfers.start(self._copies)
            self._is_on_device = True

    def wait(self) -> None:
        self._transfers.wait(self._event)
        self._event = None

    def release(self) -> None:
        self.wait()
        self._is_on_device = False
        for target, _ in self._copies:
            target.untyped_storage().resize_(0)

    def close(self) -> None:
        """Stop streaming, and leave the parameters in RAM."""
        self.release()
        for parameter, (_, source) in zip(self._parameters, self._copies, strict=True):
            parameter.data = source


class Streamer:
    """Streams some of `modules`, which run in their order, and backwards in a backward pass."""

    def __init__(
        self, modules: Sequence[nn.Module], device: torch.device, transfers: transfer.TransferStream | None = None
    ) -> None:
        self._modules = modules
        self._transfers = transfers or transfer.TransferStream(device)
        self._streamed: dict[int, Streamed] = {}
        self._on_device: set[int] = set()

    @cached_property
    def pins(self) -> bool:
        size = pinned_bytes(parameter for module in self._modules for parameter in streamable(module))
        return size <= min(MAX_PINNED_BYTES, POOL.limit(self._transfers.backend) * _WEIGHTS_SHARE)

    def choose(self, indices: Collection[int]) -> None:
        """Set which modules are streamed. Those that no longer are stay in RAM."""
        self.release()
        for index in self._streamed.keys() - set(indices):
            self._streamed.pop(index).close()
        for index in sorted(set(indices) - self._streamed.keys()):
            self._streamed[index] = Streamed(self._modules[index], self._transfers, self.pins)

    def release(self, but: Collection[int] = ()) -> None:
        for index in self._on_device - set(but):
            self._streamed[index].release()
        self._on_device = set(but)

    def _fetch_with_next(self, index: int, direction: int) -> None:
        order = sorted(self._streamed)
        place = order.index(index) + direction
        if not 0 <= place < len(order):  # at either end, training reverses direction and sampling wraps around
            place = place - 2 * direction if direction < 0 or torch.is_grad_enabled() else 0
        wanted = index, order[place % len(order)]
        self.release(but=wanted)
        for one in wanted:
            self._streamed[one].fetch()
        self._streamed[index].wait()

    def before(self, index: int) -> None:
        if index in self._streamed:
            self._fetch_with_next(index, 1)

    def after(self, index: int, result: Tensor) -> None:
        if index in self._streamed and result.requires_grad:
            result.register_hook(lambda grad: self._fetch_with_next(index, -1))
