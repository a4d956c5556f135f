import math
import sys
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from anima_core.base.errors import AnimaError
from anima_core.data.batches import Sample, load_batch
from anima_core.demo import miniature
from anima_core.families import open_model
from anima_core.families.anima.family import ANIMA
from anima_core.methods.finetune.settings import FineTuneSettings
from anima_core.methods.lora.settings import LoraSettings
from anima_core.sampling.flow import LOSS_TYPES, NoiseSettings
from anima_core.training.optim import updater
from anima_core.training.optim.kinds import KINDS
from anima_core.training.optim.settings import OptimizerSettings
from anima_core.training.optim.updater import Updater
from anima_core.training.settings import OutputSettings, ValidationSettings
from anima_core.weights.tensor_file import open_weights

from ..conformance.kit import error
from .kit import flat, logged, optimizer


def stepped(settings, dtype, steps=5, stochastic=False):
    """Parameters and gradients that bf16 holds exactly."""
    generator = torch.Generator().manual_seed(0)
    parameters = [
        nn.Parameter(torch.randn(shape, generator=generator).bfloat16().to(dtype)) for shape in ((40, 30), (30,))
    ]
    moving = Updater(parameters, settings, stochastic=stochastic)
    for _ in range(steps):
        for parameter in parameters:
            parameter.grad = (1 + torch.randn(parameter.shape, generator=generator)).bfloat16().to(dtype)
        moving.step(settings.learning_rate)
        moving.update_ema()
    return moving, parameters


@pytest.mark.parametrize("kind", KINDS)
def test_bf16_weights_take_the_steps_of_fp32_ones(kind, monkeypatch):
    monkeypatch.setattr(updater, "VALUES_AT_ONCE", 100)
    results = [stepped(optimizer(kind), dtype) for dtype in (torch.float32, torch.bfloat16)]
    want, got = (torch.cat([moving.result(p).flatten() for p in parameters]) for moving, parameters in results)
    assert torch.allclose(got, want, rtol=3e-7, atol=0) and results[1][1][0].dtype == torch.bfloat16


@pytest.mark.parametrize("stochastic", [False, True])
def test_updates_far_below_bf16s_spacing_add_up(stochastic):
    weight = nn.Parameter(torch.ones(20_000, dtype=torch.bfloat16))
    moving = Updater([weight], OptimizerSettings(2e-5, weight_decay=0), stochastic=stochastic)
    for _ in range(400):
        weight.grad = torch.ones_like(weight)
        moving.step(2e-5)
    assert 1 - float(weight.detach().float().mean()) == pytest.approx(400 * 2e-5, rel=0.03)


@pytest.mark.parametrize("kind", KINDS)
def test_the_tables_defaults_are_the_librarys(kind):
    ours = replace(optimizer(kind), arguments=()).build([nn.Parameter(torch.ones(2))]).defaults
    theirs = KINDS[kind].load()([nn.Parameter(torch.ones(2))], **({"lr": 1e-3} if kind == "came" else {})).defaults
    assert all(ours.get(name) == theirs.get(name) for name in ("betas", "eps", "weight_decay"))


@pytest.mark.parametrize("kind", KINDS)
def test_every_optimizer_lowers_the_loss_on_held_out_images(run, cache_of, pictures, kind):
    data = cache_of(pictures, validation_split=0.25)
    for cached in data.items:  # a change that holds for all images, so that a few steps can learn it
        entry = open_weights(cached.latents)
        save_file({"latents": entry.read("latents") + 1}, cached.latents, dict(entry.metadata))
    result = run(data=data, optimizer=optimizer(kind), steps=12, batch_size=3, validation=ValidationSettings(99))
    first, last = (entry["validation_loss"] for entry in logged(result) if "loss" not in entry)
    assert last < 0.97 * first


def test_a_schedule_free_result_is_the_librarys_evaluation_point():
    moving, parameters = stepped(optimizer("adamwschedulefree"), torch.float32)
    trained, result = parameters[0].detach().clone(), moving.result(parameters[0])
    with moving.result_weights():
        assert torch.equal(parameters[0], result) and not torch.equal(result, trained)
    assert torch.equal(parameters[0], trained)
    moving.chunks[0][0].eval()
    assert torch.equal(parameters[0], result)


