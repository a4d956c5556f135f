"""A fast path that fails does not cost the run, and clean-up hides nothing."""

import itertools
import math

import pytest
import torch

from anima_core.base.errors import Cancelled
from anima_core.methods.lora.settings import LoraSettings
from anima_core.runtime.attention import Attend, choose_kernel
from anima_core.runtime.attention.kernels import sdpa
from anima_core.training.checkpoints.results import Results
from anima_core.training.memory.settings import MemorySettings

from ..conformance.kit import error, plan
from ..helpers import Recorder
from ..simulated.streams import Stream
from ..training.kit import Failing, flat, logged, same
from .conftest import DEPTH
from .test_quirks import Watching


def broken(*unused):
    raise RuntimeError("it broke")


def broken_backward(result):
    if result.requires_grad:
        result.register_hook(broken)
    return result


def nan_backward(result):
    if result.requires_grad:
        result.register_hook(lambda grad: grad * math.nan)
    return result


def from_the_second_step(start):
    """A family that calls `start` then, when all trials have passed."""
    passes = itertools.count()
    return Watching(lambda model, noisy: next(passes) == 1 and start())


@pytest.mark.parametrize("fault", [broken, broken_backward, lambda result: result * math.nan, nan_backward])
def test_a_kernel_that_fails_in_a_step_gives_way_to_the_next(run, simulate, observer, fault):
    simulation, memory = simulate("RTX 4090"), plan("smallest", DEPTH, precision="bf16")
    want = run("b", steps=3, observer=Recorder(), memory=memory)

    def start():
        simulation.kernel_faults["flash"] = lambda result, q, k: fault(result) if q.shape[2] == 16 else result

    got = run(family=from_the_second_step(start), steps=3, memory=memory)
    assert same(got, want) and got.losses == want.losses
    assert observer.text.count("in place of") == observer.text.count("cudnn in place of flash: it failed in a") == 1
    assert "copies failed" not in observer.text


def test_the_last_fused_kernel_gives_way_to_chunks_and_fp16_keeps_its_loss_scale(run, simulate, observer):
    simulation = simulate("RTX 2060")
    want = run("b", observer=Recorder())

    def start():
        simulation.kernel_faults["efficient"] = lambda result, q, k: nan_backward(result)

    got = run(family=from_the_second_step(start))
    assert [entry["grad_norm"] for entry in logged(got)] == pytest.approx([e["grad_norm"] for e in logged(want)], 0.02)
    assert observer.text.count("math in place of efficient") == 1
    assert b'loss_scale\\": [65536.0' in got.path.with_suffix(".state").read_bytes()


def test_nan_that_the_plain_path_gives_too_skips_the_step_and_blames_nothing(run, simulate, observer):
    simulation, sigmas = simulate("RTX 4090"), []

    class NanAtOneStep(Watching):
        def velocity(self, model, noisy, sigma, condition):
            if not noisy.is_meta and float(sigma) not in sigmas:
                sigmas.append(float(sigma))
                simulation.attention_calls.clear()
            return super().velocity(model, noisy, sigma, condition) * (math.nan if len(sigmas) == 2 else 1)

    got = run(family=NanAtOneStep(lambda *unused: None), steps=3)
    assert [entry["loss"] is None for entry in logged(got)] == [False, True, False]
    assert "in place of" not in observer.text and {"flash"} == {c[0] for c in simulation.attention_calls}


def test_an_error_that_the_plain_path_gives_too_is_raised_as_it_came(run, simulate, observer):
    simulate("RTX 2060")
    numbers = itertools.count()

    def fail(velocity):
        raise ValueError(f"attempt {next(numbers)}")

    with pytest.raises(ValueError, match="attempt 0"):
        run(family=Failing(range(2, 99), fail))
    assert "in place of" not in observer.text and "resume it from step 1" in observer.text


@pytest.mark.parametrize("fault", ["record_event", "wait_event", "no wait"])
def test_a_stream_that_fails_gives_way_to_blocking_copies(run, simulate, observer, monkeypatch, fault):
    simulate("RTX 4090")
    memory = plan("smallest", DEPTH)
    want = run("b", observer=Recorder(), memory=memory)
    patch = ("wait_event", lambda *unused: None) if fault == "no wait" else (fault, broken)
    if fault == "no wait":  # the late copies then land in VRAM that has been freed
        monkeypatch.setattr(Stream, "run_until", lambda stream, position: stream.copies.clear())
    assert same(run(family=from_the_second_step(lambda: monkeypatch.setattr(Stream, *patch)), memory=memory), want)
    assert observer.text.count("Overlapped copies failed") == 1 and "in place of" not in observer.text


