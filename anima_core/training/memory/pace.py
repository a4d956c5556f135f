"""Noticing that steps are far too slow, as they are when Windows' driver spills VRAM into RAM."""

from __future__ import annotations

import statistics
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import NamedTuple

from torch import nn

from ...base.messages import say
from ...runtime.attention.trial import Shape
from ...runtime.counting import bytes_of
from ...runtime.plans import MemoryPlan
from ...runtime.streaming import streamable

_SLOWER = 2.5
_STEPS_IN_A_ROW = 3
_USUAL_STEPS = 20
_MIN_STEPS = 3
_TIMES_THE_MATMULS = 4
"""A healthy step takes about twice the time of its matmuls."""
_CHUNKED_COST = 8
"""Chunked attention computes in fp32, and writes its scores out."""
_SECONDS_PER_BLOCK, _COPIED_PER_SECOND, _UPDATED_PER_SECOND = 0.04, 2e9, 5e8
"""For a slow CPU's Python, a PCIe 3.0 x4 link and the slowest optimizer."""
_ADVICE = say(
    "Another program may be using the GPU, or its VRAM may be spilling into RAM. Close that "
    "program, or stop the run and resume it with a lower memory_limit_gb. On Windows, set CUDA - "
    "Sysmem Fallback Policy to Prefer No Sysmem Fallback in NVIDIA's control panel."
)


class Workload(NamedTuple):
    flops: float = 0
    other_seconds: float = 0
    """A generous allowance for all but the arithmetic."""

    def slowest_sound(self, matmul_rate: float) -> float:
        return _TIMES_THE_MATMULS * self.flops / matmul_rate + self.other_seconds


def workload(
    blocks: Sequence[nn.Module], plan: MemoryPlan, batches: Sequence[Sequence[Shape]], is_chunked: bool
) -> Workload:
    """Estimate a step's work. Each batch is given by the shapes of one block's attention."""
    depth = len(blocks)
    parameters = list(blocks[0].parameters())
    weights, trained = (sum(p.numel() for p in parameters if p.requires_grad or not only) for only in (False, True))
    forwards = depth + plan.checkpointed
    flops = 0.0
    copied = 2.0 * plan.streamed * bytes_of(streamable(blocks[0]))
    other = depth * trained / _UPDATED_PER_SECOND
    for shapes in filter(None, batches):
        tokens = shapes[0].batch * shapes[0].queries
        width = shapes[0].heads * shapes[0].width
        attention = sum(4 * s.batch * s.queries * s.keys * s.heads * s.width for s in shapes)
        flops += 2 * tokens * (weights * (forwards + depth) + trained * depth)
        flops += attention * (forwards + 2.5 * depth) * (_CHUNKED_COST if is_chunked else 1)
        offloaded = 2 * plan.checkpointed * plan.offloaded * tokens * width * 4
        other += depth * _SECONDS_PER_BLOCK + (copied + offloaded) / _COPIED_PER_SECOND
    return Workload(flops, other)


class Pace:
    """Compares each step with earlier ones of its kind, and with what the device's matmul rate allows."""

    def __init__(self, note: Callable[[str], None], matmul_rate: Callable[[], float] | None = None) -> None:
        """The rate is measured at most once, and only if a step takes long enough to be in doubt."""
        self._note = note
        self._slow = 0
        self.has_warned = False
        self._matmul_rate = matmul_rate and cache(matmul_rate)
        self._usual: dict[Hashable, deque[float]] = defaultdict(lambda: deque(maxlen=_USUAL_STEPS))

    def _complaint(self, earlier: Sequence[float], seconds: float, work: Workload | None) -> str:
        if len(earlier) >= _MIN_STEPS and seconds >= _SLOWER * (usual := statistics.median(earlier)):
            return say("Steps have slowed from {usual:.2g} s to {seconds:.2g} s.", usual=usual, seconds=seconds)
        if work and work.flops and self._matmul_rate and seconds > work.other_seconds:
            rate = self._matmul_rate()
            if seconds > work.slowest_sound(rate):
                return say(
                    "Steps take {seconds:.2g} s, and this GPU needs {flops:.2g} s for their matmuls.",
                    seconds=seconds,
                    flops=work.flops / rate,
                )
        return ""

    def record(self, kind: Hashable, seconds: float, work: Workload | None = None) -> None:
        """The first step of a kind may compile kernels, and is not judged."""
        earlier = self._usual[kind]
        if self.has_warned or not earlier:
            earlier.append(seconds)
        elif complaint := self._complaint(earlier, seconds, work):
            self._slow += 1
            if self._slow == _STEPS_IN_A_ROW:
                self.has_warned = True
                self._note(complaint + " " + _ADVICE)
        else:
            earlier.append(seconds)
            self._slow = 0
