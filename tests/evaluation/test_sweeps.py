"""`anima sweep` and `anima compare`."""

import json
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from PIL import Image

from anima_core import AnimaError, EvaluationSettings, scan, sweep_run_file, train_run
from anima_core.data.media.video_files import is_video
from anima_core.data.sources.dataset import Source
from anima_core.evaluation import runs_grid
from anima_core.evaluation.table import RunRow, Table
from anima_core.families.wan.family import WAN
from anima_core.jobs.sweeps import comparing
from anima_core.jobs.sweeps.comparing import ComparedRun, RunComparison
from anima_core.jobs.sweeps.differences import differences
from anima_core.pipeline.pipeline import Pipeline
from anima_core.pipeline.prompts import Prompt
from anima_core.runs.folder import RunFolder
from anima_core.training.trainer import Trainer

from ..helpers import ROOT, HeldModels, Recorder
from ..training.kit import same
from ..wan.conftest import videos, wan_run  # noqa: F401

NO_SCORES = {"evaluation_encoder": "missing", "save_every_n_steps": None}
ONE_PROMPT = {"sample_prompts": ["zuno --s 1 --w 32 --h 32"], "sample_at_first": False}


@pytest.fixture
def steps(monkeypatch):
    """Lists the run and the number of each step that is trained."""
    taken, step = [], Trainer.train_step

    def counted(trainer, *arguments):
        taken.append((trainer.settings.output.name, trainer.step + 1))
        if taken[-1] == getattr(counted, "interrupt_at", None):
            counted.interrupt_at = None
            signal.raise_signal(signal.SIGINT)
        return step(trainer, *arguments)

    monkeypatch.setattr(Trainer, "train_step", counted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell ignores it
    yield taken
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def grids(monkeypatch):
    """Lists each grid's headings and rows."""
    found, draw = [], runs_grid.grid_frames
    monkeypatch.setattr(runs_grid, "grid_frames", lambda title, *parts: found.append(parts) or draw(title, *parts))
    return found


def test_a_sweep_ends_in_a_table_and_a_grid_whatever_diverges(run_with, anima, grids, drawn, tmp_path):
    run_with(save_every_n_steps=2)
    tries = "--try", "learning_rate=1e30,0.02,0.05", "--try=seed=7", "--max_train_steps", 4
    table = json.loads(anima("sweep", "run.toml", *tries, "--json").out)
    lost, *rows = table["runs"]
    assert [row["settings"] for row in table["runs"]] == [{"learning_rate": v} for v in ("1e30", "0.02", "0.05")]
    assert lost["status"] == "diverged" and "NaN" in lost["error"] and lost["path"] is None
    assert drawn.count("base") == 1
    for row in rows:
        own = json.loads(anima("evaluate", Path(row["path"]).with_suffix(".run.toml"), "--json").out)
        (best,) = (one for one in own["checkpoints"] if one["path"] == own["recommended"] == row["recommended"])
        assert all(row[name] == best[name] for name in ("likeness", "drift", "copying", "overall"))
        assert row["steps"] == 4 and row["loss"] > 0
    assert drawn.count("checkpoint") == 4

    ((headings, lines),) = grids
    assert [heading.title for heading in headings] == ["base model", "learning_rate=0.02", "learning_rate=0.05"]
    assert {"zuno" in line.label for line in lines} == {True, False}
    assert len({clip[0].tobytes() for clip in lines[0].clips}) == 3
    assert Image.open(table["grid"]).width > 3 * 160 and "diverged" in Path(table["text_file"]).read_text()
    assert json.loads((tmp_path / "out/mine-learning_rate-seed.sweep.json").read_text()) == table
    assert not scan([Source(tmp_path / "out")]).items


def test_it_resumes_and_grows_and_each_run_is_that_of_anima_train(run_with, anima, steps, tmp_path):
    run_with(**NO_SCORES, **ONE_PROMPT)
    command = "sweep", "run.toml", "--try", "preservation_weight=0,1", "--try"
    first, second = (f"mine-preservation_ratio=1-preservation_weight={weight}" for weight in (0, 1))
    Trainer.train_step.interrupt_at = second, 2
    anima(*command, "preservation_ratio=1", status=130)
    assert steps == [(first, 1), (first, 2), (first, 3), (second, 1), (second, 2)]

    steps.clear()
    said = anima(*command, "preservation_ratio=1")
    assert steps == [(second, 2), (second, 3)]
    assert "A run has no scores" in said.out and "No run is named the best" in said.out
    assert (tmp_path / "out/mine-preservation_ratio-preservation_weight.sweep.png").exists()

    steps.clear()
    assert "the same run as" in anima(*command, "preservation_ratio=1,0.5").err
    assert {name for name, _ in steps} == {"mine-preservation_ratio=0.5-preservation_weight=1"}
    alone = train_run(run_with(**NO_SCORES, preservation_weight=1, preservation_ratio=1))
    assert same(alone, tmp_path / f"out/{second}.safetensors") and not same(
        alone, tmp_path / f"out/{first}.safetensors"
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--try keep_tokens=1,2", "identical runs"),
        ("--try train_data_dir=pictures,missing", "With train_data_dir=missing"),
        ("--try blocks=0,7", "With blocks=7"),
        ("--try seed=1,2 --seed 3", "both tried and set"),
        ("--seed 3", "--try"),
    ],
)
def test_no_run_is_trained_until_all_are_checked(run_with, anima, steps, pictures, words, message):
    run_with()
    assert message in anima("sweep", "run.toml", *words.split(), status=2).err and not steps


