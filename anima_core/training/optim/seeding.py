"""Seeding the global generators for an optimizer that draws from them, so that its steps can be repeated."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

from ...runtime.devices import backend_of


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed PyTorch's, NumPy's and Python's generators, and afterwards give them their states back."""
    with ExitStack() as restoring:
        restoring.callback(random.setstate, random.getstate())
        restoring.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        restoring.callback(torch.set_rng_state, torch.get_rng_state())
        random.seed(seed)
        np.random.seed(seed % 2**32)  # noqa: NPY002
        torch.default_generator.manual_seed(seed)
        if backend_of(device).is_gpu:
            module = torch.get_device_module(device)
            restoring.callback(module.set_rng_state, module.get_rng_state(device), device)
            module.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        if generator_of := getattr(sys.modules.get("adv_optm.util.param_update"), "get_generator", None):
            generator_of(device).manual_seed(seed)  # this package rounds with generators of its own
        yield
