import gc
import os
import shutil
import threading
import weakref
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from anima_core.base import files
from anima_core.base.errors import AnimaError, Cancelled
from anima_core.demo import miniature
from anima_core.families import open_model
from anima_core.families.anima.family import Anima
from anima_core.interop.run_file import read_run_file
from anima_core.jobs.caching import open_models
from anima_core.jobs.training import train, train_run
from anima_core.methods.finetune.settings import FineTuneSettings
from anima_core.methods.lora.settings import LoraSettings, Targets
from anima_core.runs.folder import RunFolder
from anima_core.sampling.flow import NoiseSettings
from anima_core.training.memory.settings import MemorySettings
from anima_core.training.optim.kinds import KINDS
from anima_core.training.optim.settings import OptimizerSettings
from anima_core.training.optim.updater import Updater
from anima_core.training.settings import OutputSettings, SaveSettings
from anima_core.weights.lazy import Weights
from anima_core.weights.metadata import About
from anima_core.weights.tensor_file import open_weights

from ..helpers import Recorder, draw_pictures
from .kit import ADAPTERS, DROPOUTS, Failing, flat, logged, optimizer, out_of_memory, same


def steps_in(folder, name="a"):
    return [int(path.stem[-6:]) for path in sorted(folder.glob(f"{name}-step*.safetensors"))]


def state_step(folder, name="a"):
    return int(open_weights(folder / f"{name}.state").metadata["ss_steps"])


def test_4_and_4_and_4_steps_equal_12(run, cache_of, pictures, observer):
    settings = {
        "data": cache_of(pictures, repeats=3, caption_dropout=0.3),
        "steps": 12,
        "batch_size": 2,
        "accumulation": 2,
        "lora": LoraSettings(4, 4, plus_ratio=2, max_norm=0.05, **DROPOUTS),
        "optimizer": OptimizerSettings(1e-2, schedule="cosine", warmup=2, ema_decay=0.9),
        "noise": NoiseSettings(ip_noise_gamma=0.1),
    }
    whole = run("whole", **settings)
    assert "resume it from step 4" in run(stop_at=4, **settings).text
    assert "Resuming a from step 4 of 12" in run(stop_at=8, memory=MemorySettings("auto", True), **settings).text
    parts = run(**settings)
    assert "Resuming a from step 8 of 12" in observer.text and parts.path.stem == "a"
    assert same(parts, whole) and logged(parts) == logged(whole) and parts.losses == whole.losses


@pytest.mark.parametrize(
    "changes",
    [
        {"lora": replace(ADAPTERS["lokr_dora"], **DROPOUTS)},
        {"lora": replace(ADAPTERS["loha"], **DROPOUTS)},
        {"memory": MemorySettings("fp16")},
        {"lora": None, "fine_tune": FineTuneSettings(llm_adapter=0, mlp=1e-4)},
        {"lora": None, "fine_tune": FineTuneSettings(bf16_weights=True)},
        {"lora": None, "fine_tune": FineTuneSettings(bf16_weights=True, stochastic_rounding=True)},
    ],
)
def test_every_kind_of_run_resumes_exactly(run, changes):
    run(stop_at=2, **changes)
    assert same(run(**changes), run("whole", **changes))


@pytest.mark.parametrize("kind", KINDS)
def test_every_optimizer_resumes_exactly(run, kind):
    settings = {"optimizer": optimizer(kind), "steps": 5}
    run(stop_at=3, **settings)
    parts, whole = run(**settings), run("whole", **settings)
    assert same(parts, whole) and logged(parts) == logged(whole) and flat(parts).any()


def test_extending_a_finished_cosine_run_moves_the_weights_again(run, observer):
    cosine = OptimizerSettings(1e-3, schedule="cosine")
    first = run(steps=4, optimizer=cosine)
    before, family = first.path.read_bytes(), Failing(())
    longer = run(steps=8, optimizer=cosine, family=family)
    assert "Extending a.safetensors from step 4 to 8, as a_2.safetensors" in observer.text and family.count == 4
    assert logged(longer)[:4] == logged(first) and logged(longer)[4]["learning_rate"] == pytest.approx(5e-4)
    assert (flat(longer) - flat(first)).norm() > 0.2 * flat(first).norm() and first.path.read_bytes() == before


def test_a_stopped_extension_resumes_itself_and_equals_the_long_run(run, observer):
    run(steps=2)
    run(steps=6, stop_at=4)
    longer = run(steps=6)
    assert "Resuming a_2 from step 4" in observer.text and same(longer, run("whole", steps=6))
    assert run(steps=2).path.stem == "a" and run(steps=6).reused


def test_a_stopped_run_can_be_made_longer_or_end_where_it_is(run, tmp_path):
    run(steps=5, stop_at=2)
    run(steps=9, stop_at=3)
    assert same(run(steps=3, family=Failing(range(99), out_of_memory)), run("whole", steps=3))
    assert (tmp_path / "a.safetensors").exists()


