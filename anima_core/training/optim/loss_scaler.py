"""Dynamic loss scaling for fp16."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from ...runtime.shards import local

_INITIAL_SCALE = 2.0**16
_GROWTH_INTERVAL = 1000


class LossScaler:
    """Like `torch.amp.GradScaler`, but a step that overflows is repeated at half the scale, so no data is skipped."""

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self.scale = _INITIAL_SCALE if enabled else 1.0
        self.steps_at_scale = 0

    def unscale(self, parameters: Iterable[nn.Parameter]) -> None:
        if self.scale != 1:
            torch._foreach_div_([local(p.grad) for p in parameters if p.grad is not None], self.scale)

    def back_off(self) -> bool:
        """Halve the scale after an overflow. Returns False if it is 1 already."""
        if self.scale <= 1:
            return False
        self.scale = self.scale / 2
        self.steps_at_scale = 0
        return True

    def update(self) -> None:
        """Count a step without overflow."""
        self.steps_at_scale += 1
        if self.enabled and self.steps_at_scale == _GROWTH_INTERVAL:
            self.scale = self.scale * 2
            self.steps_at_scale = 0

    def state_dict(self) -> dict[str, Any]:
        return {"loss_scale": [self.scale, self.steps_at_scale]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.scale, self.steps_at_scale = state["loss_scale"]
