"""What a CPU's timings hide of a step on a GPU: its kernels, their bytes, and the Python that launches them."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from unittest import mock

import torch
import torch.nn.functional as F

from anima_core.runtime import upcasting
from anima_core.runtime.attention import layer
from anima_core.runtime.devices import Backend

from .dispatch import Launch, as_on_cuda
from .setup import FULL_DEPTH, Job, Setup

Step = Callable[[Setup], AbstractContextManager[Job]]
PIXELS, _TIMINGS = 1024, 20
_FLOPS, _BYTES = 165.2e12, 1008e9
"""An RTX 4090's published rates for each second: bf16 with fp32 sums, and its memory bandwidth."""


def _launches(step: Step, setup: Setup) -> list[Launch]:
    with step(setup) as job, as_on_cuda(layer._MetaAttention) as launches:
        assert job.backward
        job.backward()
    return launches


def _python_seconds(step: Step, precision: str) -> float:
    """The fastest whole step of a model that is as deep as the real one, and so thin that its arithmetic takes no time.

    A layer norm stands in for CUDA's fused RMSNorm, which a CPU would split into several operations.
    """

    def timed(job: Job) -> float:
        started = time.perf_counter()
        job.run()
        return time.perf_counter() - started

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with (
            mock.patch.object(F, "rms_norm", lambda x, shape, weight, eps: torch.layer_norm(x, shape, weight)),
            mock.patch.object(upcasting, "has_half_arithmetic", lambda device, dtype: True),
            torch.backends.mkldnn.flags(enabled=False),
            step(Setup(FULL_DEPTH, 32, "cpu", precision, is_thin=True)) as job,
        ):
            return min(timed(job) for _ in range(_TIMINGS))
    finally:
        torch.set_num_threads(threads)


def _gpu_seconds(launches: list[Launch]) -> float:
    return sum(max(one.flops / _FLOPS, (one.main_bytes + one.other_bytes) / _BYTES) for one in launches)


def counts(step: Step, precision: str) -> dict[str, float]:
    """Count one block at 1024 px, as the difference between two depths. The estimate is for 28 blocks."""
    setup = Setup(1, PIXELS, "meta", precision)
    with mock.patch.object(Backend, "has_fused_rms_norm", True):
        shallow, deep = (_launches(step, replace(setup, blocks=blocks)) for blocks in (1, 2))
        python = _python_seconds(step, precision)
    other_bytes = sum(one.other_bytes for one in deep) - sum(one.other_bytes for one in shallow)
    gpu = _gpu_seconds(shallow) + (FULL_DEPTH - 1) * (_gpu_seconds(deep) - _gpu_seconds(shallow))
    return {
        "kernels_per_block": len(deep) - len(shallow),
        "other_kib_per_token_block": other_bytes / 1024 / setup.tokens,
        "python_ms_per_step": python * 1000,
        "estimated_rtx_4090_step_s": max(gpu, python),
    }
