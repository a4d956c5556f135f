"""Lists a network's layers at any depth, without building every block."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import torch
from torch import nn


@cache
def _paths(network: Callable[[Any], nn.Module], config: Hashable) -> tuple[str, ...]:
    with torch.device("meta"):
        keys = network(config).state_dict()
    return tuple(key.removesuffix(".weight") for key in keys if not key.endswith(".bias"))


def layer_paths(network: Callable[[Any], nn.Module], one_block: Hashable, depth: int) -> list[str]:
    """`one_block` is the network's configuration at a depth of 1."""
    paths = _paths(network, one_block)
    return list({re.sub(r"^blocks\.0", f"blocks.{index}", path): None for index in range(depth) for path in paths})
