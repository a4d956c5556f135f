"""What only a GPU can show of the memory plans: streams, pinned RAM, kernels, the cap, and never waiting."""

import importlib.util
from dataclasses import replace

import pytest
import torch

from anima_core.demo.run import demo_run
from anima_core.jobs.training import train_run
from anima_core.methods.lora.settings import LoraSettings
from anima_core.pipeline.prompts import Prompt
from anima_core.runtime.attention import KERNELS
from anima_core.runtime.memory import capped, free_memory
from anima_core.runtime.precision import compute_dtype, name_of
from anima_core.runtime.quantizing import FORMATS
from anima_core.training.memory.settings import MemorySettings
from anima_core.training.settings import PreviewSettings, TrainSettings
from benchmarks.rig import ours
from benchmarks.rig.counted import counted_peak
from benchmarks.rig.setup import Setup

from ..conformance.kit import PLANS, Case, error, plan
from ..helpers import REHEARSED_ON
from ..training.test_planner import narrow_model

pytestmark = pytest.mark.gpu
DEVICE, DEPTH = "cuda:0", 6


@pytest.fixture
def setup(gpu):
    return Setup(DEPTH, 384 if REHEARSED_ON else 1024, DEVICE, name_of(compute_dtype("auto", torch.device(DEVICE))))


def training(setup, memory):
    torch.manual_seed(0)
    model, batch = (narrow_model if REHEARSED_ON else ours.dit)(setup).cpu(), ours.batch(setup)
    return (
        model,
        batch,
        ours.training(model, batch, TrainSettings(lora=LoraSettings(32, 32), memory=memory), setup.where, setup.dtype),
    )


@pytest.mark.parametrize("compile", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", PLANS)
def test_conformance_gradients(stand_in, observer, name, compile):
    if compile and (REHEARSED_ON or not importlib.util.find_spec("triton")):
        pytest.skip("torch.compile needs a real GPU, and Triton")
    errors = Case(stand_in, device=DEVICE).planned_errors(plan(name, 2, compile=compile), observer.note)
    assert max(errors) < 5e-3 and "failed" not in observer.text


@pytest.mark.parametrize("name", KERNELS)
def test_each_kernel_that_the_card_has(stand_in, setup, observer, name):
    case = Case(stand_in, device=DEVICE, dtype=setup.dtype)
    errors = case.planned_errors(MemorySettings(attention=name, lean_activations=True), observer.note)
    if "in place of" in observer.text:
        pytest.skip(observer.notes[0])
    assert max(errors) < 0.15


def test_streams_change_no_gradient_at_the_real_width(setup):
    def gradients(name):
        _, batch, context = training(setup, plan(name, DEPTH))
        with context as (_, trainer):
            for _ in range(3):
                trainer.backward([batch])
            return torch.cat([parameter.grad.flatten() for parameter in trainer.parameters]).cpu()

    want = gradients("whole")
    assert max(error(gradients(name), want) for name in ("lean_streamed", "smallest")) < 2e-2


@pytest.mark.parametrize("name", ["lean", "checkpointed", "smallest"])
def test_the_estimate_holds_and_a_step_never_waits(setup, name):
    others = torch.cuda.memory_allocated(DEVICE)
    model, batch, context = training(setup, plan(name, DEPTH))
    with context as (planner, trainer):
        planner.step(trainer, [batch], 1e-4)
        peak = counted_peak(lambda: planner.step(trainer, [batch], 1e-4), model, setup.where, setup.dtype)
        assert planner.costs.peak(planner.plan) == pytest.approx(peak - others, rel=0.15)
        torch.cuda.set_sync_debug_mode("error")
        try:
            trainer.updater.step_unless(
                1e-4, ~(trainer.backward([batch]) + trainer.updater.clip_grad_norm()).isfinite()
            )
        finally:
            torch.cuda.set_sync_debug_mode("default")


def test_a_card_that_fills_up_makes_the_run_step_down(setup):
    _, batch, context = training(setup, MemorySettings())
    with context as (planner, trainer):
        before, first = free_memory(setup.where), planner.plan
        room = (planner.costs.peak(first) - torch.cuda.memory_allocated(DEVICE)) * 0.4
        with capped(setup.where, room):
            assert free_memory(setup.where) <= room + 1
            assert not planner.step(trainer, [batch], 1e-4).skipped and planner.plan != first
        assert free_memory(setup.where) > before - 2 * room


@pytest.mark.parametrize("kind", FORMATS)
def test_a_streamed_8_bit_run_with_previews(tmp_path, kind):
    previews = PreviewSettings(2, prompts=(Prompt("a star", sample_steps=2),))
    plain, narrow = (demo_run(tmp_path, 4, m) for m in (MemorySettings(), plan("smallest", DEPTH, quantize=kind)))
    got = train_run(replace(narrow, settings=replace(narrow.settings, previews=previews)))
    assert got.losses == pytest.approx(train_run(plain).losses, rel=0.1) and len(list(tmp_path.glob("sample/*"))) == 3
