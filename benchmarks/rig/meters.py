"""Time, memory, and the machine's matmul rate."""

from __future__ import annotations

import platform
import re
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from anima_core.runtime.counting import bytes_of
from anima_core.runtime.upcasting import has_half_arithmetic, upcast

from .setup import Job, Setup

_MARK = "block boundary"


def hardware(setup: Setup) -> str:
    name = platform.processor() or platform.machine()
    with suppress(OSError, TypeError):
        name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]  # type: ignore[index]
    name = f"{name} ({torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads)"
    name = setup.backend.describe()["device"] if setup.backend.is_gpu else name
    emulated = "" if has_half_arithmetic(setup.where, setup.dtype) else f", {setup.precision} products taken in fp32"
    return f"{name}, PyTorch {torch.__version__}{emulated}"


def seconds(run: Callable[[], object], setup: Setup) -> float:
    wait = setup.backend.synchronize
    with upcast(setup.where, setup.dtype):
        wait()
        started = time.perf_counter()
        run()
        wait()
        return time.perf_counter() - started


def _rate(setup: Setup, rows: int, columns: int, repeats: int) -> float:
    dtype = setup.dtype if has_half_arithmetic(setup.where, setup.dtype) else torch.float32
    x, weight = (torch.randn(count, 2048, device=setup.where).to(dtype) for count in (rows, columns))
    result = x.new_empty(rows, columns)

    def run() -> None:
        for _ in range(repeats):
            torch.mm(x, weight.T, out=result)

    return repeats * 2 * rows * weight.numel() / min(seconds(run, setup) for _ in range(3))


def matmul_rate(setup: Setup) -> float:
    """FLOPs a second: the best of several products of the model's sizes."""
    rows, repeats = (4096, 20) if setup.backend.is_gpu else (1024, 1)
    return max(_rate(setup, rows, columns, repeats) for columns in (2048, 8192))


def _marked(job: Job, setup: Setup, mark: Callable[[], object]) -> None:
    """Run it, with a mark before the first block and after the last."""

    def hook(*unused: Any) -> None:
        mark()

    with ExitStack() as hooks:
        if job.blocks:
            hooks.enter_context(job.blocks[0].register_forward_pre_hook(hook))
            hooks.enter_context(job.blocks[-1].register_forward_hook(hook))
        seconds(job.run, setup)


def _levels_on_card(job: Job, setup: Setup) -> tuple[int, list[int]]:
    levels: list[int] = []
    setup.backend.reset_peak_memory()
    _marked(job, setup, lambda: levels.append(setup.backend.allocated_memory()))
    return setup.backend.peak_memory() or 0, levels


def _levels_on_cpu(job: Job, setup: Setup) -> tuple[int, list[int]]:
    def mark() -> None:
        with record_function(_MARK):
            return

    held = bytes_of(job.held())
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        _marked(job, setup, mark)
    results: Any = recording.profiler
    events = sorted(
        (e for e in results.kineto_results.events() if e.name() in ("[memory]", _MARK)), key=lambda e: e.start_ns()
    )
    levels = list(accumulate(0 if event.name() == _MARK else event.nbytes() for event in events))
    return held + max(levels), [level for level, event in zip(levels, events, strict=True) if event.name() == _MARK]


def memory(job: Job, setup: Setup) -> dict[str, float]:
    """As PyTorch's allocator saw it. Saved activations are all that the blocks' forward passes leave allocated."""
    peak, levels = (_levels_on_card if setup.backend.is_gpu else _levels_on_cpu)(job, setup)
    saved = (
        {"saved_kib_per_token_block": (levels[1] - levels[0]) / 1024 / setup.tokens / setup.blocks} if levels else {}
    )
    return {"peak_gb": peak / 1e9, **saved}
