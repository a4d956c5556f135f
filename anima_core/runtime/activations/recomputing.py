"""Dropping what the backward pass needs, and making it again when it is asked for.

One mechanism serves two grains. A checkpointed block replays all of itself. A lean block keeps the results of its
matmuls and attention, and replays only the steps between them that the network has marked as `recompute`. Either way
autograd's graph is the ordinary one, so the gradients are the same to the bit.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

Kept = Callable[[], Tensor]
"""Gives a saved tensor back."""
Work = Callable[..., Tensor]

_SMALL_SHARE = 256
"""A tensor with this share of the input's values is not worth replaying for."""


def as_it_is(tensor: Tensor) -> Kept:
    """Detached, or a result would keep the node that keeps it alive for ever."""
    return tensor.detach().detach


def _take(kept: Kept) -> Tensor:
    return kept()


class _Enough(Exception):
    """A replay has made the last tensor that is wanted."""


class _Slot:
    """Autograd holds it in a tensor's place, and so decides when the tensor is freed."""

    def __init__(self, replay: Replay, value: Tensor | None = None) -> None:
        self.replay, self.value = replay, value

    def __call__(self) -> Tensor:
        self.replay.again()  # also for a value that is at hand: a fused optimizer is about to change the weights
        assert self.value is not None
        return self.value


class Replay:
    """One call of `work`, whose first argument is its large input. It must draw no random numbers but seeded ones."""

    def __init__(self, work: Work, args: Sequence[Any], keep: Callable[[Tensor], Kept] = as_it_is) -> None:
        self._work, self._small = work, args[0].numel() // _SMALL_SHARE
        self._first: Kept | None = keep(args[0])
        self._first_needs_grad, self._rest = args[0].requires_grad, args[1:]
        self._saved: list[weakref.ref[_Slot]] = []
        self._views: list[tuple[weakref.ref[_Slot], tuple[Any, ...]]] = []

    def record(self, args: Sequence[Any]) -> Tensor:
        def drop(tensor: Tensor) -> Kept:
            if tensor.numel() <= self._small:
                return _Slot(self, tensor.detach())
            slot = _Slot(self)
            self._saved.append(weakref.ref(slot))
            return slot

        with saved_tensors_hooks(drop, _take):
            return self._work(*args)

    def of_result(self, view: Tensor) -> Kept:
        """Stands in for a view of the result, which a later step wants to save."""
        slot = _Slot(self)
        self._views.append((weakref.ref(slot), (view.shape, view.stride(), view.storage_offset())))
        return slot

    def again(self) -> None:
        if self._first is None:
            return
        first, self._first = self._first().detach().requires_grad_(self._first_needs_grad), None
        waiting, rest, self._rest = self._saved[::-1], self._rest, ()

        def fill(tensor: Tensor) -> Kept:
            if tensor.numel() > self._small and (slot := waiting.pop()()):
                slot.value = tensor.detach()
            if not (waiting or self._views):
                raise _Enough
            return Tensor  # this pass is never differentiated

        with suppress(_Enough), torch.enable_grad(), saved_tensors_hooks(fill, _take):
            result = self._work(first, *rest).detach()
            for reference, geometry in self._views:
                if slot := reference():
                    slot.value = result.as_strided(*geometry)


def replayed(work: Work, args: Sequence[Any], keep: Callable[[Tensor], Kept] = as_it_is) -> Tensor:
    """Checkpointing: only the input is kept, by `keep`."""
    return Replay(work, args, keep).record(args)


class _Lean(threading.local):
    makers: weakref.WeakKeyDictionary[Any, Replay] | None = None
    """Inside a lean call, the cheap step that made each storage."""


_lean = _Lean()


def _keep_leanly(tensor: Tensor) -> Kept:
    maker = _lean.makers.get(tensor.untyped_storage()) if _lean.makers is not None else None
    return maker.of_result(tensor) if maker else as_it_is(tensor)


def lean(work: Work, args: Sequence[Any]) -> Tensor:
    """Call `work`, keeping nothing that its cheap steps make."""
    outer, _lean.makers = _lean.makers, weakref.WeakKeyDictionary()
    try:
        with saved_tensors_hooks(_keep_leanly, _take):
            return work(*args)
    finally:
        _lean.makers = outer


def recompute(step: Work, *args: Any) -> Tensor:
    """`step(*args)`, marked as quicker to make again than it is worth keeping. Its result must not be changed."""
    if torch.compiler.is_compiling() or (makers := _lean.makers) is None or not torch.is_grad_enabled():
        return step(*args)
    replay, _lean.makers = Replay(step, args, _keep_leanly), None
    try:
        result = replay.record(args)
    finally:
        _lean.makers = makers
    makers[result.untyped_storage()] = replay
    return result
