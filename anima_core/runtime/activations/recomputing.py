"""Frees activations in the forward pass, and recomputes them in the backward pass.

Gradient checkpointing recomputes a whole block. "Lean activations" is selective checkpointing: it keeps the outputs of
matmuls and attention, and recomputes only the steps that the network wraps in `recompute`, such as norms. Both use
saved-tensor hooks and leave autograd's graph unchanged, so the gradients are bit-identical.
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

SavedTensor = Callable[[], Tensor]
"""Returns a tensor that was saved for the backward pass."""
Work = Callable[..., Tensor]

_SMALL_DIVISOR = 256
"""Tensors of at most 1/256 of the input's size are kept, since recomputing them would save little."""


def keep_on_device(tensor: Tensor) -> SavedTensor:
    """Save a tensor where it is. Without detaching, an output and its autograd node would form a reference cycle."""
    return tensor.detach().detach


def _unpack(saved: SavedTensor) -> Tensor:
    return saved()


class _StopRecomputing(Exception):
    """Ends a recomputation early, once the last needed tensor is made."""


class _Placeholder:
    """A placeholder that autograd saves instead of a tensor. The recomputed tensor is freed with it."""

    def __init__(self, replay: Replay, value: Tensor | None = None) -> None:
        self.replay, self.value = replay, value

    def __call__(self) -> Tensor:
        self.replay.rerun()  # even if the value is here: a fused optimizer is about to change the weights
        assert self.value is not None
        return self.value


class Replay:
    """Records one call of `forward`, to recompute it. `args[0]` is the large input. Randomness must be seeded."""

    def __init__(
        self, forward: Work, args: Sequence[Any], keep: Callable[[Tensor], SavedTensor] = keep_on_device
    ) -> None:
        self._forward, self._small = forward, args[0].numel() // _SMALL_DIVISOR
        self._input: SavedTensor | None = keep(args[0])
        self._input_needs_grad, self._rest = args[0].requires_grad, args[1:]
        self._saved: list[weakref.ref[_Placeholder]] = []
        self._views: list[tuple[weakref.ref[_Placeholder], tuple[Any, ...]]] = []

    def record(self, args: Sequence[Any]) -> Tensor:
        def drop(tensor: Tensor) -> SavedTensor:
            if tensor.numel() <= self._small:
                return _Placeholder(self, tensor.detach())
            placeholder = _Placeholder(self)
            self._saved.append(weakref.ref(placeholder))
            return placeholder

        with saved_tensors_hooks(drop, _unpack):
            return self._forward(*args)

    def output_placeholder(self, view: Tensor) -> SavedTensor:
        """Return a placeholder for a view of the output, which a later operation saves for its backward pass."""
        placeholder = _Placeholder(self)
        self._views.append((weakref.ref(placeholder), (view.shape, view.stride(), view.storage_offset())))
        return placeholder

    def rerun(self) -> None:
        if self._input is None:
            return
        first, self._input = self._input().detach().requires_grad_(self._input_needs_grad), None
        waiting, rest, self._rest = self._saved[::-1], self._rest, ()

        def fill(tensor: Tensor) -> SavedTensor:
            if tensor.numel() > self._small and (placeholder := waiting.pop()()):
                placeholder.value = tensor.detach()
            if not (waiting or self._views):
                raise _StopRecomputing
            return Tensor  # this pass is never differentiated

        with suppress(_StopRecomputing), torch.enable_grad(), saved_tensors_hooks(fill, _unpack):
            result = self._forward(first, *rest).detach()
            for reference, geometry in self._views:
                if placeholder := reference():
                    placeholder.value = result.as_strided(*geometry)


def replayed(forward: Work, args: Sequence[Any], keep: Callable[[Tensor], SavedTensor] = keep_on_device) -> Tensor:
    """Run `forward` with gradient checkpointing. Only its input is saved, through `keep`."""
    return Replay(forward, args, keep).record(args)


class _Lean(threading.local):
    producers: weakref.WeakKeyDictionary[Any, Replay] | None = None
    """During `lean`, the `recompute` call that produced each storage."""


_lean = _Lean()


def _pack_lean(tensor: Tensor) -> SavedTensor:
    producer = _lean.producers.get(tensor.untyped_storage()) if _lean.producers is not None else None
    return producer.output_placeholder(tensor) if producer else keep_on_device(tensor)


def lean(forward: Work, args: Sequence[Any]) -> Tensor:
    """Run `forward`, saving nothing that its `recompute` steps produce."""
    outer, _lean.producers = _lean.producers, weakref.WeakKeyDictionary()
    try:
        with saved_tensors_hooks(_pack_lean, _unpack):
            return forward(*args)
    finally:
        _lean.producers = outer


def recompute(step: Work, *args: Any) -> Tensor:
    """Run `step(*args)`, and under `lean` recompute it instead of saving it. Do not change its output in place."""
    if torch.compiler.is_compiling() or (producers := _lean.producers) is None or not torch.is_grad_enabled():
        return step(*args)
    replay, _lean.producers = Replay(step, args, _pack_lean), None
    try:
        result = replay.record(args)
    finally:
        _lean.producers = producers
    producers[result.untyped_storage()] = replay
    return result
