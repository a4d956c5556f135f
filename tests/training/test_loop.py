from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from anima_core.base.errors import AnimaError, Cancelled
from anima_core.demo import miniature
from anima_core.families import open_model
from anima_core.families.anima.family import ANIMA
from anima_core.sampling.flow import TIMESTEP_SAMPLINGS, NoiseSettings
from anima_core.training.memory.settings import MemorySettings
from anima_core.training.optim.settings import OptimizerSettings
from anima_core.weights.lazy import Weights

from ..conformance.kit import Case, error
from ..helpers import Recorder, with_depth
from .kit import Failing, flat, logged, out_of_memory


def test_the_seed_fixes_the_whole_run_and_the_global_generator_is_left_alone(run, cache_of, pictures):
    data, state = cache_of(pictures, caption_dropout=0.5), torch.get_rng_state()
    first = run("a", data=data, steps=6)
    assert torch.equal(torch.get_rng_state(), state)
    torch.rand(5)
    second = run("b", data=data, steps=6)
    assert first.losses == second.losses and torch.equal(flat(first), flat(second))
    assert run("c", data=data, steps=6, seed=1).losses != first.losses


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_every_up_matrix_moves_the_same_with_and_without_checkpointing(run, precision):
    plain, lean = (run(f"{on}", steps=2, memory=MemorySettings(precision, on)) for on in (False, True))
    assert all(tensor.any() for tensor in load_file(lean.path).values())
    assert torch.equal(flat(plain), flat(lean))


def test_every_block_of_a_40_block_model_trains(run):
    base = ANIMA.own_weights(Weights.of(with_depth(load_file(miniature.MODEL), 40)))
    ups = [tensor for key, tensor in load_file(run(base=base, steps=1).path).items() if "lora_B" in key]
    assert len(ups) == 400 and all(up.any() for up in ups)


def test_accumulation_equals_a_larger_batch_even_when_uneven(run):
    whole, parts = run("whole", batch_size=4), run("parts", batch_size=3, accumulation=2)
    assert parts.losses == pytest.approx(whole.losses, rel=1e-4)
    assert [r["grad_norm"] for r in logged(parts)] == pytest.approx([r["grad_norm"] for r in logged(whole)], rel=1e-3)


def test_clipping(small):
    with small.with_lora() as layers:
        trainer = small.trainer(layers)

        def clipped():
            trainer.backward([small.batch])
            return float(trainer.updater.clip_grad_norm())

        norm = clipped()
        trainer.updater.settings = replace(trainer.updater.settings, max_grad_norm=norm / 4)
        assert clipped() == norm
        assert torch.cat([p.grad.flatten() for p in trainer.parameters]).norm() == pytest.approx(norm / 4, rel=1e-3)


def test_fp16_redoes_a_step_whose_gradients_overflow(stand_in):
    case = Case(stand_in, dtype=torch.float16)
    with case.with_lora() as layers:
        trainer = case.trainer(layers)
        trainer.scaler.scale = 2.0**30
        losses = [trainer.train_step([case.batch], 1e-3).loss for _ in range(3)]
    assert trainer.scaler.scale < 2.0**30 and error(torch.tensor(losses), case.want["losses"]) < 1e-2


def test_each_timestep_sampling_and_weighting_reaches_the_loss(run):
    choices = [NoiseSettings(sampling, discrete_flow_shift=3) for sampling in TIMESTEP_SAMPLINGS]
    choices += [NoiseSettings(weighting_scheme=scheme) for scheme in ("sigma_sqrt", "cosmap")]
    assert len({run(steps=1, noise=noise).losses[0] for noise in choices}) == len(choices)


def test_a_setting_that_nothing_reads_is_noted(run, observer):
    run(steps=1, noise=NoiseSettings("sigmoid", discrete_flow_shift=3))
    assert "no effect from: discrete_flow_shift" in observer.text


def test_epochs_and_the_schedule(run):
    records = logged(run(epochs=2, batch_size=3, optimizer=OptimizerSettings(0.01, schedule="linear", warmup=1)))
    assert [record["epoch"] for record in records] == [1, 1, 2, 2]
    assert [record["learning_rate"] for record in records] == pytest.approx([0.005, 0.01, 0.02 / 3, 0.01 / 3])


def test_the_same_loop_trains_full_weights_and_leaves_its_input_alone(run):
    tensors = open_model(miniature.MODEL)[1].cast(torch.float32).tensors()
    before = {key: tensor.clone() for key, tensor in tensors.items()}
    after = load_file(run(base=Weights.of(tensors), lora=None).path)
    assert after.keys() == {f"net.{key}" for key in before}
    assert all(torch.equal(tensors[key], t) and not torch.equal(after[f"net.{key}"], t) for key, t in before.items())


def test_a_nan_step_is_skipped_and_counted(run, observer):
    trained = run(family=Failing({3}))
    assert [record["loss"] is None for record in logged(trained)] == [False, False, True]
    assert "1 of 3 steps were skipped" in observer.text
    assert torch.equal(flat(trained), flat(run("b", steps=2)))


def test_lasting_nan_stops_the_run_and_keeps_the_last_good_weights(run, tmp_path):
    with pytest.raises(AnimaError, match="NaN or infinite for 10 steps in a row, up to step 12"):
        run(family=Failing(range(3, 99)), steps=50)
    assert not (tmp_path / "a.safetensors").exists()
    kept, want = load_file(tmp_path / "a-step000002.safetensors"), load_file(run("b", steps=2).path)
    assert all(torch.equal(kept[key], want[key]) for key in want)


def test_a_run_that_ends_in_nan_is_no_success(run, tmp_path):
    with pytest.raises(AnimaError, match="3 steps in a row, up to step 5"):
        run(family=Failing(range(3, 99)), steps=5)
    assert not (tmp_path / "a.safetensors").exists() and len(run(steps=5).losses) == 5


def test_a_stop_takes_effect_within_a_step_and_keeps_the_work(run, tmp_path):
    with pytest.raises(Cancelled):
        run(steps=50, observer=Recorder(stop_at=("Training", 2)))
    assert [path.name for path in tmp_path.glob("*.safetensors")] == ["a-step000002.safetensors"]


def test_running_out_of_memory_keeps_the_work_and_says_what_to_do(run, tmp_path):
    with pytest.raises(AnimaError, match=r"out of memory.*resolution"):
        run(family=Failing(range(2, 99), out_of_memory))
    assert (tmp_path / "a-step000001.safetensors").exists()


def test_a_finished_run_is_returned_and_never_overwritten(run):
    first = run()
    data = first.path.read_bytes()
    again = run(memory=MemorySettings(gradient_checkpointing=True))
    assert (again.reused, again.path, again.losses) == (True, first.path, first.losses)
    assert [run(**change).path.stem for change in ({"steps": 4}, {"seed": 1}, {"steps": 4})] == ["a_2", "a_3", "a_2"]
    assert first.path.read_bytes() == data
