"""A run replaces or deletes only what it can prove to have written."""

import errno
import json
import os
import random
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from anima_core.base import files
from anima_core.base.errors import AnimaError, Cancelled
from anima_core.base.paths import user_cache_folder
from anima_core.base.toml_file import read_toml
from anima_core.data.sources.dataset import Source
from anima_core.data.sources.scan import scan
from anima_core.demo import miniature
from anima_core.families import open_model
from anima_core.families.anima.family import ANIMA
from anima_core.jobs.tidying import tidy
from anima_core.pipeline.prompts import Prompt
from anima_core.runs.files import metadata_of
from anima_core.runs.folder import RunFolder
from anima_core.runs.record import RECORD_SUFFIX, record_of
from anima_core.training.checkpoints import disk
from anima_core.training.checkpoints.saved import checkpoints_of_run
from anima_core.training.optim.settings import OptimizerSettings
from anima_core.training.settings import OutputSettings, PreviewSettings, SaveSettings
from anima_core.weights.metadata import RUN_ID_KEY

from ..helpers import Recorder
from .kit import same

PREVIEWS = PreviewSettings(2, prompts=(Prompt("a star", sample_steps=1, scale=1),))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name[0] != "."}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def start(run, out, pictures, cache_of):
    data = cache_of(pictures)
    base = open_model(miniature.MODEL)[1].renamed(lambda key: None if ANIMA.block_of(key) else key)
    return lambda name="a", **changes: run(base=base, data=data, output=OutputSettings(out, name), **changes)


def as_released(folder):
    """Without the records and the ids, as the first release left a folder."""
    for path in folder.iterdir():
        if path.name.endswith(RECORD_SUFFIX):
            path.unlink()
        elif metadata := dict(metadata_of(path)):
            del metadata[RUN_ID_KEY]
            save_file({key: tensor.clone() for key, tensor in load_file(path).items()}, path, metadata)


@pytest.mark.parametrize("is_released", [False, True])
def test_a_run_is_known_by_its_name_and_not_by_a_pattern(start, out, observer, is_released):
    start("cat_3000", stop_at=1), start("cat_2", stop_at=1)
    if is_released:
        as_released(out)
    paused = contents(out)
    whole, other = start("cat"), start("cat", seed=1, stop_at=1)
    assert whole.path.stem == "cat" and "a new run, cat_3" in other.text and paused.items() <= contents(out).items()
    assert [run.name for run in RunFolder.named(out, "cat")] == ["cat", "cat_3"]
    assert same(start("cat_3000"), whole) and "Resuming cat_3000 from step 1" in observer.text


def test_a_released_folder_keeps_its_numbered_runs_and_their_parents(start, out):
    start(steps=3), start(steps=4), start(steps=2, stop_at=1)
    as_released(out)
    assert [[result.stem for result, _ in RunFolder(out / f"a_{n}.safetensors").lineage] for n in (2, 3)] == [
        ["a_2", "a"],
        ["a_3"],
    ]
    paused = record_of(out / "a_3.safetensors")
    assert (paused.name, paused.planned_steps, paused.status) == ("a", 2, "stopped")
    assert start(steps=2).path.stem == "a_3" and start(steps=4).reused


def test_hand_written_files_are_kept_and_the_run_file_goes_beside_them(start, out):
    out.mkdir()
    for ending in ("run.toml", "dataset.toml", "prompts.json"):
        (out / f"a.{ending}").write_text("# mine")
    mine = contents(out)
    start(previews=PREVIEWS, stop_at=1), start(previews=PREVIEWS, steps=4)
    assert mine.items() <= contents(out).items() and not list(out.glob("*.3.*"))
    written = read_toml(out / "a.run.2.toml", print)
    assert written["max_train_steps"] == 4 and written["dataset_config"].endswith("a.dataset.2.toml")
    assert "a star" in Path(written["sample_prompts"]).read_text()


