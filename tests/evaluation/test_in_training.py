"""Scoring while a run trains, and finishing it once likeness stalls."""

import json
import shutil

import pytest
import torch

from anima_core import AnimaError, Callback, LiveRun, evaluate_run, train_run
from anima_core.cli import rented
from anima_core.evaluation.scoring.report import Scored
from anima_core.evaluation.scoring.scorer import Scoreboard
from anima_core.evaluation.scoring.scores import Scores
from anima_core.jobs.export.returning import take_back_zip
from anima_core.runs.files import checkpoints_of
from anima_core.runs.folder import RunFolder
from anima_core.training.callbacks.evaluation import EvaluationCallback
from anima_core.training.callbacks.previews import PreviewKit
from anima_core.training.callbacks.trackers import Trackers

from ..helpers import Recorder
from ..jobs.test_export import export, home_in, incoming, unpacked
from ..training.conftest import card  # noqa: F401
from ..training.kit import logged, same


class Killed(BaseException):
    pass


@pytest.fixture
def likeness(monkeypatch):
    """Gives each step the likeness that the test puts into this list. The first is the base model's."""
    values = []

    def scores(value):
        if isinstance(value, BaseException):
            raise value
        return Scores(value, 0.0, 0.0, 1.0, value - values[0], {"zuno": value})

    def score(board, step, path, digest, observer):
        board.store.base = scores(values[0])
        board.store.add(Scored(step, path, scores(values[step]), digest))
        board.store.save()

    monkeypatch.setattr(EvaluationCallback, "_draw", lambda *unused: None)
    monkeypatch.setattr(Scoreboard, "score", score)
    return values


def test_it_changes_no_bit_and_reaches_the_panel_and_the_trackers(run_with, card, drawn):  # noqa: F811
    values = {"ema_decay": 0.5, "network_dropout": 0.2, "blocks_to_swap": 1, "gradient_checkpointing": True}
    values |= {"save_every_n_steps": 2, "validation_split": 0.34}
    plain, live, trackers, tracked = train_run(run_with(output_name="plain", **values)), LiveRun(), Trackers(print), {}
    trackers.on_log = lambda step, values: tracked.setdefault(step, {}).update(values)
    scored = train_run(run := run_with(evaluate_during_training=True, **values), callbacks=[live, trackers])
    assert same(plain, scored) and logged(plain) == logged(scored) and drawn == ["base", "checkpoint", "checkpoint"]

    shown, recalled = json.loads(json.dumps(live.snapshot()))["scores"], LiveRun()
    assert [one["path"] for one in shown["checkpoints"]] == ["mine-step000002.safetensors", "mine.safetensors"]
    assert tracked[3]["evaluation/likeness"] == shown["checkpoints"][1]["likeness"] and shown["reason"] in live._notes
    recalled.recall_ended(RunFolder(scored.path))
    assert recalled.snapshot()["scores"] == shown
    assert evaluate_run(run).checkpoints == live.report.checkpoints and len(drawn) == 3


def test_a_failure_is_said_once_and_the_run_goes_on(run_with, monkeypatch, observer):
    def failing(*unused):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(PreviewKit, "sample", failing)
    trained = train_run(run_with(evaluation_patience=1), observer)
    assert (
        len(trained.losses) == 3 and observer.text.count("was not scored") == 1 and not RunFolder(trained.path).report()
    )
    assert "lower evaluation_size" in observer.text


def test_the_recommended_checkpoint_is_not_pruned(run_with, likeness):
    likeness += [0.3, 0.5, 0.9, 0.6, 0.6, 0.6]
    result = train_run(run_with(evaluate_during_training=True, save_last_n_checkpoints=1, max_train_steps=5)).path
    assert (
        list(checkpoints_of(result)) == [2, 4] and RunFolder(result).report().recommended == checkpoints_of(result)[2]
    )


def test_it_finishes_once_likeness_has_risen_and_stalled_and_a_kill_does_not_move_the_end(run_with, likeness):
    likeness += [0.3, 0.3, 0.29, 0.3, 0.8, 0.7, Killed(), 0.7, 0.7, 0.9]
    with pytest.raises(Killed):
        train_run(run := run_with(evaluation_patience=2, max_train_steps=20))
    likeness[6] = 0.75
    trained = train_run(run, observer := Recorder())
    assert len(trained.losses) == 6 and RunFolder(trained.path).report().best.step == 4
    assert "not risen since step 4" in observer.text and "Finished early, at step 6 of 20" in observer.text
    assert train_run(run).reused
    assert len(train_run(run_with(evaluation_patience=2, max_train_steps=21)).losses) == 8


def test_save_now_is_scored_and_uses_no_patience(run_with, likeness):
    class Saving(Callback):
        def requests(self):
            return ["save"]

    likeness += [0.3, 0.7, 0.8, 0.7, 0.7]
    trained = train_run(run_with(evaluation_patience=1, save_every_n_steps=2, max_train_steps=9), callbacks=[Saving()])
    assert [one.step for one in RunFolder(trained.path).report().checkpoints] == [1, 2, 3, 4]


def test_patience_needs_checkpoints(run_with):
    with pytest.raises(AnimaError, match="evaluation_patience counts checkpoints"):
        train_run(run_with(evaluation_patience=2, save_every_n_steps=None))


def test_a_new_run_does_not_inherit_the_scores_of_a_deleted_one(run_with, tmp_path):
    result = train_run(run_with(evaluate_during_training=True, max_train_steps=1)).path
    for path in (path for path in result.parent.rglob("mine*") if ".scores." not in path.name):
        path.unlink()
    assert train_run(run_with(seed=1, max_train_steps=1)).path == result and not RunFolder(result).report()


def test_an_exported_run_takes_its_encoder_and_brings_its_scores_home(run_with, tmp_path, monkeypatch):
    run = run_with(evaluate_during_training=True, max_train_steps=2)
    monkeypatch.chdir(there := unpacked(export(run, tmp_path).archive, tmp_path / "rented"))
    shutil.copytree(run.files.model.parent, there / "models/diffusion_models", ignore=shutil.ignore_patterns("[cdp]*"))
    assert str(run.settings.evaluation.encoder) not in (there / "mine.run.toml").read_text() and rented.main([]) == 0
    (tmp_path / "loras").mkdir()
    (tmp_path / "loras/mine.safetensors").write_text("another LoRA")
    returned = take_back_zip(incoming(there / "mine-trained.zip"), home_in(tmp_path))
    report = returned.runs[0].run.report()
    assert [one.path.name for one in report.checkpoints] == ["mine_2-step000001.safetensors", "mine_2.safetensors"]
    assert report.sheet.name == "mine_2.scores.png" and not returned.left_out
