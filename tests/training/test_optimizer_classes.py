"""Training and resuming with optimizers that are named by their class."""

import itertools
import random
import sys
from dataclasses import replace

import pytest
import torch
from torch import nn

from anima_core.base.errors import AnimaError
from anima_core.methods.lora.settings import LoraSettings, Targets
from anima_core.training.checks import require_device
from anima_core.training.memory.settings import MemorySettings
from anima_core.training.optim import updater
from anima_core.training.optim.snapshot import restore_snapshot, take_snapshot
from anima_core.training.optim.trial import state_bytes, tried_kind
from anima_core.training.optim.updater import Updater
from anima_core.training.settings import TrainSettings

from .kit import flat, logged, named, same
from .test_optimizers import stepped

CPU = torch.device("cpu")
SMALL = LoraSettings(4, 4, targets=Targets(blocks="0"))


def tried(name, arguments="", lora=SMALL):
    return tried_kind(TrainSettings(lora=lora, optimizer=named(name, arguments)), CPU)


def test_a_schedule_free_class_resumes_exactly_with_its_arguments_spelled_otherwise(run, observer):
    first, second = (
        {"optimizer": named(name, arguments), "lora": replace(SMALL, plus_ratio=2), "steps": 4}
        for name, arguments in [
            ("prodigyplus.ProdigyPlusScheduleFree", "d0=1e-4 d_coef=2 eps=None"),
            ("prodigyplusschedulefree", "eps=None d_coef=2.0 d0=0.0001"),
        ]
    )
    run(stop_at=2, **first)
    parts, whole = run(**second), run("whole", **first)
    assert "Resuming a from step 2" in observer.text
    assert same(parts, whole) and logged(parts) == logged(whole) and flat(parts).any()
    assert logged(whole)[0]["learning_rate"] == pytest.approx(1e-4)


@pytest.mark.parametrize(
    ("name", "arguments", "all_at_once", "one_rate"),
    [
        ("pytorch_optimizer.CAME", "", False, False),
        ("pytorch_optimizer.StableSPAM", "", False, False),  # a counter in an attribute
        ("pytorch_optimizer.MADGRAD", "", False, False),  # one in the state, but of no parameter
        ("pytorch_optimizer.AdaShift", "", False, False),  # a queue of tensors
        ("pytorch_optimizer.GaLore", "rank=4 update_proj_gap=5 scale=1.0 projection_type=std", False, False),  # objects
        ("pytorch_optimizer.Gravity", "", True, False),  # the global generator
        ("pytorch_optimizer.DAdaptAdam", "", True, True),  # tensors in the groups
    ],
)
def test_the_trial_resumes_each_kind_of_state_and_measures_the_class(name, arguments, all_at_once, one_rate):
    kind = tried(name, arguments)
    assert (kind.all_at_once, kind.one_rate) == (all_at_once, one_rate)


def _later_class(step):
    class Later(torch.optim.SGD):
        def __init__(self, params, lr):
            super().__init__(params, lr)
            self.counter = itertools.count(1)

        @torch.no_grad()
        def step(self):
            for parameter in (parameter for group in self.param_groups for parameter in group["params"]):
                step(self, parameter)

    return Later


@pytest.mark.parametrize(
    ("name", "step", "message"),
    [
        ("hidden", lambda self, p: p.sub_(p.grad / 100 / next(self.counter)), "cannot resume exactly"),
        ("odd", lambda self, p: self.state[p].update(counter=self.counter, p=p.add_(1)), "holds a count"),
        ("idle", lambda self, p: None, "never changed"),
        ("decaying", lambda self, p: p.mul_(0.9), "never changed weights that start at zero"),
        ("relative", lambda self, p: p.sub_(p.grad / p.norm()), "NaN of weights that start at zero"),
        ("quitting", lambda self, p: sys.exit(print("It lacks triton.")), "It lacks triton"),
        ("secondorder", lambda self, p: torch.autograd.grad(p.grad.sum(), p), "trial failed with RuntimeError"),
    ],
)
def test_a_class_of_a_later_version_is_refused_if_it_cannot_train_or_resume(monkeypatch, name, step, message):
    monkeypatch.setattr(torch.optim, name, _later_class(step), raising=False)
    with pytest.raises(AnimaError, match=f"torch.optim.{name} .*{message}"):
        require_device(TrainSettings(lora=SMALL, optimizer=named(f"torch.optim.{name}")), CPU, 1)


