"""Full checkpoints, in the form that ComfyUI's own loader takes."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..base.errors import require
from ..weights.lazy import Weights
from ..weights.metadata import SPEC_KEY, SPEC_VERSION, today
from .contract import Family


def finite(weights: Weights) -> Weights:
    """Make reading a NaN or infinite weight an error, so that no file with one is written."""

    def read(key: str) -> Tensor:
        tensor = weights.read(key)
        require(bool(tensor.isfinite().all()), f"{key} is NaN or too large for {tensor.dtype}, so nothing was saved.")
        return tensor

    return replace(weights, read=read)


def checkpoint_weights(family: Family[Any], weights: Weights, dtype: torch.dtype | None) -> Weights:
    """Name a model's weights for a file. Reading a weight that is not finite in `dtype` is an error."""
    return finite(weights.cast(dtype).renamed(lambda key: family.checkpoint_prefix + key))


def checkpoint_metadata(family: Family[Any], title: str) -> dict[str, str]:
    return {**family.checkpoint_metadata, SPEC_KEY: SPEC_VERSION, "modelspec.title": title, "modelspec.date": today()}