@pytest.mark.parametrize(
    "works_for", [0, 3, 4, 6], ids=["its trial", "a first group", "a second group", "a later step"]
)
def test_a_fused_adamw_that_fails_gives_way_to_the_plain_one(run, simulate, observer, works_for):
    simulation, calls = simulate("RTX 4090"), itertools.count()
    settings = {"lora": LoraSettings(4, 4, plus_ratio=4), "memory": MemorySettings("fp32"), "steps": 3}
    want = run("b", observer=Recorder(), **settings)
    simulation.operation_faults["_fused_adamw_"] = lambda call: call() if next(calls) < works_for else broken()
    with pytest.raises(Cancelled):
        run(observer=(stopper := Recorder(("Training", 2))), **settings)
    assert stopper.text.count("Fused AdamW failed (it broke)") == 1
    simulation.operation_faults.clear()
    assert error(flat(run(**settings)), flat(want)) < 1e-4 and "failed" not in observer.text


def test_a_fused_adamw_that_is_wrong_never_touches_the_weights(run, simulate, observer):
    simulate("RTX 4090").operation_faults["_fused_adamw_"] = lambda call: None
    assert flat(run()).any() and "Fused AdamW failed (it gives wrong results)" in observer.text


def test_a_compiled_block_that_gives_nan_gives_way(run, observer, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda forward, **options: lambda *args: forward(*args) * math.nan)
    assert same(run(memory=MemorySettings(compile=True)), run("b"))
    assert observer.text.count("Compiling failed, so the run goes on without it: it gave NaN") == 1


def test_blocks_never_compile_to_cuda_graphs(run, monkeypatch):
    from torch._inductor import config

    seen = set()
    monkeypatch.setattr(torch, "compile", lambda f, **options: lambda *x: seen.add(config.triton.cudagraphs) or f(*x))
    with config.patch({"triton.cudagraphs": True}):
        run(memory=MemorySettings(compile=True))
        assert seen == {False} and config.triton.cudagraphs


@pytest.mark.parametrize("fault", [broken, lambda result: result * math.nan, torch.neg])
def test_sampling_falls_back_by_itself_and_leaves_the_training_kernel_alone(simulate, observer, fault):
    simulation, attend = simulate("RTX 4090"), Attend()
    attend.kernel = choose_kernel("auto", simulation.device, torch.bfloat16, True, observer.note)
    x = torch.randn(1, 40, 2, 16, device=simulation.device, dtype=torch.bfloat16)
    want = sdpa(x, x, x)
    simulation.kernel_faults["flash"] = lambda result, q, k: fault(result)
    with torch.no_grad():
        assert torch.equal(attend(x, x, x), want) and torch.equal(attend(x, x, x), want)
        assert attend(x[:, :9] * math.nan, x, x).isnan().all()
    assert len(observer.notes) == 1 and "cudnn in place of flash" in observer.text
    simulation.kernel_faults.clear()
    attend(x, x, x)
    assert simulation.attention_calls[-1][0] == "flash"


def test_a_lost_gpu_shows_its_own_error_and_not_the_clean_ups(run, simulate, caplog):
    simulation = simulate("RTX 4090")

    def lose(velocity):
        simulation.fatal_error = "a later call"
        raise RuntimeError("the first error")

    with pytest.raises(RuntimeError, match="the first error"):
        run(family=Failing({2}, lose), memory=plan("smallest", DEPTH))
    assert "Lifting the VRAM cap failed: a later call" in caplog.text
    simulation.fatal_error = ""


def test_a_clean_up_that_fails_hides_no_result_and_no_cancel(run, simulate, monkeypatch):
    simulation, save = simulate("RTX 4090"), Results.save

    def save_and_lose_the_gpu(*args, **named):
        path, simulation.fatal_error = save(*args, **named), "it is gone"
        return path

    monkeypatch.setattr(Results, "save", save_and_lose_the_gpu)
    with pytest.raises(Cancelled):
        run(observer=Recorder(("Training", 1)), memory=plan("smallest", DEPTH))
    simulation.fatal_error = ""
    assert run(memory=plan("smallest", DEPTH)).path.exists()
    simulation.fatal_error = ""