@pytest.mark.parametrize("file", ["a.log.jsonl", "a.run.json", "a.state", "a-best.safetensors"])
def test_any_other_file_in_the_way_gives_the_run_a_number(start, out, file):
    out.mkdir()
    (out / file).write_text("mine")
    assert start(steps=1).path.stem == "a_2" and (out / file).read_text() == "mine"


@pytest.mark.parametrize("keep_state", [False, True])
def test_moving_the_result_away_costs_no_checkpoint(start, out, keep_state):
    saving = SaveSettings(1, keep_last=2, keep_state=keep_state)
    start(saving=saving).path.unlink()
    before = contents(out)
    assert start(saving=saving, steps=5).path.stem == "a_2" and before.items() <= contents(out).items()


def test_a_checkpoint_that_is_given_the_results_name_during_the_run_is_not_taken_for_it(start, out):
    class Renaming(Recorder):
        def progress(self, stage, done, *rest):
            if (stage, done) == ("Training", 2):
                (out / "a-step000001.safetensors").rename(out / "a.safetensors")

    result = start(saving=SaveSettings(1), observer=Renaming()).path
    assert [metadata_of(path)["ss_steps"] for path in (out / "a.safetensors", result)] == ["1", "3"]
    assert (again := start()).reused and again.path == result


def test_a_run_that_starts_anew_shows_nothing_of_the_other(start, out):
    start(steps=5, saving=SaveSettings(1), previews=PREVIEWS)
    shorter = start(steps=2, previews=PREVIEWS).path
    assert [one.path for one in checkpoints_of_run(shorter)] == [shorter]
    assert {path.name[:3] for _, _, path in RunFolder(shorter).previews()} == {"a_2"}


def check_tidying(out):
    """It deletes only states and checkpoints of finished runs that no unfinished one extends."""
    (out / "a-step999999.safetensors").write_text("mine")
    runs = RunFolder.all_in(out)
    needed = {result for run in runs if not run.is_finished for result, _ in run.lineage}
    spare = {run.name for run in runs if run.result not in needed}
    before = contents(out)
    tidy([out], for_real=True)
    assert contents(out).items() <= before.items() and (out / "a-step999999.safetensors").exists()
    for path in before.keys() - contents(out).keys():
        assert re.fullmatch(r"(.+?)(\.state|-step\d+\.safetensors)", path.name)[1] in spare
    (out / "a-step999999.safetensors").unlink()


@pytest.mark.parametrize("seed", range(2))
def test_no_sequence_of_starts_changes_an_earlier_file(start, out, tmp_path, seed):
    rng, settings = random.Random(seed), {"name": "a", "steps": 2, "optimizer": OptimizerSettings(1e-3)}
    for _ in range(16):
        action = rng.choice(["start", "pause", "pause", "extend", "change", "move", "move", "rename"])
        if action == "move" and (movable := sorted(contents(out))):
            rng.choice([path for path in movable if path.parent == out] or movable).replace(tmp_path / "moved")
        settings["steps"] += action == "extend"
        settings["name"] = rng.choice(["a", "a_2", "a_3"]) if action == "rename" else settings["name"]
        if action == "change":
            settings["optimizer"] = OptimizerSettings(rng.choice([1e-3, 2e-3]), schedule="cosine")
        records = (record_of(path.with_suffix(".safetensors")) for path in out.glob("*.state"))
        own = {run.result.stem for run in records if run.name == settings["name"] and run.status != "finished"}
        before, observer = contents(out), Recorder(("Training", settings["steps"] - 1) if action == "pause" else None)
        with suppress(Cancelled):
            start(**settings, saving=SaveSettings(1), previews=PREVIEWS, observer=observer)
        after = contents(out)
        for path in (path for path in before if after.get(path) != before[path]):
            stem, _, ending = path.name.partition(".")
            is_its_bookkeeping = ending in ("state", "log.jsonl", "run.json", "run.toml") and stem in own
            assert path in after and is_its_bookkeeping, f"{action} changed {path.name}"
        if rng.random() < 0.3:
            check_tidying(out)


