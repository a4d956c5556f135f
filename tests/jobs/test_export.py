"""A run's export to another machine and back."""

import json
import os
import pickle
import shutil
import stat
import zipfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

from anima_core.base.errors import AnimaError, Cancelled
from anima_core.base.files import sweep
from anima_core.cli import rented
from anima_core.data.intake.archive import Incoming
from anima_core.demo import miniature
from anima_core.interop.run_file import read_run_file
from anima_core.jobs.caching import cache_run, open_models
from anima_core.jobs.download import Published
from anima_core.jobs.export import exporting, fetch_models
from anima_core.jobs.export.packing import pack_results
from anima_core.jobs.export.returning import Destination, take_back_files, take_back_zip
from anima_core.jobs.training import train_run
from anima_core.runs.files import metadata_of
from anima_core.runs.record import record_of
from anima_core.training.checkpoints.portable import file_hash
from anima_core.training.checkpoints.saved import checkpoints_of_run

from ..data.test_stripping import SECRET, photograph
from ..data.test_uploads import stored, zipped
from ..helpers import ROOT, Recorder, draw_pictures
from ..kills import litter, restore, states_during, visible
from ..training.kit import logged, same


def incoming(path, name=None):
    return Incoming(name or path.name, path.stat().st_size, partial(path.open, "rb"))


def paused(run, step):
    with pytest.raises(Cancelled):
        train_run(run, observer := Recorder(("Training", step)))
    return observer.text


def export(run, folder, observer=None, toys=miniature.WEIGHTS, **options):
    models = open_models(run)
    return exporting.export_run(
        run.settings, models, cache_run(run), folder / "exports", observer or Recorder(), toys=toys, **options
    )


def unpacked(archive, folder):
    shutil.unpack_archive(archive, folder)
    return folder / archive.stem


def home_in(folder):
    return Destination(folder, folder / "scratch")


