"""What commit 8ea2f8b stored still opens: scores, samples, a sweep, a returned run, an edit, and both releases' nodes.

    cd CHECKOUT && PYTHONPATH=. python path/to/test_stored.py

records it again, from that commit only.
"""

import json
import shutil
import subprocess
import tempfile
import zipfile
from functools import partial
from pathlib import Path

import pytest
from PIL import Image

from anima_core import Buckets, Source, read_run_file
from anima_core.data.intake.archive import Incoming
from anima_core.demo import miniature
from anima_core.evaluation.scoring.store import Store, stored_report
from anima_core.evaluation.table_files import latest_table
from anima_core.jobs.editing import DatasetEditor
from tools.workflows.schema import breaks, read_record

RECORDING = Path(__file__).with_name("recorded") / "stored_at_8ea2f8b.zip"
RELEASES = ("2425328", "8ea2f8b")
RUN = """
train_data_dir = "pictures"
trigger_word = "zuno"
resolution = 16
device = "cpu"
network_dim = 1
network_train_unet_only = true
network_args = ["blocks=5"]
max_train_steps = 2
save_every_n_steps = 1
learning_rate = 0.01
keep_state = false
evaluation_images = 2
evaluation_steps = 1
output_name = "mine"
"""
SWEPT = "mine-learning_rate=0.01"


def flags_in(folder):
    files = {"pretrained_model_name_or_path": miniature.MODEL, "qwen3": miniature.TEXT_ENCODER, "vae": miniature.VAE}
    return {key: str(path) for key, path in (files | {"output_dir": folder / "out"}).items()}


def editor_of(folder):
    editor = DatasetEditor([Source(folder / "edited", Buckets((16, 16)))], len)
    editor.load()
    return editor


@pytest.fixture
def stored(tmp_path):
    shutil.unpack_archive(RECORDING, tmp_path)
    for path in (*tmp_path.glob("out/*.toml"), *tmp_path.glob("out/*.sweep.json")):
        text = path.read_text("utf-8").replace("$WORK", tmp_path.as_posix())
        path.write_text(text.replace("$TOY", miniature.MODEL.parent.as_posix()), "utf-8")
    return tmp_path


def test_a_finished_run_is_found_with_its_checkpoints_scores_and_samples(stored):
    from anima_core import LoraFile, RunFolder, train_run

    expected = json.loads((stored / "scores.json").read_bytes())
    run = RunFolder(stored / f"out/{SWEPT}.safetensors")
    assert run.is_finished and [one.step for one in run.checkpoints()] == [1, 2]
    assert [one.scores.likeness for one in run.report().checkpoints] == expected["likeness"]
    lora = LoraFile.recommended(run)
    assert lora.path.name == expected["recommended"] and lora.usage.triggers == ("zuno",)
    store = Store.open(run.result, expected["key"], run.id)
    assert store.read_samples(store.history[0].digest).image(0).size == (16, 16)
    assert train_run(read_run_file(run.run_file, print)).reused


def test_a_sweep_shows_its_table_and_trains_nothing_again(stored):
    from anima_core import sweep_run_file

    table = latest_table(stored / "out", "mine")
    assert [row.settings for row in table.runs] == [{"learning_rate": "0.01"}, {"learning_rate": "0.02"}]
    assert table.grid.exists() and all(row.overall is not None for row in table.runs)
    before = {path: path.stat().st_mtime_ns for path in stored.glob("out/*.safetensors")}
    flags = flags_in(stored) | {"evaluation_encoder": str(stored / "missing")}
    assert sweep_run_file(stored / "run.toml", ["learning_rate=0.01,0.02"], flags=flags).is_sound
    assert {path: path.stat().st_mtime_ns for path in stored.glob("out/*.safetensors")} == before


def test_an_export_resumes_and_its_results_come_back(stored, monkeypatch):
    from anima_core.cli import rented
    from anima_core.jobs.export.returning import Destination, take_back_zip

    monkeypatch.chdir(stored / "exports/mine")
    assert rented.main([]) == 0
    for number, archive in enumerate((stored / "returned.zip", stored / "exports/mine/mine-trained.zip")):
        home = Destination(stored / f"home{number}", stored / "scratch")
        (arrival,) = take_back_zip(Incoming("a.zip", archive.stat().st_size, partial(archive.open, "rb")), home).runs
        assert arrival.run.is_finished and not arrival.run.record.is_exported


def test_an_edit_is_undone(stored):
    assert (stored / "edited/0.txt").read_text() == "edited\n"
    editor_of(stored).step(undo=True, force=False)
    assert (stored / "edited/0.txt").read_text() == "a red hat"


@pytest.mark.parametrize("release", RELEASES)
def test_a_saved_workflow_means_the_same(stored, release):
    faults = list(breaks(json.loads((stored / f"{release}/schema.json").read_bytes()), read_record()))
    assert faults in ([], ["AnimaPublishLoRA.strip_tags no longer takes all that it did"])  # it reads a saved switch


def record(work):
    import torch

    from anima_core import cache_run, open_model, sweep_run_file
    from anima_core.cli import rented
    from anima_core.jobs.trip.exporting import export_run
    from tests.evaluation.kit import tiny_dinov2

    for folder in ("pictures", "edited"):
        (work / folder).mkdir()
        for number, colour in enumerate(("red", "blue")):
            Image.new("RGB", (32, 32), colour).save(work / f"{folder}/{number}.png")
            (work / f"{folder}/{number}.txt").write_text(f"a {colour} hat")
    editor = editor_of(work)
    entry = next(entry for entry in editor.entries.values() if entry.name == "0.png")
    editor.set_caption({entry.id: entry.version}, "edited")
    (work / "run.toml").write_text(RUN)
    with tempfile.TemporaryDirectory() as folder:
        flags = flags_in(work) | {"evaluation_encoder": str(tiny_dinov2(folder) and folder)}
        sweep_run_file(work / "run.toml", ["learning_rate=0.01,0.02"], flags=flags)
    report = stored_report(work / f"out/{SWEPT}.safetensors")
    scores = {
        "key": json.loads((work / f"out/{SWEPT}.scores.json").read_bytes())["evaluations"][0]["key"],
        "likeness": [one.scores.likeness for one in report.checkpoints],
        "recommended": report.recommended.name,
    }
    (work / "scores.json").write_text(json.dumps(scores))
    run = read_run_file(work / "run.toml", print, flags=flags_in(work))
    arguments = *open_model(miniature.MODEL), cache_run(run), run.settings, torch.device("cpu"), run.files
    exported = export_run(work / "exports", *arguments, toys=miniature.WEIGHTS)
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.chdir(shutil.copytree(exported.folder, Path(folder) / "mine"))
        rented.main([])
        shutil.copy("mine-trained.zip", work / "returned.zip")
    with zipfile.ZipFile(RECORDING, "w", zipfile.ZIP_DEFLATED) as archive:
        for path in sorted(work.rglob("*.*")):
            if path.is_file() and path.suffix not in (".lock", ".whl") and path != exported.archive:
                data = path.read_bytes().replace(bytes(work), b"$WORK").replace(bytes(miniature.MODEL.parent), b"$TOY")
                if "cache" not in path.parts:
                    archive.writestr(path.relative_to(work).as_posix(), data.replace(folder.encode(), b"$WORK"))
        for release in RELEASES:
            git = ["git", "-C", RECORDING.parent, "show"]
            archive.writestr(
                f"{release}/schema.json", subprocess.check_output([*git, f"{release}:tools/workflows/schema.json"])
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        record(Path(folder))
