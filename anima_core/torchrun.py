"""This process's place among those that `torchrun` has started."""

from __future__ import annotations

import os

import torch

from .data.cache_settings import Share
from .errors import AnimaError, require


def _number(name: str, default: int) -> int:
    try:
        return int(os.environ.get(name) or default)
    except ValueError:
        raise AnimaError(f"The environment variable {name} must be a whole number.") from None


def own_share() -> Share:
    """Cluster jobs often set WORLD_SIZE for every program. Only a launcher sets LOCAL_RANK too."""
    share = Share(_number("RANK", 0), _number("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else Share()
    require(0 <= share.rank < share.processes, f"RANK is {share.rank}, but WORLD_SIZE is {share.processes}.")
    return share


def own_device(name: str) -> str:
    """A card for each process, unless the run file names one."""
    if name in ("auto", "cuda") and own_share().processes > 1 and torch.cuda.is_available():
        return f"cuda:{_number('LOCAL_RANK', 0) % torch.cuda.device_count()}"
    return name