@pytest.fixture(scope="module")
def sent(tmp_path_factory):
    """A run that was paused at step 2 of 5, and its export."""
    folder = tmp_path_factory.mktemp("sent")
    pictures = draw_pictures(folder / "pictures", 3)
    for name in ("1.jpg", "2.tif"):
        photograph(pictures / name).with_suffix(".png").unlink()
    (folder / "run.toml").write_text(
        f"pretrained_model_name_or_path = '{miniature.MODEL}'\nqwen3 = '{miniature.TEXT_ENCODER}'\n"
        f"vae = '{miniature.VAE}'\ntrain_data_dir = '{pictures}'\nresolution = 32\nrandom_crop = true\n"
        f"network_dim = 2\nlearning_rate = 0.01\nmax_train_steps = 5\noutput_dir = '{folder / 'out'}'\n"
        f"output_name = \"it's $mine\"\nvalidation_split = 0.3\ncache_dir = '{folder / 'cache'}'"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ANIMA_INDEX_DIR", str(folder / "index"))
        paused(run := read_run_file(folder / "run.toml", print), 2)
        return run, export(run, folder)


@pytest.fixture
def there(sent, tmp_path, monkeypatch):
    monkeypatch.chdir(folder := unpacked(sent[1].archive, tmp_path / "rented"))
    return folder


def at(run, folder, **changes):
    return replace(run, settings=replace(run.settings, output=replace(run.settings.output, folder=folder), **changes))


def test_an_export_holds_no_private_path_and_no_metadata_of_a_photograph(sent, there):
    private = [str(path).encode() for path in (sent[0].cache_folder.parent, ROOT, SECRET)]
    files = {path.name: path.read_bytes() for path in there.rglob("*") if path.is_file()}
    assert any(name.endswith(".state") for name in files) and {"1.jpg", "2.tif"} <= set(files)
    assert not [name for name, content in files.items() if any(path in content for path in private)]


def test_a_paused_run_ends_as_an_unbroken_one_and_replaces_nothing_at_home(sent, there, tmp_path, capsys):
    run, exported = sent
    assert "from step 2 of 5" in exported.advice and "$mine" not in (there / "train.sh").read_text()
    with zipfile.ZipFile(next(there.glob("*.whl"))) as wheel:
        assert wheel.read("anima_core/cli/rented.py") == (ROOT / "anima_core/cli/rented.py").read_bytes()
    assert (there / "requirements.txt").read_text().startswith("./anima_nodes-")
    assert rented.main([]) == 0 and "from step 2 of 5" in capsys.readouterr().err

    before = stored(shutil.copytree(run.settings.output.folder, tmp_path / "loras"))
    for is_new in (True, False):
        (arrival,) = take_back_zip(incoming(there / "it's $mine-trained.zip"), home_in(tmp_path)).runs
        assert (arrival.run.name, arrival.is_new) == ("it's $mine_2", is_new)
    assert before.items() <= stored(tmp_path / "loras").items() and not any((tmp_path / "scratch").iterdir())
    result, unbroken = arrival.run.result, train_run(at(run, tmp_path / "unbroken"))
    assert same(result, unbroken) and logged(result) == logged(unbroken)
    assert [one.step for one in checkpoints_of_run(result)] == [2, 5]
    again = train_run(at(run, tmp_path / "loras"))
    assert (again.path, again.reused) == (result, True)


def test_it_resumes_with_other_dtypes_there_and_at_home(sent, there, tmp_path, monkeypatch):
    with monkeypatch.context() as gpu:
        gpu.setattr("anima_core.training.loading.compute_dtype", lambda precision, device: torch.float16)
        gpu.setattr("anima_core.families.wan_vae.codec.WanCodec.identity", "a VAE in another dtype")
        run = read_run_file(there / "it's $mine.run.toml", print)
        fetch_models.fetch_models(there, rented.Manifest.read(there), run, miniature.WEIGHTS, Recorder())
        assert "step 2 of 5. It was trained in float32 so far, and continues in float16." in paused(run, 3)
    counters = json.loads(metadata_of(there / "output/it's $mine.state")["anima_counters"])
    assert counters["loss_scale"][0] > 1
    validated = [entry["step"] for entry in logged(there / "output/it's $mine.safetensors") if "loss" not in entry]
    assert validated == [0, 2]  # a new validation set would be validated at once

    files = [incoming(path, path.relative_to(there).as_posix()) for path in there.rglob("*") if path.is_file()]
    assert not take_back_files(files, "rented", home_in(tmp_path)).left_out
    trained = train_run(at(sent[0], tmp_path / "loras"), observer := Recorder())
    assert "from step 3 of 5. It was trained in float16" in observer.text and len(trained.losses) == 5
    assert json.loads(metadata_of(trained.path.with_suffix(".state"))["anima_counters"])["loss_scale"][0] == 1


def test_exported_progress_is_never_passed_over(there, capsys):
    next(there.glob("data/*/*/0.txt")).write_text("another caption")
    next(there.glob("data/*/*/1.txt")).write_text("another caption")
    assert rented.main(["--output_dir", "elsewhere"]) == 2 and "must stay" in capsys.readouterr().err
    assert rented.main([]) == 2 and not list(there.glob("*.zip"))
    assert "exported at step 2, and cannot resume: since the export, a caption" in capsys.readouterr().err


def test_what_stays_behind_is_named_and_published_models_are_downloaded(sent, tmp_path, observer, monkeypatch, capsys):
    published = Published("vae/published.safetensors", miniature.VAE.stat().st_size, file_hash(miniature.VAE))
    for module in (exporting, fetch_models):
        monkeypatch.setattr(module, "PUBLISHED", [published])
    run = replace(sent[0], settings=replace(sent[0].settings, seed=7))
    exported = export(run, tmp_path, observer, toys=(), with_data=False)
    assert "No progress is taken along" in observer.text and "seed was" in observer.text
    assert f"models/diffusion_models/{miniature.MODEL.name}" in exported.advice and "vae" not in exported.advice

    monkeypatch.chdir(there := exported.folder)
    (model := there / "models/diffusion_models" / miniature.MODEL.name).parent.mkdir(parents=True)
    model.write_bytes(b"half")
    assert rented.main([]) == 2
    error = capsys.readouterr().err
    assert "has 4 bytes" in error and "qwen3.safetensors (" in error and "data/1/pictures is missing" in error

    def download(folder, observer, files):
        (folder / "vae").mkdir()
        return [Path(shutil.copy(miniature.VAE, folder / file.path)) for file in files]

    monkeypatch.setattr(fetch_models, "download_models", download)
    shutil.copy(miniature.MODEL, model)
    os.renames(shutil.copy(miniature.TEXT_ENCODER, there), there / "models/text_encoders" / miniature.TEXT_ENCODER.name)
    shutil.copytree(run.sources[0].folder, there / "data/1/pictures")
    run = read_run_file(there / "it's $mine.run.toml", print)
    fetch_models.fetch_models(there, rented.Manifest.read(there), run, (), observer)
    assert stored(there / "models/vae") == {miniature.VAE.name: miniature.VAE.read_bytes()}


def test_a_published_model_that_is_cut_off_there_goes_to_the_download(sent, there, observer, monkeypatch):
    published = Published(f"vae/{miniature.VAE.name}", miniature.VAE.stat().st_size, file_hash(miniature.VAE))
    (cut := there / "models" / published.path).parent.mkdir(parents=True)
    cut.write_bytes(miniature.VAE.read_bytes()[:100])
    asked = []
    monkeypatch.setattr(fetch_models, "PUBLISHED", [published])
    monkeypatch.setattr(fetch_models, "download_models", lambda folder, observer, files: asked.extend(files) or [cut])
    run = read_run_file(there / "it's $mine.run.toml", print)
    fetch_models.fetch_models(there, rented.Manifest.read(there), run, (), observer)
    assert asked == [published]


@pytest.fixture
def results(sent, tmp_path):
    """The members of a zip that comes back, and a function that drops it."""
    pack_results(sent[0].settings.output.folder, tmp_path / "r.zip", Recorder())
    with zipfile.ZipFile(tmp_path / "r.zip") as archive:
        members = {name.replace("it's $mine", "a"): archive.read(name) for name in archive.namelist()}

    def drop(members=members, data=None):
        (tmp_path / "r.zip").write_bytes(data or zipped(members, zipfile.ZIP_STORED))
        return take_back_zip(incoming(tmp_path / "r.zip"), home_in(tmp_path / "home"))

    return members, drop


def test_only_a_runs_own_sound_files_are_stored(results, tmp_path):
    members, drop = results
    record = json.loads(members["r/a.run.json"]) | {"origin": {"prompt": {"1": {}}}, "digests": ["0"]}
    link = zipfile.ZipInfo("r/a-best.safetensors")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    odd = {
        "r/a.safetensors": pickle.dumps({"a": 1}),
        "r/a-step000009.safetensors": miniature.VAE.read_bytes(),
        "r/sample/a-step000001-01-seed0.png": b"<script>",
        "r/a.ckpt": b"",
        "r/__init__.py": b"",
        "../b.log.jsonl": b"",
        "/c.log.jsonl": b"",
        "C:\\d.log.jsonl": b"",
    }
    log = members["r/a.log.jsonl"] + b'{"step": 2, "loss": NaN, "learning_rate": "x"}\n' + b"[" * 100_000
    changed = {"r/a.run.json": json.dumps(record), "r/a.log.jsonl": log, link: "../../r.zip"}
    returned = drop(members | odd | changed)
    assert sum(map(len, returned.left_out.values())) == len(odd)
    names = {name for name in stored(tmp_path / "home") if "/." not in name}
    assert names == {name.replace("r/", "loras/") for name in members}
    kept = record_of(tmp_path / "home/loras/a.safetensors")
    assert not kept.origin and not kept.digests and json.dumps(logged(kept.result), allow_nan=False)
    assert logged(kept.result)[-1]["learning_rate"] is None


def test_what_is_no_whole_run_is_refused_and_leaves_nothing(results, sent, tmp_path):
    members, drop = results
    whole, record = zipped(members, zipfile.ZIP_STORED), json.loads(members["r/a.run.json"])
    damaged = json.dumps(record | {"prompts": {"0": [{}]}})
    for message, data in {
        "not a whole zip": whole[:-100],
        "damaged in the zip": whole[:50_000] + b"other" + whole[50_005:],
        "holds no training run": zipped({"cat.png": b""}),
        "has not been trained": sent[1].archive.read_bytes(),
        "record of the run a is missing or damaged": zipped(members | {"r/a.run.json": damaged}),
        "far more than": zipped({"a.log.jsonl": b"", "a.state": bytes(3_000_000)}),
        "The largest is a.log.jsonl": zipped({"a.log.jsonl": b'{"step":1}\n' * 4_500_000}),
        "has over 1,000,000 lines": zipped(members | {"r/a.log.jsonl": b"1\n" * 1_000_001}, zipfile.ZIP_STORED),
    }.items():
        with pytest.raises(AnimaError, match=message):
            drop(data=data)
    assert not stored(tmp_path / "home")


def test_a_killed_export_leaves_a_whole_one_or_none(sent, tmp_path):
    (exports := tmp_path / "exports").mkdir()
    states = states_during(lambda: export(sent[0], tmp_path), exports, tmp_path)
    whole = visible(exports)
    folder_alone = {name: data for name, data in whole.items() if not name.endswith(".zip")}
    for state in states:
        restore(state, exports)
        assert visible(exports) in ({}, folder_alone, whole)
        sweep(exports)
        assert visible(exports) in ({}, whole) and not litter(exports)
    restore(states[len(states) // 2], exports)
    assert litter(exports) and export(sent[0], tmp_path).archive.stem == "it's $mine" and not litter(exports)


def test_a_killed_return_is_listed_only_when_whole_and_the_next_one_tidies(results, tmp_path):
    (home := tmp_path / "home").mkdir()
    drop = results[1]
    states = states_during(drop, home, tmp_path)
    whole = visible(home)
    for state in states:
        restore(state, home)
        assert "loras/a.log.jsonl" not in visible(home) or visible(home) == whole
        drop()
        assert visible(home) == whole and not litter(home)


def test_no_workflow_leaves_with_a_run(sent, tmp_path):
    run = at(sent[0], shutil.copytree(sent[0].settings.output.folder, tmp_path / "loras"))
    record = record_of(tmp_path / "loras/it's $mine.safetensors")
    replace(record, origin={"prompt": {"9": {"inputs": {"api_key": "sk-secret"}}}}).save()
    exported = export(run, tmp_path)
    pack_results(tmp_path / "loras", tmp_path / "r.zip", Recorder())
    assert exported.record.first_step == 2 and exported.record.path.exists()
    assert b"sk-secret" not in exported.archive.read_bytes() + (tmp_path / "r.zip").read_bytes()
