"""Scoring a run after it has trained."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from anima_core import AnimaError, Cancelled, evaluate_run, read_run_file, scan, train_run
from anima_core.base.toml_file import toml_lines
from anima_core.data.sources.dataset import Source
from anima_core.runs.folder import RunFolder

from ..helpers import Recorder
from ..wan.conftest import videos, wan_run  # noqa: F401
from .kit import quick


@pytest.fixture(scope="module")
def finished(shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    (folder / "run.toml").write_text("\n".join(toml_lines(shared | {"output_dir": folder / "out"})))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ANIMA_INDEX_DIR", str(folder / "index"))
        return train_run(read_run_file(folder / "run.toml", lambda note: None)).path.parent


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "out")


def steps(report):
    return [one.step for one in report.checkpoints]


def test_the_json_is_all_that_is_printed_and_a_second_call_samples_nothing(run_with, out, anima, drawn):
    run_with()
    first = json.loads(anima("evaluate", "run.toml", "--json").out)
    assert [one["step"] for one in first["checkpoints"]] == [1, 2, 3] and drawn == ["base", *["checkpoint"] * 3]
    assert all({"path", "likeness", "drift", "copying"} <= one.keys() for one in first["checkpoints"])
    assert first["recommended"] in [one["path"] for one in first["checkpoints"]] and first["triggers"] == ["zuno"]
    assert first["base"]["drift"] == first["base"]["overall"] == 0 < first["checkpoints"][-1]["drift"]

    text = anima("evaluate", out / "mine.run.toml").out  # it names the folder that the run was copied from
    assert first["reason"] in text and "cannot see" in text and str(out / "mine.scores.png") in text
    assert len(drawn) == 4 and RunFolder(out / "mine.safetensors").report().as_json() == first

    anima("evaluate", "run.toml", "--evaluation_seed", "1", "--evaluation_max_checkpoints", "1")
    assert drawn[4:] == ["base", "checkpoint"]


def test_a_stopped_evaluation_goes_on_and_pruned_checkpoints_keep_their_scores(run_with, out, drawn, sheet):
    with pytest.raises(Cancelled):
        evaluate_run(run := run_with(), Recorder(("Scoring", 14)))
    assert drawn == ["base", "checkpoint"]
    (out / "mine-step000001.safetensors").unlink()
    report = evaluate_run(run)
    assert len(drawn) == 4 and steps(report) == [2, 3] and [one.step for one in report.pruned] == [1]
    assert "mine-step000001.safetensors (deleted)" in report.as_text() and sheet(report).width > 5 * 112 + 380


def test_an_extended_run_has_its_parents_scores_and_each_run_file_means_its_own_run(run_with, out, drawn, anima):
    evaluate_run(run_with())
    train_run(longer := run_with(max_train_steps=4))
    report = evaluate_run(longer, observer := Recorder())
    assert steps(report) == [1, 2, 3, 4] and len(drawn) == 5 and "the latest: mine_2" in observer.text
    (out / "mine.run.toml").write_text((out / "mine_2.run.toml").read_text())
    assert len(json.loads(anima("evaluate", out / "mine.run.toml", "--json").out)["checkpoints"]) == 3


def test_users_files_stay_and_the_sheet_is_never_trained(run_with, out):
    own = {out / "mine.scores.json": b'{"mine": 1}', out / "mine.scores.png": b"my picture"}
    for path, data in own.items():
        path.write_bytes(data)
    report = evaluate_run(run_with(evaluation_max_checkpoints=1))
    assert all(path.read_bytes() == data for path, data in own.items()) and report.sheet.name == "mine.2.scores.png"
    assert RunFolder(report.result).report().checkpoints == report.checkpoints
    assert not scan([Source(out)]).items


def test_damaged_files_cost_only_themselves(run_with, out, observer):
    (out / "mine-step000001.safetensors").write_bytes(b"cut")
    diverged = out / "mine-step000002.safetensors"
    save_file({k: t * (torch.nan if t.ndim else 1) for k, t in load_file(diverged).items()}, diverged)
    (out / "mine.scores.json").write_text('{"anima_scores": 1, "evalu')
    assert steps(evaluate_run(run_with(), observer)) == [3] and steps(RunFolder(out / "mine.safetensors").report()) == [
        3
    ]
    assert all(f"mine-step00000{step}.safetensors is left out" in observer.text for step in (1, 2))


def test_a_run_that_has_not_started_is_named(run_with, anima):
    run_with()
    printed = anima("evaluate", "run.toml", "--json", status=2)
    assert not printed.out and "mine has saved no weights" in printed.err


@pytest.mark.parametrize(
    "kind",
    [
        {"network_module": "networks.lokr", "network_args": ["dora_wd=True"]},
        {"network_dim": None, "learning_rate": 2e-4},
    ],
    ids=["lokr_dora", "full"],
)
def test_an_unfinished_run_of_any_kind_scores_as_it_did_in_training(run_with, tmp_path, kind):
    run = run_with(evaluate_during_training=True, ema_decay=0.5, save_every_n_steps=2, max_train_steps=9, **kind)
    with pytest.raises(Cancelled):
        train_run(run, Recorder(("Training", 3)))
    during = RunFolder(tmp_path / "out/mine.safetensors").report()
    shutil.rmtree(tmp_path / "out/sample")
    (tmp_path / "out/mine-step000003.safetensors").unlink()
    after = evaluate_run(run)
    assert steps(during) == steps(after) == [2] and abs(after.best.scores.overall) > 1e-3
    for one, other in ((during.base, after.base), (during.best.scores, after.best.scores)):
        assert one.as_json() == pytest.approx(other.as_json(), abs=5e-4)


def test_wan_is_scored_on_stills_unless_it_starts_from_an_image(wan_run, shared, observer):  # noqa: F811
    values = quick(shared["evaluation_encoder"]) | {"evaluate_during_training": True, "max_train_steps": 1}
    with pytest.raises(AnimaError, match="starts from an image"):
        train_run(read_run_file(wan_run("i2v", **values), print))
    trained = train_run(read_run_file(wan_run(target_frames=[5], **values), print), observer)
    assert steps(RunFolder(trained.path).report()) == [1] and "first frames" in observer.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (shutil.rmtree, "must be a folder"),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no model.safetensors"),
        (lambda folder: (folder / "config.json").write_text('{"model_type": "clip"}'), "has another model"),
        (lambda folder: (folder / "model.safetensors").write_text("<html>"), "not a safetensors file"),
        (lambda folder: save_file({"a": torch.zeros(1)}, folder / "model.safetensors"), "does not fit|Cannot load"),
    ],
)
def test_a_wrong_encoder_is_refused_before_anything_is_cached(run_with, shared, tmp_path, change, message):
    change(folder := shutil.copytree(shared["evaluation_encoder"], tmp_path / "encoder"))
    run = run_with(evaluation_encoder=folder, evaluate_during_training=True)
    with pytest.raises(AnimaError, match=message):
        train_run(replace(run, cache_folder=tmp_path / "cache"))
    assert not (tmp_path / "cache/latents").exists() and not (tmp_path / "out").exists()


def test_the_encoder_and_the_prompts_may_lie_beside_the_run_file(run_with, tmp_path):
    (tmp_path / "dinov2").mkdir()
    (tmp_path / "prompts.txt").write_text("# mine\n[trigger] asleep\n\na dog\n")
    settings = run_with(evaluation_encoder="dinov2", evaluation_prompts="prompts.txt").settings.evaluation
    assert (settings.encoder, settings.prompts) == (tmp_path / "dinov2", ("[trigger] asleep", "a dog"))