def test_random_steps_follow_from_the_seed_and_leave_the_global_generators_alone(monkeypatch):
    noisy = _later_class(lambda self, p: p.add_(torch.randn_like(p) + random.random()))
    monkeypatch.setattr(torch.optim, "noisy", noisy, raising=False)
    before, weights = (torch.get_rng_state(), random.getstate()), [nn.Parameter(torch.zeros(3)) for _ in range(3)]
    for weight, seed in zip(weights, (1, 1, 2), strict=True):
        Updater([weight], named("torch.optim.noisy"), seed=seed).step(1)
    assert torch.equal(weights[0], weights[1]) and not torch.equal(weights[0], weights[2])
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]


def test_what_a_class_cannot_do_depends_on_the_run():
    with pytest.raises(AnimaError, match="never changed"):
        tried("prodigyplus.ProdigyPlusScheduleFree", "fused_back_pass=True")
    with pytest.raises(AnimaError, match="in pairs"):
        tried("pytorch_optimizer.LoRARite", lora=replace(SMALL, plus_ratio=2))
    fused = TrainSettings(lora=None, optimizer=named("pytorch_optimizer.AdamS", max_grad_norm=0))
    with pytest.raises(AnimaError, match="all layers together"):
        require_device(replace(fused, memory=MemorySettings(fused_backward=True)), CPU, 1)


@pytest.mark.parametrize("name", ["Adagrad", "pytorch_optimizer.Muon", "SGDScheduleFree"])
def test_bf16_weights_take_the_steps_of_fp32_ones(name, monkeypatch):
    """These make their state in the constructor, need a group for each shape, and have an `eval` mode."""
    monkeypatch.setattr(updater, "VALUES_AT_ONCE", 100)
    results = [stepped(named(name), dtype, steps=3) for dtype in (torch.float32, torch.bfloat16)]
    want, got = (torch.cat([moving.result(p).flatten() for p in parameters]) for moving, parameters in results)
    assert torch.allclose(got, want, rtol=3e-7, atol=0)


@pytest.mark.parametrize("name", ["SGDScheduleFree", "ProdigyPlusScheduleFree", "pytorch_optimizer.SPlus"])
def test_the_result_is_the_classs_own_evaluation_point(name):
    moving, parameters = stepped(named(name, "d0=1e-3" * name.startswith("Prodigy")), torch.float32)
    trained, result = parameters[0].detach().clone(), moving.result(parameters[0])
    assert torch.equal(parameters[0], trained) and not torch.equal(result, trained) and moving.result_differs
    moving.chunks[0][0].eval()
    assert torch.equal(parameters[0], result)


def test_cautious_came_masks_the_step_and_the_decay():
    def second_step(name, arguments):
        weight = nn.Parameter(torch.ones(4))
        moving = Updater([weight], named(name, arguments))
        for grad in ([1.0, 1, -1, -1], [1.0, -0.01, 0.01, -1]):
            weight.grad, before = torch.tensor(grad), weight.detach().clone()
            moving.step(0.5)
        return weight.detach() - before, before

    plain, easy = second_step("pytorch_optimizer.CAME", "")[0], "LoraEasyCustomOptimizer.came.CAME"
    assert torch.allclose(second_step(easy, "")[0], plain)
    assert torch.allclose(second_step(easy, "update_strategy=cautious")[0], plain * torch.tensor([2, 0, 0, 2]))
    assert torch.allclose(second_step(easy, "update_strategy=grams")[0], plain * torch.tensor([1, -1, -1, 1]))
    change, before = second_step(easy, "weight_decay=0.2 cautious_weight_decay=True")
    assert torch.allclose(change, plain - 0.1 * before * torch.tensor([1, 0, 1, 0]), atol=1e-6)


def test_a_preconditioners_memory_is_counted_for_the_real_shapes():
    settings = named("pytorch_optimizer.SOAP")
    kind = replace(tried("SGD"), module="pytorch_optimizer", class_name="SOAP")
    assert state_bytes(settings, kind, [torch.empty(2048, 32, device="meta")] * 2) >= 2 * 4 * 2048**2


def test_a_state_file_cannot_make_objects_of_other_packages():
    moving, parameters = stepped(named("Adam"), torch.float32, steps=1)
    names = dict(zip(parameters, "ab", strict=True))
    tensors, snapshot = take_snapshot(moving, names)
    snapshot["attributes"]["step"] = ["object", "random", "Random", ["dict", []]]
    with pytest.raises(ValueError, match="not from torch"):
        restore_snapshot(moving, names, tensors.get, snapshot)
