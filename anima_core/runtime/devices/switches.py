"""PyTorch's process-wide switches, which a host or another node may have set for sampling."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch

from ...base.errors import cleaning_up


def _switches() -> Iterator[tuple[bool, Callable[[bool], object]]]:
    """The value and the setter of each that training needs off."""
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    yield cuda.fp16_bf16_reduction_math_sdp_allowed(), cuda.allow_fp16_bf16_reduction_math_sdp
    yield cudnn.benchmark, partial(setattr, cudnn, "benchmark")  # its trials ask for all the free VRAM
    if hasattr(cuda.matmul, "allow_fp16_accumulation"):
        yield cuda.matmul.allow_fp16_accumulation, partial(setattr, cuda.matmul, "allow_fp16_accumulation")


@contextmanager
def training_switches() -> Iterator[None]:
    """Keep sums in fp32 and cuDNN's autotuning off, and restore the switches afterwards."""
    with ExitStack() as stack:
        for value, set_to in _switches():
            stack.callback(cleaning_up("Restoring PyTorch's settings")(set_to), value)
            set_to(False)
        yield