def test_the_result_is_the_moving_average(run):
    points = [0, *(flat(run(f"to{steps}", steps=steps)) for steps in (1, 2, 3))]
    want = 0
    for point, decay in zip(points[1:], (0.1, 2 / 11, 0.2), strict=True):
        want = decay * want + (1 - decay) * point
    assert error(flat(run(optimizer=OptimizerSettings(1e-3, ema_decay=0.2))), want) < 1e-5


@pytest.mark.parametrize(
    ("changes", "theirs", "arguments"),
    [
        ({"schedule": "linear"}, "linear", {}),
        ({"schedule": "cosine"}, "cosine", {}),
        ({"schedule": "cosine_with_restarts", "cycles": 3}, "cosine_with_hard_restarts", {"num_cycles": 3}),
        ({"schedule": "polynomial", "power": 2}, "polynomial_decay", {"power": 2}),
        ({"schedule": "cosine_with_min_lr", "min_rate": 0.1}, "cosine_with_min_lr", {"min_lr_rate": 0.1}),
    ],
)
def test_schedules_are_those_of_transformers_after_the_warm_up(changes, theirs, arguments):
    from transformers import optimization

    make = getattr(optimization, f"get_{theirs}_schedule_with_warmup")
    (want,) = make(torch.optim.SGD([nn.Parameter(torch.ones(1))], 1), 4, 35, **arguments).lr_lambdas
    rates = [OptimizerSettings(1, warmup=4, **changes).rate_at(step, 35) for step in range(35)]
    assert rates == pytest.approx([0.2, 0.4, 0.6, 0.8, *map(want, range(4, 35))], abs=1e-6)


def test_the_schedules_without_a_fixed_end_are_those_of_transformers_too():
    from transformers import optimization

    def theirs(make, **arguments):
        (want,) = make(torch.optim.SGD([nn.Parameter(torch.ones(1))], 1), 4, **arguments).lr_lambdas
        return pytest.approx(list(map(want, range(4, 40))), abs=1e-6)

    def ours(**changes):
        return [OptimizerSettings(1, warmup=4, **changes).rate_at(step, 40) for step in range(4, 40)]

    assert ours(schedule="inverse_sqrt") == theirs(optimization.get_inverse_sqrt_schedule)
    assert ours(schedule="inverse_sqrt", timescale=9) == theirs(optimization.get_inverse_sqrt_schedule, timescale=9)
    want = theirs(optimization.get_wsd_schedule, num_stable_steps=26, num_decay_steps=10, min_lr_ratio=0.1)
    assert ours(schedule="warmup_stable_decay", decay_steps=0.25, min_rate=0.1) == want


@pytest.mark.parametrize(("schedule", "halfway"), [("cosine_annealing", 0.5), ("rex", 0.5 / 0.55)])
def test_each_annealing_cycle_warms_up_to_a_lower_peak(schedule, halfway):
    settings = OptimizerSettings(1, schedule=schedule, warmup=2, cycles=2, cycle_decay=0.5, min_rate=0.1)
    rates = [settings.rate_at(step, 23) for step in (0, 1, 6, 11, 12, 17, 22)]
    assert rates == pytest.approx([0.55, 1, 0.1 + 0.9 * halfway, 0.3, 0.5, 0.1 + 0.4 * halfway, 0.1])


def test_adafactor_sets_its_own_rate_as_in_sd_scripts_and_says_so(run, observer):
    result = run(optimizer=OptimizerSettings(1e-3, kind="adafactor", schedule="cosine"))
    assert "relative_step=True and this schedule, there is no effect from: schedule, learning_rate" in observer.text
    assert flat(result).any() and logged(result)[0]["learning_rate"] == 0.01


def test_a_missing_library_is_named_before_any_work(anima, run_file, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "lion_pytorch", None)
    assert "pip install lion-pytorch" in anima("train", run_file("optimizer_type = 'Lion'"), status=2).err
    assert not (tmp_path / "out").exists()


def test_prodigy_refuses_several_rates_and_notes_a_low_one(run, observer):
    with pytest.raises(AnimaError, match="one learning rate for all"):
        run(optimizer=optimizer("prodigy"), lora=LoraSettings(plus_ratio=2))
    run(optimizer=replace(optimizer("prodigy"), learning_rate=1e-4))
    assert "should be 1" in observer.text


