"""Runs a frozen model on a GPU whose VRAM may be too small for it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn

from . import memory
from .arrangement import Arrangement
from .counting import bytes_of
from .plans import MemoryPlan
from .streaming import WINDOW, streamable

_USABLE = 0.9


@contextmanager
def fitted_to(
    device: torch.device, model: nn.Module, blocks: Sequence[nn.Module], working: int
) -> Iterator[Arrangement]:
    """Move a model to `device`, streaming enough blocks from RAM to leave `working` bytes free."""
    device = torch.empty(0, device=device).device  # with its index
    free = memory.free_memory(device)
    streamed = 0
    if free is not None and memory.has_own_memory(device):
        shortfall = bytes_of(p for p in model.parameters() if p.device != device) + working - int(free * _USABLE)
        if shortfall > 0:
            streamed = min(WINDOW - shortfall // -min(bytes_of(streamable(block)) for block in blocks), len(blocks))
    arrangement = Arrangement(model, blocks, device)
    with arrangement.entered():
        arrangement.follow(MemoryPlan(streamed=streamed))
        yield arrangement