def test_a_shorter_run_or_one_without_state_starts_anew_and_says_why(run, observer, tmp_path):
    run(steps=4, saving=SaveSettings(keep_state=False))
    assert not (tmp_path / "a.state").exists()
    run(steps=5)
    assert "a_2: a.safetensors has no a.state to go on from" in observer.text
    assert same(run(steps=3), run("b", steps=3)) and "is past step 3 already" in observer.text


def test_changes_start_a_new_run_and_say_why(run, pictures, cache_of, observer):
    def reason(**changes):
        stopper = run(stop_at=1, **changes)
        return next(note for note in stopper.notes if "new run" in note)

    run(stop_at=2)
    assert "a_2: since a, learning_rate was 0.001 and is now 0.002." in reason(optimizer=OptimizerSettings(2e-3))
    assert "adapter kind was not set and is now 'loha'" in reason(lora=LoraSettings(4, 4, "loha"))
    tensors = open_model(miniature.MODEL)[1].tensors()
    tensors["blocks.0.mlp.layer1.weight"][0, 0] += 1
    assert "the base model changed" in reason(base=Weights.of(tensors))
    assert "the repeats" in reason(data=cache_of(pictures, repeats=2))
    caption = (pictures / "0.txt").read_text()
    (pictures / "0.txt").write_text("another caption")
    assert "a caption" in reason()
    (pictures / "0.txt").write_text(caption)
    assert run().path.stem == "a" and "Resuming a from step 2" in observer.text


def test_another_form_of_a_finished_run_needs_no_training(run, tmp_path):
    run()
    output = OutputSettings(tmp_path, "a", "kohya", "bf16", About(author="me"))
    again = run(output=output, family=Failing(range(99), out_of_memory))
    assert again.path.stem == "a_2" and len(again.losses) == 3
    assert {t.dtype for key, t in load_file(again.path).items() if "lora_up" in key} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("saving", "kept"),
    [
        (SaveSettings(every_steps=2), [2, 4, 6, 8]),
        (SaveSettings(every_steps=1, keep_last=2), [7, 8]),
        (SaveSettings(every_steps=2, keep_steps=2), [6, 8]),
        (SaveSettings(every_epochs=1, keep_epochs=1), [8]),
        (SaveSettings(every_steps=1, every_epochs=1, keep_steps=1), [4, 7, 8]),
    ],
)
def test_checkpoints_and_which_are_kept(run, tmp_path, saving, kept):
    run(steps=9, saving=saving)
    assert steps_in(tmp_path) == kept


def test_a_checkpoint_is_the_run_at_that_step_and_no_other_file_is_touched(run, tmp_path):
    run(saving=SaveSettings(every_steps=1))
    assert same(tmp_path / "a-step000002.safetensors", run("b", steps=2))
    (tmp_path / "a.safetensors").unlink(), (tmp_path / "a.state").unlink()
    assert run(seed=1, saving=SaveSettings(every_steps=1, keep_last=1)).path.stem == "a_2"
    assert (steps_in(tmp_path), steps_in(tmp_path, "a_2")) == ([1, 2], [2])


def test_state_is_saved_by_the_clock(run, tmp_path, monkeypatch):
    class Clock(Recorder):
        now = 0

        def progress(self, stage, done, total, detail=""):
            if stage == "Training":
                self.now, seen[done] = 120 * done, (tmp_path / "a.state").exists() and state_step(tmp_path)

    clock, seen = Clock(), {}
    monkeypatch.setattr(
        "anima_core.training.callbacks.checkpoints.time", type("time", (), {"monotonic": lambda: clock.now})
    )
    run(steps=7, observer=clock)
    assert [seen[step] for step in (3, 4, 6, 7)] == [False, 3, 3, 6]


@pytest.mark.parametrize("fault", [Cancelled, torch.OutOfMemoryError])
def test_five_stops_keep_the_work_and_give_the_memory_back(run, tmp_path, fault):
    class Watched(Failing):
        def velocity(self, model, *args):
            held.extend(map(weakref.ref, (model, *args[:1], *model.parameters())))
            return super().velocity(model, *args)

    def fail(velocity):
        raise fault

    held, errors = [], []
    gc.disable()
    try:
        for stop in range(1, 6):
            with pytest.raises((Cancelled, AnimaError)) as caught:
                run(steps=6, family=Watched(range(2, 99), fail))
            errors.append(caught)
            assert state_step(tmp_path) == stop and not any(reference() is not None for reference in held)
    finally:
        gc.enable()
    assert same(run(steps=6), run("whole", steps=6))


def test_an_update_that_is_broken_off_is_never_saved(run, tmp_path, monkeypatch, observer):
    average = Updater.update_ema
    with monkeypatch.context() as patch, pytest.raises(AnimaError, match="out of memory"):
        patch.setattr(Updater, "update_ema", lambda self: out_of_memory() if self.updates == 4 else average(self))
        run(steps=5, saving=SaveSettings(every_steps=2))
    assert state_step(tmp_path) == 2 and "it goes on from step 2" in observer.text
    assert same(run(steps=5), run("whole", steps=5))