def test_the_losses():
    error, sigma = torch.tensor([[1e-4, -0.3, 50]] * 2), torch.tensor([0.0, 1.0])

    def penalties(kind, schedule="constant"):
        return NoiseSettings(loss_type=kind, huber_schedule=schedule, huber_c=0.4).penalties(error, sigma)

    assert torch.equal(penalties("l2"), error**2) and torch.equal(penalties("l1"), error.abs())
    smooth = [2 * (math.hypot(value, 0.4) - 0.4) for value in error[0].tolist()]
    assert penalties("smooth_l1")[0].tolist() == pytest.approx(smooth, rel=1e-5)
    assert penalties("huber")[0].tolist() == pytest.approx([0.4 * value for value in smooth], rel=1e-5)
    for schedule in ("snr", "exponential"):
        assert penalties("huber", schedule)[:, 1].tolist() == pytest.approx(
            [2 * (math.hypot(0.3, 1) - 1), 0.08], rel=1e-5
        )


def test_each_loss_and_input_perturbation_reach_the_run(run):
    choices = [NoiseSettings(loss_type=kind) for kind in LOSS_TYPES] + [NoiseSettings(max_timestep=100)]
    choices += [NoiseSettings(ip_noise_gamma=0.1, ip_noise_gamma_random_strength=on) for on in (False, True)]
    assert len({run(steps=1, noise=noise).losses[0] for noise in choices}) == len(choices)


def test_input_perturbation_leaves_the_target_alone(cache_of, pictures):
    plain, shaken = (
        load_batch(cache_of(pictures), [Sample(0, 1)], NoiseSettings(ip_noise_gamma=g), 16) for g in (0, 0.1)
    )
    assert torch.equal(plain.noise, shaken.noise) and plain.input_noise is None
    assert float((shaken.input_noise - shaken.noise).std()) == pytest.approx(0.1, rel=0.1)


def test_a_timestep_range_truncates_the_distribution():
    generator = torch.Generator().manual_seed(0)
    every = NoiseSettings().draw_sigmas(20_000, 256, generator)
    cut = NoiseSettings(min_timestep=500, max_timestep=950).draw_sigmas(2000, 256, generator)
    assert 0.5 <= cut.min() < cut.max() <= 0.95
    assert float(cut.mean()) == pytest.approx(float(every[(every > 0.5) & (every < 0.95)].mean()), abs=0.01)
    assert NoiseSettings(sigmoid_scale=0.1, max_timestep=5).draw_sigmas(9, 256, generator).le(0.005).all()


@pytest.mark.parametrize("bf16", [False, True])
def test_six_groups_learn_at_their_own_rates_and_0_freezes(run, tmp_path, bf16):
    rates = {"self_attn": 1e-3, "cross_attn": 2e-3, "mlp": 0, "modulation": 4e-3, "llm_adapter": 5e-3}
    base = open_model(miniature.MODEL)[1].cast(torch.bfloat16)
    for base_rate in (6e-3, 0):
        adam = OptimizerSettings(base_rate, eps=1e-16, weight_decay=0)
        result = run(
            base=base, steps=1, lora=None, optimizer=adam, fine_tune=FineTuneSettings(**rates, bf16_weights=bf16)
        )
        got = {key.removeprefix("net."): t for key, t in load_file(result.path).items()}
        moved = {key: float((t - base.read(key)).abs().max()) for key, t in got.items()}
        examples = {
            "blocks.2.self_attn.q_norm.weight": 1e-3,
            "blocks.2.cross_attn.v_proj.weight": 2e-3,
            "blocks.2.mlp.layer1.weight": 0,
            "blocks.2.adaln_modulation_mlp.1.weight": 4e-3,
            "final_layer.adaln_modulation.2.weight": 4e-3,
            "llm_adapter.blocks.0.mlp.0.bias": 5e-3,
            "final_layer.linear.weight": base_rate,
        }
        assert {key: moved[key] for key in examples} == pytest.approx(examples, rel=1e-3)


def test_a_fine_tune_is_a_net_checkpoint_with_modelspec_metadata(run, tmp_path):
    result = run(lora=None, output=OutputSettings(tmp_path, "tuned", precision="bf16"))
    stored = open_weights(result.path)
    assert {(key[:4], entry.dtype) for key, entry in stored.entries.items()} == {("net.", torch.bfloat16)}
    want = {"format": "pt", "modelspec.architecture": "anima-preview", "modelspec.title": "tuned"}
    assert want.items() <= stored.metadata.items() and "modelspec.implementation" in stored.metadata
    assert len(ANIMA.skeleton(open_model(result.path)[1]).blocks) == 6