def test_previews_inside_the_dataset_are_not_trained(run, pictures):
    before = len(scan([Source(pictures)]).items)
    run(output=OutputSettings(pictures / "out", "a"), previews=PREVIEWS, steps=1)
    (uploaded := pictures / "out/logs/wandb/offline-run-20260101_120000-abc/files/media").mkdir(parents=True)
    (uploaded / "1.png").write_bytes(next(pictures.glob("*.png")).read_bytes())
    assert len(scan([Source(pictures)]).items) == before and len(scan([Source(pictures / "out/sample")]).items) == 2


@pytest.mark.parametrize("keep_state", [False, True])
def test_the_next_start_draws_the_last_previews_and_tidies(start, out, codec, keep_state):
    def killed(latents):
        raise SystemExit

    settings = {
        "previews": replace(PREVIEWS, every_steps=None, at_start=False),
        "saving": SaveSettings(keep_state=keep_state),
    }
    with pytest.raises(SystemExit):
        start(**settings, decode=killed)
    result = (out / "a.safetensors").read_bytes()
    (out / "sample").mkdir()
    living = files._temporary_beside(out / "sample/x")
    dead = living.with_name(living.name.replace(f"-{os.getpid()}.", "-999999999."))
    living.touch(), dead.touch()
    assert start(**settings).path.read_bytes() == result and (out / "a.state").exists() == keep_state
    assert {path.name for path in (out / "sample").iterdir()} == {living.name, "a-step000003-01-seed0.png"}
    assert start(**settings).reused


def test_too_little_room_is_said_at_the_start(start, out, observer, monkeypatch):
    monkeypatch.setattr(disk, "free_room", lambda folder: 1000)
    with pytest.raises(AnimaError, match="1 KB free, and the result needs"):
        start()
    monkeypatch.setattr(disk, "free_room", lambda folder: 3e6)
    assert start(steps=50, saving=SaveSettings(1), stop_at=1).text.count("keep fewer checkpoints") == 1
    assert record_of(out / "a.safetensors").status == "paused"


@pytest.fixture
def full(monkeypatch):
    """The folders on which the disk is full for weights."""
    folders, rename = set(), files.replace

    def filling(source, target):
        if target.suffix == ".safetensors" and target.parent in folders:
            raise OSError(errno.ENOSPC, "No space left on device")
        rename(source, target)

    monkeypatch.setattr(files, "replace", filling)
    return folders


def test_a_result_that_does_not_fit_goes_somewhere_else(start, out, full):
    full.add(out)
    with pytest.raises(AnimaError, match=r"No space left.*weights are in (.*)\. Move") as error:
        start()
    full.clear()
    assert same(Path(re.search(r"are in (.*)\. Move", str(error.value))[1]), start("b").path)


def test_with_no_other_place_the_run_waits_for_room(start, out, full, observer, monkeypatch):
    full.update({out, user_cache_folder() / "rescued"})
    looks = iter([1e12, 0, 0])
    monkeypatch.setattr(disk, "free_room", lambda folder: next(looks, 1e12))
    monkeypatch.setattr(disk.time, "sleep", lambda seconds: full.clear())
    assert start().path == out / "a.safetensors" and "waits until" in observer.text


def test_a_folder_that_cannot_be_locked_is_named(start, observer, monkeypatch):
    def refuse(*args):
        raise NotImplementedError

    monkeypatch.setattr("anima_core.base.locks._acquire", refuse)
    assert start(steps=1).path.exists() and "cannot be locked" in observer.text


def test_a_record_of_a_later_version_is_left_alone(start, out):
    start(stop_at=1)
    (out / "a.run.json").write_text(later := json.dumps({"anima_run_record": 2}))
    assert start().path.stem == "a_2" and (out / "a.run.json").read_text() == later