def test_weights_that_turn_nan_replace_no_good_file(run, tmp_path):
    class Poisoned(Anima):
        def velocity(self, model, *args):
            if (tmp_path / "a.state").exists():
                model.blocks[0].mlp.layer1.up.data[0] = torch.nan
            return super().velocity(model, *args)

    with pytest.raises(AnimaError, match="NaN or infinite for 10 steps"):
        run(steps=50, family=Poisoned(), saving=SaveSettings(every_steps=2))
    assert steps_in(tmp_path) == [2] and state_step(tmp_path) == 2
    assert flat(tmp_path / "a-step000002.safetensors").isfinite().all() and same(run(), run("whole"))


def test_an_update_that_ruins_the_weights_prunes_no_good_checkpoint(run, tmp_path):
    with pytest.raises(AnimaError, match="NaN or infinite for 10 steps"):
        run(steps=50, family=Failing(range(5, 99)), saving=SaveSettings(every_steps=2, keep_last=1))
    assert steps_in(tmp_path) == [2, 4] and state_step(tmp_path) == 4


def test_a_disk_that_is_full_for_a_while_does_not_end_the_run(run, tmp_path, monkeypatch, observer, cache_of, pictures):
    def replace_unless_full(source, target):
        if observer.reached.get("Training") in (1, 2):
            raise OSError(28, "No space left on device")
        os.replace(source, target)

    data = cache_of(pictures)
    monkeypatch.setattr(files, "replace", replace_unless_full)
    run(steps=4, data=data, saving=SaveSettings(every_steps=1))
    assert steps_in(tmp_path) == [3] and "the run goes on" in observer.text and not list(tmp_path.glob(".*.tmp"))


def test_a_damaged_or_newer_state_is_named_and_left_alone(run, tmp_path, observer):
    run(stop_at=1)
    state = tmp_path / "a.state"
    stored = open_weights(state)
    tensors, metadata = stored.tensors(), dict(stored.metadata)
    save_file(tensors, state, metadata | {"anima_state": "2"})
    with pytest.raises(AnimaError, match="newer Anima Nodes"):
        run()
    save_file({key: t for key, t in tensors.items() if "blocks.1." not in key}, state, metadata)
    with pytest.raises(AnimaError, match=r"a\.state is damaged"):
        run()
    state.write_bytes(cut := state.read_bytes()[:-100])
    assert run().path.stem == "a_2" and "a.state cannot be read" in observer.text and state.read_bytes() == cut


def test_the_same_run_started_twice_at_once_is_trained_once(run, cache_of, pictures):
    data, results = cache_of(pictures), []
    threads = [threading.Thread(target=lambda: results.append(run(data=data))) for _ in range(2)]
    for act in (threading.Thread.start, threading.Thread.join):
        list(map(act, threads))
    assert sorted((one.path.stem, one.reused) for one in results) == [("a", False), ("a", True)]


def test_what_a_killed_write_left_is_cleared_away(run, tmp_path):
    old, recent, foreign = (tmp_path / name for name in (".0123456789ab.tmp", ".ba9876543210.tmp", ".notes.tmp"))
    for path in (old, recent, foreign):
        path.touch()
    for path in (old, foreign):
        os.utime(path, (0, 0))
    run()
    assert [path.exists() for path in (old, recent, foreign)] == [False, True, True]


def test_state_of_version_1_still_resumes(run, tmp_path, observer):
    settings = {
        "lora": LoraSettings(2, 2, targets=Targets("mlp", "0")),
        "optimizer": OptimizerSettings(1e-3, ema_decay=0.9),
    }
    shutil.copy(Path(__file__).with_name("version_1.state"), tmp_path / "a.state")
    resumed, whole = run(**settings), run("whole", **settings)
    assert "Resuming a from step 2" in observer.text and torch.allclose(flat(resumed), flat(whole), atol=1e-4)


def test_resume_goes_on_with_a_corrected_dataset_as_a_new_run(run_file, pictures, observer):
    def start(more="", resume="mine"):
        run = read_run_file(run_file(more), print)
        return train(run, open_models(run), observer, resume=resume)

    with pytest.raises(Cancelled):
        train_run(read_run_file(run_file(), print), Recorder(("Training", 2)))
    state = RunFolder(pictures.parent / "out/mine.safetensors").record.state.read_bytes()
    (pictures / "0.txt").write_text("a corrected caption")
    with pytest.raises(AnimaError, match=r"cannot resume from step 2 of 3: .*seed was 0"):
        start("seed = 1")
    trained = start()
    assert "a caption or the text encoder changed. It goes on from step 2 with that, as mine_2" in observer.text
    assert [one.step for one in RunFolder(trained.path).checkpoints()] == [2, 3] and len(trained.losses) == 3
    assert trained.path.with_name("mine.state").read_bytes() == state and start(resume="").reused
    draw_pictures(pictures / "more", 11, seed=3)
    start(resume="")
    assert "since mine_2, 11 images were added" in observer.text
