"""One optimizer step: accumulation, loss scaling, clipping and the guard against NaN."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...base.callbacks import QUIET, Observer, stop_if_asked
from ...data.batches import Batch
from ...runtime.upcasting import upcast
from ..distributed.context import SINGLE_PROCESS, DistributedContext
from ..distributed.engines import Engine
from ..distributed.shards import local
from .settings import OptimizerSettings
from .updater import Updater

_FIRST_SCALE = 2.0**16
_STEPS_TO_GROW = 1000


class StepResult(NamedTuple):
    loss: float
    grad_norm: float
    """Before clipping."""

    @property
    def skipped(self) -> bool:
        return not (math.isfinite(self.loss) and math.isfinite(self.grad_norm))


class Counters(NamedTuple):
    steps: int
    updates: int
    scale: float
    steps_at_scale: int


class Stepper:
    """With `scale_loss`, for fp16, a step whose gradients overflow is redone at half the scale, so no data is lost."""

    def __init__(
        self,
        losses: Callable[[Batch], Tensor],
        parameters: Sequence[nn.Parameter],
        settings: OptimizerSettings,
        scale_loss: bool = False,
        *,
        updater: Updater | None = None,
        constrain: Callable[[Updater], None] = lambda updater: None,
        engine: Engine | None = None,
        team: DistributedContext = SINGLE_PROCESS,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        """`dtype` is what `losses` computes in."""
        self.dtype = dtype
        self.losses, self.parameters, self.settings = losses, parameters, settings
        self.updater, self.constrain = updater or Updater(parameters, settings), constrain
        self.engine, self.team = engine or Engine(), team
        self.scale_loss = scale_loss
        self.scale = _FIRST_SCALE if scale_loss else 1.0
        self.steps_at_scale = 0
        self.steps = 0
        """Skipped ones count."""
        self.is_torn = False
        """An update was broken off, so the weights are those of no step."""

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        """The only one, unless the weights are bf16 or sharded."""
        return self.updater.runs[0][0]

    def clear(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    @property
    def counters(self) -> Counters:
        return Counters(self.steps, self.updater.updates, self.scale, self.steps_at_scale)

    def rewind(self, earlier: Counters) -> None:
        """Take back a skipped step, which has changed nothing but the counters."""
        self.steps, _, self.scale, self.steps_at_scale = earlier

    def _clip(self) -> Tensor:
        most = self.settings.max_grad_norm or math.inf
        if all(master.is_direct for master in self.updater.masters.values()):
            return nn.utils.clip_grad_norm_(self.parameters, most)
        grads = [local(parameter.grad) for parameter in self.parameters if parameter.grad is not None]
        squares = torch.stack([torch.linalg.vector_norm(g, dtype=torch.float32) for g in grads]).square().sum()
        norm = math.sqrt(self.team.sum(float(squares)) if self.engine.shards else squares)
        if most < norm < math.inf:
            torch._foreach_mul_(grads, most / (norm + 1e-6))
        return squares.new_full((), norm)

    def _queue_gradients(self, batches: Sequence[Batch], observer: Observer) -> Tensor:
        """This process's share of the loss, and the norm, which are still on the device."""
        self.clear()
        count = self.team.sum(sum(len(batch.latents) for batch in batches if not batch.is_filler))
        shares, device = [], self.parameters[0].device
        for number, batch in enumerate(batches, 1):
            stop_if_asked(observer)
            with self.engine.accumulating() if number < len(batches) else nullcontext(), upcast(device, self.dtype):
                share = self.engine.forward(partial(self.losses, batch)).sum() / (
                    math.inf if batch.is_filler else count
                )
                (share * (self.scale * self.team.world_size)).backward()  # the engines average over the processes
            shares.append(share.detach())
        if self.scale != 1:
            torch._foreach_div_([local(p.grad) for p in self.parameters if p.grad is not None], self.scale)
        return torch.stack([torch.stack(shares).sum(), self._clip().to(device)])

    def _read(self, outcome: Tensor) -> StepResult:
        loss, norm = outcome.tolist()
        return StepResult(self.team.sum(loss), norm)

    def gradients(self, batches: Sequence[Batch], observer: Observer = QUIET) -> StepResult:
        """Leave the clipped gradient of the mean loss in the parameters. Items of all processes count alike."""
        return self._read(self._queue_gradients(batches, observer))

    def _attempt(self, batches: Sequence[Batch], learning_rate: float, observer: Observer) -> StepResult:
        """Update the weights, unless the result says that it was skipped."""
        outcome = self._queue_gradients(batches, observer)
        if self.updater.can_skip_on_device and self.team.world_size == 1:
            self.is_torn = True
            self.updater.step_unless(learning_rate, ~outcome.isfinite().all())
            result = self._read(outcome)
            self.updater.updates -= result.skipped
        elif not (result := self._read(outcome)).skipped:
            self.is_torn = True
            self.updater.step(learning_rate)
        self.is_torn = not result.skipped
        return result

    def step(self, batches: Sequence[Batch], learning_rate: float, observer: Observer = QUIET) -> StepResult:
        """A skipped step changes neither the weights nor the optimizer, nor does one that fails before its update."""
        result = self._attempt(batches, learning_rate, observer)
        while result.skipped and math.isfinite(result.loss) and self.scale > 1:
            self.scale, self.steps_at_scale = self.scale / 2, 0
            result = self._attempt(batches, learning_rate, observer)
        if not result.skipped:
            self.constrain(self.updater)
            self.updater.average()
            self.steps_at_scale += 1
            if self.scale_loss and self.steps_at_scale == _STEPS_TO_GROW:
                self.scale, self.steps_at_scale = self.scale * 2, 0
        self.steps += 1
        self.is_torn = False
        self.clear()
        return result
