"""Stepping the optimizer during the backward pass, so that all gradients never exist at once."""

from __future__ import annotations

import math
from functools import partial

import torch
from torch import Tensor

from .updater import StepResult, Updater


def _backward(updater: Updater, loss: Tensor) -> Tensor:
    """Step each chunk of parameters as soon as it has its gradients. Returns the norm of the whole gradient."""
    waiting = {number: len(chunk) for number, (_, chunk) in enumerate(updater.chunks)}
    norms = list[Tensor]()

    def update(number: int) -> None:
        parameters = [master.parameter for master in updater.chunks[number][1]]
        for grad in (parameter.grad for parameter in parameters if parameter.grad is not None):
            norms.append(torch.linalg.vector_norm(grad, dtype=torch.float32))
            grad.nan_to_num_(0, 0, 0)
        updater.step_chunk(number)
        for parameter in parameters:
            parameter.grad = None

    def arrived(number: int, parameter: Tensor) -> None:
        waiting[number] -= 1
        if not waiting[number]:
            update(number)

    hooks = [
        master.parameter.register_post_accumulate_grad_hook(partial(arrived, number))
        for number, (_, chunk) in enumerate(updater.chunks)
        for master in chunk
    ]
    try:
        loss.backward()
    finally:
        for hook in hooks:
            hook.remove()
    for number in (number for number, count in waiting.items() if count):  # some of its parameters were unused
        update(number)
    return torch.stack(norms).norm()


def fused_backward_step(updater: Updater, loss: Tensor, learning_rate: float) -> StepResult:
    """A non-finite loss skips the step as usual.

    A non-finite gradient shows too late for that: such values count as zero, and the step is reported as skipped.
    """
    if not math.isfinite(value := float(loss.detach())):
        return StepResult(value, math.nan)
    updates = updater.updates
    updater.begin(learning_rate)
    try:
        return StepResult(value, float(_backward(updater, loss)))
    finally:
        if not updater.is_mid_update:
            updater.updates = updates
