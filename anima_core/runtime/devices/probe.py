"""Measures a device's matmul speed, to tell whether a training step is abnormally slow."""

from __future__ import annotations

import time

import torch

from .backend import Backend

_SIDE = 2048
_MIN_SECONDS = 0.1
_MAX_REPEATS = 256


@torch.no_grad()
def matmul_rate(backend: Backend, dtype: torch.dtype) -> float:
    """Return FLOP/s. The cache is emptied first, since its blocks may be the ones that have spilled into RAM."""
    backend.empty_cache()
    x = torch.arange(_SIDE * _SIDE, device=backend.device, dtype=torch.float32).sin().view(_SIDE, _SIDE).to(dtype)
    result = x @ x.T
    repeats = 1
    while True:
        backend.synchronize()
        started = time.perf_counter()
        for _ in range(repeats):
            torch.mm(x, x.T, out=result)
        backend.synchronize()
        if (seconds := time.perf_counter() - started) >= _MIN_SECONDS or repeats >= _MAX_REPEATS:
            return repeats * 2 * _SIDE**3 / seconds
        repeats *= 4
