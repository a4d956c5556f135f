"""Full checkpoints, in the form that ComfyUI's own loader takes."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..errors import require
from ..families.contract import Family
from .weights import Weights


def checkpoint_weights(family: Family[Any], weights: Weights, dtype: torch.dtype | None) -> Weights:
    """Name a model's weights for a file. Reading a weight that is not finite in `dtype` is an error."""
    named = weights.cast(dtype).renamed(lambda key: family.checkpoint_prefix + key)

    def read(key: str) -> Tensor:
        tensor = named.read(key)
        require(bool(tensor.isfinite().all()), f"{key} is NaN or too large for {tensor.dtype}, so nothing was saved.")
        return tensor

    return replace(named, read=read)
