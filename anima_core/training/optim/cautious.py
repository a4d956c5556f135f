"""CAME with cautious updates and cautious weight decay, which LoRA Easy Training Scripts adds to it."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import Tensor

_STRATEGIES = ("unmodified", "cautious", "grams")


def _redirected(change: Tensor, grad: Tensor, strategy: str) -> Tensor:
    """`cautious` keeps the part of a change that goes against the gradient. `grams` turns all of it that way."""
    if strategy == "grams":
        return -change.abs() * grad.sign()
    if strategy == "cautious":
        descends = (change * grad < 0).to(change.dtype)
        return change * descends / descends.mean().clamp(min=1e-3)
    return change


@cache
def with_caution(came: Any) -> Any:
    """Extend pytorch_optimizer's CAME."""

    class CautiousCAME(came):
        def __init__(
            self,
            params: Any,
            cautious: bool = False,
            update_strategy: str | None = "unmodified",
            cautious_weight_decay: bool = False,
            **arguments: Any,
        ) -> None:
            super().__init__(params, **arguments)
            self.strategy = "cautious" if cautious else update_strategy or "unmodified"
            self.decays_cautiously = cautious_weight_decay
            if self.strategy not in _STRATEGIES:
                raise ValueError(f"update_strategy must be one of {', '.join(_STRATEGIES)}, not {self.strategy!r}")

        @torch.no_grad()
        def step(self, closure: None = None) -> None:
            """CAME's change does not depend on the weights, so a step from zero gives it exactly, without decay."""
            stepped = [(p, p.data, group) for group in self.param_groups for p in group["params"] if p.grad is not None]
            try:
                for parameter, weight, _ in stepped:
                    parameter.data = torch.zeros_like(weight)
                super().step()
                for parameter, weight, group in stepped:
                    self._decay(weight, parameter.grad, group)
                    weight += _redirected(parameter.data, parameter.grad, self.strategy)
            finally:
                for parameter, weight, _ in stepped:
                    parameter.data = weight

        def _decay(self, weight: Tensor, grad: Tensor, group: dict[str, Any]) -> None:
            if self.decays_cautiously:
                weight *= 1 - group["weight_decay"] * group["lr"] * (grad * weight >= 0)
            elif group["weight_decouple"]:
                weight *= 1 - group["weight_decay"] * (1 if group["fixed_decay"] else group["lr"])
            else:  # as there, this comes after the moments, so it reaches only the strategy
                grad.add_(weight, alpha=group["weight_decay"])

    return CautiousCAME