def test_it_refuses_torchrun(anima, monkeypatch):
    for name, value in {"WORLD_SIZE": "2", "RANK": "0", "LOCAL_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    assert "without torchrun" in anima("sweep", "run.toml", "--try", "seed=1,2", status=2).err


@pytest.fixture
def asked(monkeypatch):
    """Lists what a comparison scores and draws. It gets no scores, and grey images."""
    scored, drawn = [], []

    def evaluate(run, pipeline, dataset, settings, *rest):
        scored.append((dataset, settings.size))
        raise AnimaError("There are none.")

    def draw(pipeline, prompts, observer):
        drawn.append(prompts)
        return (torch.zeros(3, p.frame_count, p.height, p.width) for p in prompts)

    monkeypatch.setattr(comparing, "evaluate", evaluate)
    monkeypatch.setattr(Pipeline, "draw", draw)
    return scored, drawn


def test_other_sizes_share_the_prompts_and_other_triggers_get_their_own(run_with, asked, encoder, tmp_path):
    runs = [
        run_with(**{"evaluation_size": None, "resolution": 32} | more)
        for more in ({}, {"resolution": 48}, {"trigger_word": "quib"})
    ]
    pipeline = Pipeline(HeldModels(encoder=encoder))
    compared = [ComparedRun(RunRow(name="a", settings={}, path=tmp_path), scan(run.sources), pipeline) for run in runs]
    job = RunComparison("x", compared, runs[0].settings.evaluation, (), Recorder())
    assert "another trigger word" in " ".join(job.run(tmp_path / "x").notes)
    scored, (base, first, second, third) = asked
    assert scored == [(compared[index].dataset, 32) for index in (0, 0, 2)]
    assert base == first == second != third == [replace(p, prompt=p.prompt.replace("zuno", "quib")) for p in first]


def test_clips_make_a_video(asked, tmp_path):
    pipeline = Pipeline(HeldModels(WAN))
    compared = [ComparedRun(RunRow(name=name, settings={}, path=tmp_path), None, pipeline) for name in "ab"]
    prompts = [Prompt("a", width=32, height=32, frame_count=5)]
    job = RunComparison("x", compared, EvaluationSettings(), prompts, Recorder())
    assert job.run(tmp_path / "x").grid == job.run(tmp_path / "x").grid == tmp_path / "x.sweep.mp4"
    assert len(job.frames) == 5


def test_runs_that_differ_in_precision_have_one_base_model_and_their_names(run_with, anima):
    short = NO_SCORES | ONE_PROMPT | {"max_train_steps": 1}
    results = [train_run(run_with(**short, mixed_precision=name, output_name=name)).path for name in ("no", "bf16")]
    headings, *rows = (line.split() for line in anima("compare", *results).out.splitlines()[:3])
    assert headings == ["run", "status", "trained", "loss", "mixed_precision"]
    assert [(row[0], row[-1]) for row in rows] == [("no", "fp32"), ("bf16", "bf16")]


def test_a_sweep_of_lllites_has_a_grid_that_follows_the_control(run_with, grids, tmp_path):
    lllite = {"network_dim": None, "lllite_control": "edges", "lllite_target_layers": "mlp_fc1_pre"}
    run_with(**ONE_PROMPT, **lllite, resolution=32, save_every_n_steps=None)
    table = sweep_run_file(tmp_path / "run.toml", ["learning_rate=0.01,0.1"], Recorder())
    assert table.is_sound and table.grid and "no likeness to score" in " ".join(table.notes)
    ((_, (line,)),) = grids
    assert len({clip[0].tobytes() for clip in line.clips}) == 3


def test_any_finished_runs_are_compared_and_no_users_file_is_lost(run_with, anima, grids, tmp_path):
    short = NO_SCORES | ONE_PROMPT | {"max_train_steps": 1}
    a = train_run(run_with(**short, resolution=32, output_name="a")).path
    other = {"resolution": 48, "optimizer_args": ["weight_decay=0.5"], "ema_decay": 0.5, "keep_state": False}
    b = train_run(run_with(**short, **other, output_name="b")).path
    foreign = shutil.copy(
        ROOT / "tests/released/recorded/paused/mine-step000002.safetensors", tmp_path / "c.safetensors"
    )
    first = {"optimizer_args.weight_decay": "0.01", "ema_decay": "0", "resolution": "32,32"}
    assert differences([RunFolder(a), RunFolder(b)])[0] == first

    own = tmp_path / "out/a-vs-b.sweep.png"
    own.write_bytes(b"mine")
    table = json.loads(anima("compare", a, "run.toml", "--json").out)
    assert table["runs"][0]["settings"] == first and own.read_bytes() == b"mine" and Image.open(table["grid"])
    assert grids[0][0][2].title == "ema_decay=0.5\nweight_decay=0.5\nresolution=48,48"
    text = Path(table["text_file"])
    text.write_text(edited := "My notes\n" + text.read_text())

    b.with_suffix(".run.toml").write_text(b.with_suffix(".run.toml").read_text() + "# edited")
    assert {"optimizer ema_decay": "0.5", "images": "B"}.items() <= differences([RunFolder(a), RunFolder(b)])[1].items()
    again = json.loads(anima("compare", a, b, "--json", "--train_data_dir", "gone").out)
    assert text.read_text() == edited and again["grid"] == table["grid"] and "need the dataset" in again["notes"][0]

    assert "two runs or more" in anima("compare", a, status=2).err
    assert "named twice" in anima("compare", a, a.with_suffix(".run.toml"), status=2).err
    assert "is no file" in anima("compare", a, "b", status=2).err
    assert "run file beside it" in anima("compare", foreign, shutil.copy(b, "d.safetensors"), status=2).err
    assert "\nd " in anima("compare", "d.safetensors", a, "--out", "there").out and len(grids[-1][0]) == 3
    b.unlink()
    assert "moved or deleted" in anima("compare", a, "run.toml", status=2).err


@pytest.mark.slow
def test_a_model_that_starts_from_an_image_gets_a_grid_of_clips(wan_run):  # noqa: F811
    file = wan_run(
        "i2v", max_train_steps=1, target_frames=[5], evaluation_steps=1, evaluation_images=2, evaluation_cfg=1
    )
    table = sweep_run_file(file, ["seed=1,2"], Recorder(), {"evaluation_encoder": "missing"})
    assert is_video(table.grid) and table.is_sound and not table.best


def test_the_best_run_has_learned_and_has_the_highest_overall_score():
    def row(name, overall, has_learned):
        scores = {"overall": overall, "has_learned": has_learned, "recommended": Path(name), "recommended_step": 5}
        return RunRow(name=name, settings={"語": name}, status="finished", **scores)

    table = Table(name="t", runs=[row("a", 0.2, True), row("b", 0.9, False), row("c", 0.4, True)])
    assert table.as_json()["recommended"] == "c" and "is c at step 5" in table.verdict and "ahead of a" in table.verdict
    assert table.as_text().splitlines()[:4:3] == [
        "run  status           overall  best step  語",
        "c    best             0.400    5          c",
    ]
    assert "none has learned" in Table(name="t", runs=table.runs[1:2]).verdict
