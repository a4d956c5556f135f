"""One optimizer step: accumulation, loss scaling, clipping and the guard against NaN."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..data.batches import Batch
from ..protocols import QUIET, Observer, stop_if_asked
from .optimizer import OptimizerSettings

_FIRST_SCALE = 2.0**16
_STEPS_TO_GROW = 1000


class StepResult(NamedTuple):
    loss: float
    grad_norm: float
    """Before clipping."""

    @property
    def skipped(self) -> bool:
        return not (math.isfinite(self.loss) and math.isfinite(self.grad_norm))


class Stepper:
    """With `scale_loss`, for fp16, a step whose gradients overflow is redone at half the scale, so no data is lost."""

    def __init__(
        self,
        losses: Callable[[Batch], Tensor],
        parameters: Sequence[nn.Parameter],
        settings: OptimizerSettings,
        scale_loss: bool = False,
    ) -> None:
        self.losses, self.parameters, self.settings = losses, parameters, settings
        self.optimizer = settings.build(parameters)
        self.scale_loss = scale_loss
        self.scale = _FIRST_SCALE if scale_loss else 1.0
        self.steps_at_scale = 0

    def gradients(self, batches: Sequence[Batch], observer: Observer = QUIET) -> StepResult:
        """Leave the clipped gradient of the mean loss in the parameters. Every item counts the same."""
        self.optimizer.zero_grad()
        count = sum(len(batch.latents) for batch in batches)
        shares = []
        for batch in batches:
            stop_if_asked(observer)
            share = self.losses(batch).sum() / count
            (share * self.scale).backward()
            shares.append(share.detach())
        if self.scale != 1:
            torch._foreach_div_([p.grad for p in self.parameters if p.grad is not None], self.scale)
        norm = nn.utils.clip_grad_norm_(self.parameters, self.settings.max_grad_norm or math.inf)
        return StepResult(float(torch.stack(shares).sum()), float(norm))

    def step(self, batches: Sequence[Batch], learning_rate: float, observer: Observer = QUIET) -> StepResult:
        """A skipped step changes neither the weights nor the optimizer."""
        result = self.gradients(batches, observer)
        while result.skipped and math.isfinite(result.loss) and self.scale > 1:
            self.scale, self.steps_at_scale = self.scale / 2, 0
            result = self.gradients(batches, observer)
        if not result.skipped:
            for group in self.optimizer.param_groups:
                group["lr"] = learning_rate
            self.optimizer.step()
            self.steps_at_scale += 1
            if self.scale_loss and self.steps_at_scale == _STEPS_TO_GROW:
                self.scale, self.steps_at_scale = self.scale * 2, 0
        self.optimizer.zero_grad()
        return result
