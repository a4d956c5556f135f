from contextlib import nullcontext

import pytest
import torch

from anima_core.runtime.memory import free_device_memory

from ..helpers import REHEARSED_ON
from ..simulated import MACHINES, Simulation


@pytest.fixture(autouse=True)
def gpu():
    if not REHEARSED_ON and not torch.cuda.is_available():
        pytest.skip("no CUDA or ROCm GPU")
    with Simulation(MACHINES[REHEARSED_ON]).entered() if REHEARSED_ON else nullcontext():
        yield
        free_device_memory()
