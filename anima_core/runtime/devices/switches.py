"""PyTorch's process-wide flags, which a host or another node may have set for sampling."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch

from ...base.errors import cleaning_up


def _switches() -> Iterator[tuple[bool, Callable[[bool], object]]]:
    """Yield the value and the setter of each flag that training needs off."""
    cuda = torch.backends.cuda
    cudnn = torch.backends.cudnn
    yield cuda.fp16_bf16_reduction_math_sdp_allowed(), cuda.allow_fp16_bf16_reduction_math_sdp
    yield cudnn.benchmark, partial(setattr, cudnn, "benchmark")  # autotuning asks for all the free VRAM
    if hasattr(cuda.matmul, "allow_fp16_accumulation"):
        yield cuda.matmul.allow_fp16_accumulation, partial(setattr, cuda.matmul, "allow_fp16_accumulation")


@contextmanager
def training_switches() -> Iterator[None]:
    """Turn off half-precision accumulation and cuDNN's autotuning, and restore them afterwards."""
    with ExitStack() as stack:
        for value, set_to in _switches():
            stack.callback(cleaning_up("Restoring PyTorch's settings")(set_to), value)
            set_to(False)
        yield
