"""Stepping the optimizer during the backward pass."""

import math

import pytest

from anima_core.base.errors import AnimaError
from anima_core.methods.finetune.settings import FineTuneSettings
from anima_core.training.memory.settings import MemorySettings
from anima_core.training.optim import updater
from anima_core.training.optim.updater import Updater

from .kit import ADAPTERS, Failing, flat, logged, optimizer, out_of_memory, same

FUSED = MemorySettings(fused_backward=True)


@pytest.fixture(autouse=True)
def several_runs(monkeypatch):
    monkeypatch.setattr(updater, "VALUES_AT_ONCE", 100_000)


def full(kind="adamw", **changes):
    return {"lora": None, "optimizer": optimizer(kind, max_grad_norm=0, ema_decay=0.9), **changes}


@pytest.mark.parametrize(
    ("kind", "weights", "plan"),
    [
        ("adamw", {}, {"lean_activations": True}),
        ("adafactor", {"bf16_weights": True}, {"gradient_checkpointing": True}),
        ("adamw", {"bf16_weights": True, "stochastic_rounding": True}, {"precision": "bf16"}),
    ],
)
def test_it_gives_the_usual_result_and_resumes_as_either(run, kind, weights, plan):
    settings = full(kind, fine_tune=FineTuneSettings(**weights), steps=4)
    usual, fused = MemorySettings(**plan), MemorySettings(**plan, fused_backward=True)
    want = run("usual", memory=usual, **settings)
    run(memory=usual, stop_at=1, **settings)
    run(memory=fused, stop_at=3, **settings)
    got = run(memory=usual, **settings)
    assert same(got, want)
    assert [e["grad_norm"] for e in logged(got)] == pytest.approx([e["grad_norm"] for e in logged(want)], rel=1e-4)


def test_few_gradients_exist_at_once(run, monkeypatch):
    shares, step_chunk = [], Updater.step_chunk

    def watched(self, number):
        shares.append(sum(p.numel() for p in self.masters if p.grad is not None) / sum(p.numel() for p in self.masters))
        step_chunk(self, number)

    monkeypatch.setattr(Updater, "step_chunk", watched)
    run(memory=FUSED, **full(steps=1))
    assert len(shares) > 10 and max(shares) < 0.25


def spoiled_gradient(velocity):
    velocity.register_hook(lambda grad: grad * math.nan)
    return velocity


def test_nan_never_reaches_the_weights(run):
    assert same(run(family=Failing({2}), memory=FUSED, **full()), run("b", Failing({2}), **full()))
    late = run("c", Failing({2}, spoiled_gradient), memory=FUSED, **full())
    assert flat(late).isfinite().all() and [entry["loss"] is None for entry in logged(late)] == [False, True, False]


def test_running_out_is_not_retried_and_saves_only_a_whole_step(run, observer, monkeypatch):
    with pytest.raises(AnimaError, match="out of memory"):
        run(family=Failing({2}, out_of_memory), memory=FUSED, **full())
    assert "resume it from step 1" in observer.text
    step_chunk = Updater.step_chunk
    with monkeypatch.context() as patch, pytest.raises(AnimaError, match="out of memory"):
        patch.setattr(Updater, "step_chunk", lambda self, n: out_of_memory() if n == 3 else step_chunk(self, n))
        run(memory=FUSED, **full())
    assert "middle of step 2" in observer.text and same(run(memory=FUSED, **full()), run("b", **full()))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda: {"accumulation": 2}, "Set the accumulation to 1"),
        (lambda: {"optimizer": optimizer("adamw")}, "Set max_grad_norm to 0"),
        (lambda: {"memory": MemorySettings(fused_backward=True, retry=True)}, "Turn retry_out_of_memory off"),
        (lambda: {"memory": MemorySettings("fp16", fused_backward=True)}, "Use bf16 or fp32"),
        (lambda: {"optimizer": optimizer("prodigy", max_grad_norm=0)}, "looks at all layers together"),
        (lambda: {"lora": ADAPTERS["lora"]}, "for full fine-tunes"),
        (lambda: {"memory": MemorySettings(streamed_blocks=3)}, "Only frozen weights"),
        (lambda: {"memory": MemorySettings(quantize="int8")}, "Only frozen weights"),
    ],
)
def test_what_it_would_break_is_refused(run, changes, message):
    with pytest.raises(AnimaError, match=message):
        run(**full(memory=FUSED) | changes())
