"""What the panel shows of a run that trained before its program was started."""

import json
from dataclasses import replace

import pytest

from anima_core.pipeline.prompts import Prompt
from anima_core.runs.folder import RunFolder
from anima_core.runs.record import TRAINING, record_of
from anima_core.training.callbacks.live import LiveRun
from anima_core.training.checkpoints.saved import checkpoints_of_run
from anima_core.training.optim.settings import OptimizerSettings
from anima_core.training.settings import PreviewSettings


def recalled(result):
    (live := LiveRun()).recall_ended(RunFolder(result))
    return live


def test_a_paused_run_has_its_total_and_a_killed_one_the_step_of_its_state(run, tmp_path):
    run(steps=160, stop_at=2)
    view = recalled(result := tmp_path / "a.safetensors").snapshot()
    assert (view["state"], view["step"], view["total"]) == ("paused", 2, 160)

    replace(record := record_of(result), status=TRAINING).save()
    with record.log.open("a") as log:
        log.writelines(json.dumps({"step": step, "loss": 0.5}) + "\n" for step in (3, 4))
    view = recalled(result).snapshot()
    assert (view["state"], view["step"]) == ("stopped", 2) and "reached step 4" in view["notes"][0]


@pytest.fixture
def validated(pictures, cache_of):
    return cache_of(pictures, validation_split=0.25)


def test_an_early_finish_keeps_its_total_and_its_note_on_the_best_checkpoint(run, validated):
    live = LiveRun(lambda: live.snapshot()["step"] == 3 and live._asked.add("finish"))
    result = run(steps=300, data=validated, live=live, optimizer=OptimizerSettings(2e-4)).path
    view = recalled(result).snapshot()
    assert (view["state"], view["step"], view["total"], view["is_worse"]) == ("finished", 3, 300, False)
    assert view["notes"][0] == "Finished early, at step 3 of 300." and view["notes"][1] in live.snapshot()["notes"]


def test_a_run_that_made_the_model_worse_says_so_and_has_no_best(run, validated, observer):
    result = run(data=validated, optimizer=OptimizerSettings(0.3)).path
    view = recalled(result).snapshot()
    assert "made the model worse" in observer.text and "Lower the learning rate" in view["notes"][0]
    assert view["is_worse"] and view["best_step"] is None
    assert not any(one.is_best or "best" in one.label for one in checkpoints_of_run(result))


def test_previews_keep_the_prompts_that_drew_them(run):
    def previews(text):
        return PreviewSettings(1, prompts=(Prompt(text, sample_steps=1, scale=1),), at_start=False)

    run(steps=1, previews=previews("first"))
    run(steps=9, previews=previews("second"), stop_at=3)
    live = recalled(run(steps=4, previews=previews("third")).path)
    assert [live.prompts_at(step) for step in (1, 2, 4)] == [["second"], ["second"], ["third"]]
    assert recalled(live.outset.result.with_stem("a")).prompts_at(1) == ["first"]
