"""Gradient checkpointing, applied from outside the model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint


@contextmanager
def checkpointed(blocks: Iterable[nn.Module]) -> Iterator[None]:
    """Recompute these blocks in the backward pass.

    The re-entrant form would give adapters no gradient at all, since a frozen model's inputs need none.
    Nothing in a block draws from PyTorch's global generator, so its state need not be saved.
    """
    blocks = list(blocks)
    for block in blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False, preserve_rng_state=False)
    try:
        yield
    finally:
        for block in blocks:
            del block.forward
