"""What the simulated machines assume of a real allocator."""

import os

import pytest
import torch

from anima_core.demo.run import demo_run
from anima_core.jobs.training import train_run
from anima_core.runtime.memory import capped, free_memory

from ..conformance.kit import plan
from ..helpers import REHEARSED_ON

pytestmark = pytest.mark.gpu
DEVICE = torch.device("cuda:0")


def test_the_allocator_is_the_one_that_was_asked_for():
    is_asked = "cudaMallocAsync" in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "") or REHEARSED_ON == "RTX 4090"
    assert (torch.cuda.get_allocator_backend() == "cudaMallocAsync") == is_asked


def test_a_cap_holds_and_is_lifted():
    with capped(DEVICE, 1e8), pytest.raises(torch.OutOfMemoryError):
        torch.empty(int(3e8), dtype=torch.uint8, device=DEVICE)
    assert torch.empty(int(3e8), dtype=torch.uint8, device=DEVICE).device == DEVICE


def test_a_run_gives_its_vram_back(tmp_path):
    train_run(demo_run(tmp_path / "first", 1, plan("smallest", 6)))  # the libraries keep their workspaces
    free, allocated = free_memory(DEVICE), torch.cuda.memory_allocated()
    train_run(demo_run(tmp_path / "second", 2, plan("smallest", 6, limit_gb=1)))
    assert torch.cuda.memory_allocated() <= allocated and free_memory(DEVICE) > free - 2e8
