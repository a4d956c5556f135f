"""Wraps blocks' forward passes from outside the model, as for gradient checkpointing."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .recomputing import Work, replayed


@contextmanager
def wrapped(modules: Iterable[nn.Module], call: Callable[..., Any]) -> Iterator[None]:
    """Temporarily replace each module's forward pass with `call(index, forward, *args)`."""
    originals = [(module, vars(module).get("forward")) for module in modules]
    for index, (module, _) in enumerate(originals):
        module.forward = partial(call, index, module.forward)
    try:
        yield
    finally:
        for module, forward in originals:
            del module.forward
            if forward:
                module.forward = forward


def checkpointed(blocks: Iterable[nn.Module]) -> AbstractContextManager[None]:
    """Apply gradient checkpointing to these blocks."""

    def call(index: int, forward: Work, *args: Any, **kwargs: Any) -> Tensor:
        block_forward = partial(forward, **kwargs)
        return replayed(block_forward, args) if torch.is_grad_enabled() else block_forward(*args)

    return wrapped(blocks, call)
