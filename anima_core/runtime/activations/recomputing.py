"""Frees activations in the forward pass, and recomputes them in the backward pass.

Gradient checkpointing recomputes a whole block. "Lean activations" is selective checkpointing: it keeps the outputs of
matmuls and self-attention, and recomputes those of the steps that the network wraps in `recompute`, such as norms. Both
use saved-tensor hooks and leave autograd's graph unchanged, so the gradients are bit-identical.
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
        self.replay = replay
        self.value = value

    def __call__(self) -> Tensor:
        self.replay.rerun()  # even if the value is here: a fused optimizer is about to change the weights
        assert self.value is not None
        return self.value


class Replay:
    """Records one call of `forward`, to recompute it. `args[0]` is the large input. Randomness must be seeded."""

    def __init__(
        self, forward: Work, args: Sequence[Any], keep: Callable[[Tensor], SavedTensor] = keep_on_device
    ) -> None:
        self._forward = forward
        self._small = args[0].numel() // _SMALL_DIVISOR
        self._input: SavedTensor | None = keep(args[0])
        self._input_needs_grad = args[0].requires_grad
        self._rest = args[1:]
        self._saved: list[weakref.ref[_Placeholder]] = []

    def record(self, args: Sequence[Any]) -> Tensor:
        def drop(tensor: Tensor) -> SavedTensor:
            if tensor.numel() <= self._small:
                return _Placeholder(self, tensor.detach())
            placeholder = _Placeholder(self)
            self._saved.append(weakref.ref(placeholder))
            return placeholder

        with saved_tensors_hooks(drop, _unpack):
            return self._forward(*args)

    def rerun(self) -> None:
        if self._input is None:
            return
        first = self._input().detach().requires_grad_(self._input_needs_grad)
        self._input = None
        waiting = self._saved[::-1]
        rest = self._rest
        self._rest = ()

        def fill(tensor: Tensor) -> SavedTensor:
            if tensor.numel() > self._small and (placeholder := waiting.pop()()):
                placeholder.value = tensor.detach()
            if not waiting:
                raise _StopRecomputing
            return Tensor  # this pass is never differentiated

        with suppress(_StopRecomputing), torch.enable_grad(), saved_tensors_hooks(fill, _unpack):
            self._forward(first, *rest)


def replayed(forward: Work, args: Sequence[Any], keep: Callable[[Tensor], SavedTensor] = keep_on_device) -> Tensor:
    """Run `forward` with gradient checkpointing. Only its input is saved, through `keep`."""
    return Replay(forward, args, keep).record(args)


class _Recipe:
    """How to make the result of a `recompute` step again. It is then held until autograd has released all its uses."""

    def __init__(self, step: Work, args: Sequence[Any], needs_grad_mode: bool) -> None:
        self._step = step
        self._needs_grad_mode = needs_grad_mode
        self._args: list[Any] = [_Saved(arg) if isinstance(arg, Tensor) else arg for arg in args]
        self._result: Tensor | None = None

    def result(self) -> Tensor:
        if self._result is None:
            args = [arg.load() if type(arg) is _Saved else arg for arg in self._args]
            self._args = []
            if self._needs_grad_mode:
                with torch.enable_grad():
                    self._result = self._step(args[0].detach().requires_grad_(), *args[1:]).detach()
            else:
                self._result = self._step(*args)
        return self._result


class _Saved:
    """A tensor that is saved under `lean`: itself, or where it lies in the result of a `_Recipe`."""

    __slots__ = ("geometry", "recipe", "tensor")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor: Tensor | None = tensor.detach()
        if _lean.recipes and (recipe := _lean.recipes.get(tensor.untyped_storage())):
            self.drop(recipe)

    def drop(self, recipe: _Recipe) -> None:
        assert self.tensor is not None
        self.geometry = self.tensor.shape, self.tensor.stride(), self.tensor.storage_offset()
        self.recipe = recipe
        self.tensor = None

    def load(self) -> Tensor:
        return self.recipe.result().as_strided(*self.geometry) if self.tensor is None else self.tensor


class _Lean(threading.local):
    recipes: weakref.WeakKeyDictionary[Any, _Recipe] | None = None
    """During `lean`, how each storage that came from `recompute` was made."""
    latest: list[_Saved]
    """What autograd has saved since the last `recompute` step began."""
    keeps_attention = False


_lean = _Lean()


def _pack_lean(tensor: Tensor) -> _Saved:
    _lean.latest.append(saved := _Saved(tensor))
    return saved


def lean(forward: Work, args: Sequence[Any], keeps_attention: bool = False) -> Tensor:
    """Run `forward`, saving none of the results of its `recompute` steps. A compiled block `keeps_attention`."""
    _lean.keeps_attention = keeps_attention
    outer = _lean.recipes
    _lean.recipes = weakref.WeakKeyDictionary()
    _lean.latest = []
    try:
        with saved_tensors_hooks(_pack_lean, _Saved.load):
            return forward(*args)
    finally:
        _lean.recipes = outer
        _lean.latest = []


def recompute(step: Work, *args: Any) -> Tensor:
    """Run `step(*args)`, and under `lean` recompute its result instead of saving it. Do not change that in place.

    What the step saves of its own intermediate results is kept, unless they come from `recompute` too.
    """
    if torch.compiler.is_compiling() or (recipes := _lean.recipes) is None or not torch.is_grad_enabled():
        return step(*args)
    _lean.latest = latest = list[_Saved]()
    result = step(*args)
    storage = result.untyped_storage()
    own = [saved for saved in latest if saved.tensor is not None and saved.tensor.untyped_storage() is storage]
    if own and _lean.keeps_attention:
        return result
    # Attention saves its own output, and may take another kernel without gradients.
    recipes[storage] = recipe = _Recipe(step, args, needs_grad_mode=bool(own))
    for saved in own:
        saved.drop(recipe)
    return result
