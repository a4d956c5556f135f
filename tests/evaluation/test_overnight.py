"""Many LoRAs from one folder, the list of their runs, and tidying."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from anima_core import LoraFile, RunFolder
from anima_core.evaluation.subject import are_apart

from ..helpers import draw_pictures
from ..kills import visible
from .test_auto import files, keys  # noqa: F401


@pytest.fixture
def auto(anima, files, keys, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr("anima_core.jobs.auto.job.SAMPLE_STEPS", 1)
    for seed, name in enumerate(("5_brix", "zuno")):
        draw_pictures(tmp_path / "all" / name, 3, seed=seed)
    models = "--model", files.model, "--text-encoder", files.text_encoder, "--vae", files.vae
    flags = [word for key, value in keys.items() for word in (f"--{key}", value)]
    return lambda *more, **options: anima(
        "auto", "all", "--kind", "character", "--steps", 3, "--force", "--out", "out", *models, *flags, *more, **options
    )


def test_a_bad_folder_stops_no_other_and_tidying_keeps_what_counts(anima, auto, tmp_path):
    (tmp_path / "all/broken").mkdir()
    (tmp_path / "all/broken/a.png").write_text("no image")
    made = json.loads(auto("--each", "--json", status=1).out)["runs"]
    runs = json.loads(anima("runs", "out", "--json").out)["runs"]
    assert [(run["name"], run["status"]) for run in runs] == [
        ("brix", "finished"),
        ("broken", "failed"),
        ("zuno", "finished"),
    ]
    assert [run["recommended"] for run in runs] == [run["lora"] for run in made] and "a.png" in runs[1]["verdict"]
    assert LoraFile(Path(runs[0]["recommended"])).usage.triggers == ("brix",)
    assert all(Path(runs[0][key]).is_file() for key in ("zip", "sheet", "thumbnail"))

    out = tmp_path / "out"
    mine = shutil.copy(out / "zuno.safetensors", out / "brix-step000009.safetensors")
    before = visible(out)
    assert "--yes" in anima("tidy", "out").out and visible(out) == before
    anima("tidy", tmp_path, "--yes")
    kept = {mine, out / "brix.safetensors", out / "zuno.safetensors", *(Path(runs[n]["recommended"]) for n in (0, 2))}
    assert set(out.glob("*.safetensors")) == kept and not list(out.glob("*.state"))
    assert all(name.endswith((".safetensors", ".state")) for name in before.keys() - visible(out).keys())
    after = json.loads(anima("runs", "out", "--json").out)["runs"]
    assert after[2]["recommended"] == runs[2]["recommended"] and after[2]["size"] < runs[2]["size"]

    shutil.rmtree(tmp_path / "all/broken")
    auto("--each")
    assert len(RunFolder.all_in(out)) == 2


def test_different_subjects_get_a_question(auto, monkeypatch):
    monkeypatch.setattr("anima_core.jobs.subjects.are_apart", lambda *sets: True)
    assert "5_brix and zuno seem to show different subjects" in auto("--trigger", "zuno", status=2).err
    assert "Give neither" in auto("--trigger", "zuno", "--each", status=2).err
    noise = 0.03 * torch.randn(3, 4, 16, generator=torch.Generator().manual_seed(0))
    one, again, other = torch.nn.functional.normalize(torch.eye(16)[[0, 0, 1], None] + noise, dim=-1)
    assert are_apart(one, other) and not are_apart(one, again)
