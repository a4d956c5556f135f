"""Stepping the optimizer during the backward pass, so that all gradients never exist at once."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ...base.callbacks import Observer, stop_if_asked
from ...data.batches import Batch
from ...runtime.upcasting import upcast
from .step import Stepper, StepResult


class FusedStepper(Stepper):
    """Each of the updater's runs is stepped as soon as it has its gradients.

    A loss that is not finite skips the step as usual. A gradient that is not finite shows too late for that: such
    values count as zero, and the step is reported as skipped.
    """

    def _update(self, number: int, norms: list[Tensor]) -> None:
        parameters = [master.parameter for master in self.updater.runs[number][1]]
        for grad in (parameter.grad for parameter in parameters if parameter.grad is not None):
            norms.append(torch.linalg.vector_norm(grad, dtype=torch.float32))
            grad.nan_to_num_(0, 0, 0)
        self.is_torn = True
        self.updater.step_run(number)
        for parameter in parameters:
            parameter.grad = None

    def _backward(self, loss: Tensor) -> Tensor:
        """The norm of the whole gradient."""
        waiting, norms = {number: len(run) for number, (_, run) in enumerate(self.updater.runs)}, list[Tensor]()

        def arrived(number: int, parameter: Tensor) -> None:
            waiting[number] -= 1
            if not waiting[number]:
                self._update(number, norms)

        hooks = [
            master.parameter.register_post_accumulate_grad_hook(partial(arrived, number))
            for number, (_, run) in enumerate(self.updater.runs)
            for master in run
        ]
        try:
            loss.backward()
        finally:
            for hook in hooks:
                hook.remove()
        for number in (number for number, count in waiting.items() if count):  # some of it was not used
            self._update(number, norms)
        return torch.stack(norms).norm()

    def _attempt(self, batches: Sequence[Batch], learning_rate: float, observer: Observer) -> StepResult:
        (batch,), updates = batches, self.updater.updates
        stop_if_asked(observer)
        with upcast(self.parameters[0].device, self.dtype):
            loss = self.losses(batch).sum() / len(batch.latents)
            if not math.isfinite(value := float(loss.detach())):
                return StepResult(value, math.nan)
            self.updater.begin(learning_rate)
            try:
                return StepResult(value, float(self._backward(loss)))
            finally:
                if not self.is_torn:
                    self.updater.updates = updates
