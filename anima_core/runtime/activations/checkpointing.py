"""Putting a block's forward pass under another function, from outside the model."""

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
    """Meanwhile a module's forward pass is `call(index, forward, *args)`."""
    earlier = [(module, vars(module).get("forward")) for module in modules]
    for index, (module, _) in enumerate(earlier):
        module.forward = partial(call, index, module.forward)
    try:
        yield
    finally:
        for module, forward in earlier:
            del module.forward
            if forward:
                module.forward = forward


def checkpointed(blocks: Iterable[nn.Module]) -> AbstractContextManager[None]:
    """Recompute these blocks in the backward pass."""

    def call(index: int, forward: Work, *args: Any, **named: Any) -> Tensor:
        work = partial(forward, **named)
        return replayed(work, args) if torch.is_grad_enabled() else work(*args)

    return wrapped(blocks, call)
