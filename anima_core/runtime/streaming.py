"""Frozen weights that live in RAM, and are on the device only around their use.

A streamed parameter stays the same tensor and only its storage shrinks to nothing, so whatever autograd or a compiled
graph has saved of it is valid again once it is back. Nothing may read it outside its module's passes.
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
"""Pinning a model copies it, beside a host's own. A larger one stays where it lies, and is staged block by block."""
_WEIGHTS_SHARE = 0.75
"""Of the pinned RAM that is allowed. The rest is for batches and offloaded activations."""


def streamable(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if not parameter.requires_grad and parameter.ndim > 1]


def spread(count: int, depth: int) -> list[int]:
    """Evenly among the others, whose work then hides the copies."""
    return [index * depth // count for index in range(count)]


class Streamed:
    """One module's frozen weights."""

    def __init__(self, module: nn.Module, lane: transfer.TransferStream, pinned: bool = True) -> None:
        self._lane, self._is_here = lane, False
        self._ticket: Any = None
        self._parameters = streamable(module)
        self._copies: list[tuple[Tensor, Tensor]] = []
        for parameter in self._parameters:
            parameter.data = source = transfer.in_ram(parameter.data, lane.device, pinned)
            target = torch.empty(source.shape, dtype=source.dtype, device=lane.device)
            target.untyped_storage().resize_(0)
            self._copies.append((target, source))
        for parameter, (target, _) in zip(self._parameters, self._copies, strict=True):  # now nothing can fail
            parameter.data = target

    def fetch(self) -> None:
        if not self._is_here:
            for target, source in self._copies:
                target.untyped_storage().resize_(source.nbytes)
            self._ticket, self._is_here = self._lane.start(self._copies), True

    def wait(self) -> None:
        self._lane.wait(self._ticket)
        self._ticket = None

    def release(self) -> None:
        self.wait()
        self._is_here = False
        for target, _ in self._copies:
            target.untyped_storage().resize_(0)

    def close(self) -> None:
        """Leave ordinary parameters behind, in RAM."""
        self.release()
        for parameter, (_, source) in zip(self._parameters, self._copies, strict=True):
            parameter.data = source


class Streamer:
    """Streams some of `modules`, which run in their order, and backwards in a backward pass."""

    def __init__(
        self, modules: Sequence[nn.Module], device: torch.device, lane: transfer.TransferStream | None = None
    ) -> None:
        self._modules, self._lane = modules, lane or transfer.TransferStream(device)
        self._streamed: dict[int, Streamed] = {}
        self._held: set[int] = set()

    @cached_property
    def pins(self) -> bool:
        size = pinned_bytes(parameter for module in self._modules for parameter in streamable(module))
        return size <= min(MAX_PINNED_BYTES, POOL.limit(self._lane.backend) * _WEIGHTS_SHARE)

    def choose(self, indices: Collection[int]) -> None:
        """Modules that are no longer streamed are left in RAM."""
        self.release()
        for index in self._streamed.keys() - set(indices):
            self._streamed.pop(index).close()
        for index in sorted(set(indices) - self._streamed.keys()):
            self._streamed[index] = Streamed(self._modules[index], self._lane, self.pins)

    def release(self, but: Collection[int] = ()) -> None:
        for index in self._held - set(but):
            self._streamed[index].release()
        self._held = set(but)

    def _enter(self, index: int, direction: int) -> None:
        order = sorted(self._streamed)
        place = order.index(index) + direction
        if not 0 <= place < len(order):  # a backward pass turns round, and sampling starts over
            place = place - 2 * direction if direction < 0 or torch.is_grad_enabled() else 0
        wanted = index, order[place % len(order)]
        self.release(but=wanted)
        for one in wanted:
            self._streamed[one].fetch()
        self._streamed[index].wait()

    def before(self, index: int) -> None:
        if index in self._streamed:
            self._enter(index, 1)

    def after(self, index: int, result: Tensor) -> None:
        if index in self._streamed and result.requires_grad:
            result.register_hook(lambda grad: self._enter(index, -1))
