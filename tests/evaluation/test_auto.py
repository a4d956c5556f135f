"""The automatic job, on a one-block toy model."""

import json
import shutil
import zipfile
from dataclasses import replace
from pathlib import Path
from unicodedata import normalize

import pytest
import torch
from PIL import Image
from skimage import data

from anima_core import AnimaError, Cancelled, FileModels, LoraFile, ModelFiles, Places, Request, auto_lora, scan
from anima_core.data.captioning.medium import are_photographs
from anima_core.evaluation.scoring.scorer import Scoreboard
from anima_core.evaluation.scoring.scores import Round, Scores, overall_of
from anima_core.evaluation.scoring.store import BASE
from anima_core.families.anima.profile import PROFILE
from anima_core.interop.run_file import read_run_file
from anima_core.jobs.auto import captioning, correcting
from anima_core.jobs.auto.planning import plan_run
from anima_core.jobs.auto.request import name_for
from anima_core.jobs.download import PUBLISHED
from anima_core.methods.lora.files import open_any_adapter
from anima_core.training.callbacks.evaluation import EvaluationCallback
from anima_core.training.range_test import rate_range

from ..curation.kit import scrape
from ..helpers import Recorder, draw_pictures, put
from ..kills import visible
from .kit import quick


@pytest.fixture
def files(shared):
    return ModelFiles(shared["pretrained_model_name_or_path"], text_encoder=shared["qwen3"], vae=shared["vae"])


@pytest.fixture
def places(shared, tmp_path):
    return Places(tmp_path / "out", shared["cache_dir"], tmp_path / "out")


@pytest.fixture
def keys(shared):
    small = {"resolution": 16, "network_dim": 2, "train_batch_size": 1, "evaluation_screening_images": 1}
    return quick(str(shared["evaluation_encoder"])) | small | {"learning_rate": 0.01}


@pytest.fixture
def auto(shared, files, places, keys, monkeypatch):
    monkeypatch.setattr("anima_core.jobs.auto.job.SAMPLE_STEPS", 1)

    def auto(observer=None, folder=shared["train_data_dir"], steps=4, **options):
        request = Request(folder, "character", "zuno", steps=steps, keys=keys, **{"force": True} | options)
        return auto_lora(request, FileModels(files), places, observer or Recorder())

    return auto


@pytest.fixture
def judge(monkeypatch):
    """Replaces the scores of checkpoints by a function of the learning rate and the step: a gain and a drift."""

    def use(outcome):
        def measured(board, digest, observer):
            return scores(0, 0) if digest == BASE else scores(*outcome(*known.get(digest, (0, 0))))

        def scores(gain, drift):
            rounds = (Round(gain, 1, drift, 0),) * 2
            return Scores(gain, drift, 0, 1, overall_of(rounds), {"zuno": gain}, rounds)

        def score(board, step, path, digest, *rest):
            known[digest] = float(LoraFile(path).metadata["ss_learning_rate"]), step
            usual(board, step, path, digest, *rest)

        known, usual = {}, Scoreboard.score
        monkeypatch.setattr(Scoreboard, "measured", measured)
        monkeypatch.setattr(Scoreboard, "score", score)
        monkeypatch.setattr(EvaluationCallback, "_draw", lambda *unused: None)
        monkeypatch.setattr(correcting, "_LEAST_STEPS", 6)

    return use


def test_the_command_ends_in_a_lora_a_zip_and_an_ordinary_run_file(anima, shared, files, keys, tmp_path, drawn):
    words = [shared["train_data_dir"], "--kind", "character", "--trigger", "zuno", "--steps", 3, "--out", "out"]
    words += ["--model", files.model, "--text-encoder", files.text_encoder, "--vae", files.vae, "--json"]
    words += [word for key, value in (keys | {"learning_rate": 1e-9}).items() for word in (f"--{key}", value)]
    printed = anima("auto", *words, status=1)
    refused = json.loads(printed.out)
    assert refused["zip"] is None and not refused["has_learned"] and "the whole job takes about" in printed.err
    before = len(drawn)
    result = json.loads(anima("auto", *words, "--force").out)
    assert len(drawn) == before and Path(result["lora"]).is_file()
    assert {"zuno/zuno.safetensors", "zuno/README.md"} <= set(zipfile.ZipFile(result["zip"]).namelist())
    assert len(list(Path("out/sample").glob("zuno-step000002-*.png"))) == 3
    assert "already finished" in anima("train", result["run_file"]).err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["images", "--kind", "character"], "needs a trigger word"),
        (["nowhere", "--kind", "style"], "There is no folder"),
        ([".", "--kind", "style"], "--out is inside"),
        (["images", "--kind", "style", "--steps", 0], "at least 1"),
        (["images", "--kind", "style"], "--models DIR"),
        (["images", "--kind", "style", "--vae", "gone"], "gone does not exist"),
    ],
)
def test_a_mistake_is_named(anima, tmp_path, words, message):
    put(tmp_path / "images/a.png")
    assert message in anima("auto", *words, "--out", "out", status=2).err and not (tmp_path / "out").exists()


def test_only_the_models_that_are_not_given_are_fetched(anima, files, tmp_path, monkeypatch):
    def download(folder, observer, wanted):
        raise AnimaError(f"{folder} {[file.path for file in wanted]}")

    monkeypatch.setattr("anima_core.jobs.download.download_models", download)
    put(tmp_path / "images/a.png")
    words = ["images", "--kind", "style", "--out", "out", "--models", "here", "--model", files.model]
    assert f"here {[file.path for file in PUBLISHED[1:]]}" in anima("auto", *words, status=2).err


def test_it_resumes_at_any_stage_to_the_same_lora(auto, places):
    for stop in (("Training", 2), ("Scoring the closest checkpoints", 1), ("Drawing", 1)):
        with pytest.raises(Cancelled):
            auto(Recorder(stop))
    resumed = auto()
    assert resumed.lora.digest == auto(name="whole").lora.digest and not list(places.runs.glob("zuno_2*"))
    assert sorted(len(one.scores.rounds) for one in resumed.report.checkpoints) == [1, 2, 2, 2]


@pytest.mark.parametrize(
    ("outcome", "rates", "last_steps"),
    [
        (lambda rate, step: (0.5, 0), [0.01], [6]),
        (lambda rate, step: (0.5, 0.9 if rate > 0.005 else 0), [0.01, 0.001], [1, 6]),
        (lambda rate, step: (0.5, 0.6), [0.01, 0.0025, 0.00063], [1, 1, 6]),
        (lambda rate, step: (0.5 if rate > 0.02 else 0, 0), [0.01, 0.06], [3, 6]),
        (lambda rate, step: (0.2 + step / 20, 0), [0.01, 0.01], [6, 9]),
    ],
    ids=["content", "far too high", "always too high", "too low", "rising"],
)
def test_it_corrects_itself_within_its_budget_and_retraces_that(auto, judge, places, outcome, rates, last_steps):
    judge(outcome)
    result = auto(steps=6)
    runs = [LoraFile(path) for path in sorted(places.runs.glob("zuno*.safetensors")) if "-step" not in path.name]
    assert [float(one.metadata["ss_learning_rate"]) for one in runs] == rates
    assert [int(one.metadata["ss_steps"]) for one in runs] == last_steps and result.run.result == runs[-1].path
    stamps = {path: path.stat().st_mtime_ns for path in places.runs.glob("*.safetensors")}
    assert auto(steps=6).zip == result.zip
    assert stamps == {path: path.stat().st_mtime_ns for path in places.runs.glob("*.safetensors")}


def test_a_better_strength_is_saved_so_that_the_packed_file_works_at_1(auto, judge, tmp_path):
    judge(lambda rate, step: (0.5, 0.4) if step and not any(tmp_path.glob("out/*-x*")) else (0.5, 0))
    result = auto()
    assert result.lora.path.name == "zuno-step000004-x0.8.safetensors" and result.report.best.strength == 0.8
    assert LoraFile.recommended(result.run) == result.lora and len(result.run.checkpoints()) == 4
    packed = Path(zipfile.ZipFile(result.zip).extract("zuno/zuno.safetensors", tmp_path))
    weak, full = (open_any_adapter(path)[0].layers for path in (packed, result.run.final))
    for path, update in full.items():
        torch.testing.assert_close(weak[path].delta(), 0.8 * update.delta())


def test_photographs_get_sentences_and_a_warning_and_a_review_stops_once(auto, tmp_path, monkeypatch, observer):
    class Captioner:
        side, max_batch_size = 64, 4

        def caption(self, images):
            return ["A cat on a rug."] * len(images)

    monkeypatch.setattr(captioning, "model_folder", lambda name, *rest: name)
    monkeypatch.setattr(captioning, "load_captioner", lambda name, *rest: "VLM" in name and Captioner())
    (folder := tmp_path / "photos").mkdir()
    Image.fromarray(data.chelsea()).save(folder / "cat.jpg")
    assert auto(observer, folder, review=True) is None and "poor at those" in observer.text
    assert (folder / "cat.txt").read_text() == "A cat on a rug.\n"
    assert auto(folder=folder, steps=1, review=True).zip


def test_the_tagger_says_what_a_photograph_is_where_there_is_one(tmp_path):
    class Tagger:
        def sees(self, image, names):
            return [0.9 * (name == "realistic") for name in names]

    drawings = [Image.open(path) for path in draw_pictures(tmp_path, 3).glob("*.png")]
    assert are_photographs(drawings, Tagger()) and not are_photographs(drawings, None)


@pytest.fixture
def planned(files, places):
    """With the published model's recipes."""

    def planned(folder, kind="character", trigger="zuno"):
        models = FileModels(files)
        models.profile = PROFILE
        request = Request(folder, kind, trigger)
        found = scan(plan_run(request, models, places, None, print).sources)
        notes = []
        return plan_run(request, models, places, found, notes.append), notes

    return planned


@pytest.mark.parametrize("kind", PROFILE.recipes)
def test_each_recipe_is_the_authors_where_he_says_and_has_its_reasons(planned, tmp_path, kind):
    run, notes = planned(put(tmp_path / "in/a.png", caption="1girl, hat").parent, kind)
    settings = run.settings
    assert not notes and all(choice.reason for choice in PROFILE.recipes[kind].choices.values())
    assert rate_range(settings, PROFILE) == (2e-5, 5e-5 if kind == "style" else 1e-4) and settings.optimizer.warmup
    assert settings.noise.timestep_sampling == "sigmoid" and settings.lora.targets.modulation == (kind == "style")
    assert [source.buckets.resolution[0] for source in run.sources] == [1024, 512, 768]
    assert run.sources[0].captions.shuffle and settings.preservation.is_in_use and settings.steps >= 1000


def test_a_style_needs_no_trigger_and_sentences_are_not_shuffled(planned, tmp_path):
    run, notes = planned(put(tmp_path / "in/a.png", caption="A fox runs, and a hen flees.").parent, "style", "")
    assert not (notes or run.settings.preservation.is_in_use or run.sources[0].captions.shuffle)
    assert run.settings.output.name == "my_style"


def test_a_subfolder_of_one_word_is_an_outfit(planned, tmp_path):
    for name in ("a.png", "3_maid/b.png", "batch 2/c.png", "pics/d.png", "Zuno/e.png", "制服/deep/f.png"):
        put(tmp_path / "in/unzipped" / name, caption="hat")
    run, notes = planned(tmp_path / "in")
    found = {item.path.stem: (item.texts()[0], item.repeats) for item in scan(run.sources).items}
    assert found == dict.fromkeys("acde", ("zuno, hat", 1)) | {"b": ("zuno, maid, hat", 3), "f": ("zuno, 制服, hat", 1)}
    assert '"zuno, maid"' in notes[0] and len(planned(tmp_path / "in", "concept")[0].sources) == 3


def test_names_triggers_and_captions_may_be_chinese_japanese_or_korean(auto, files, places, keys, tmp_path):
    folder = tmp_path / "私の 图片"
    for name in (normalize("NFD", "メイド服"), "画像", "截图2", "사진"):
        for image in draw_pictures(folder / name, 1, seed=name).glob("*.png"):
            image.with_suffix(".txt").write_text("빨간 집, 白色背景に立つ。", encoding="utf-8")
    given = {"steps": 1, "keys": keys, "force": True, "one_subject": True}
    result = auto_lora(Request(folder, "character", normalize("NFD", "ガブ리"), **given), FileModels(files), places)
    assert set(result.report.base.likeness_by_trigger) == {"ガブ리", "ガブ리, メイド服"}
    archive = zipfile.ZipFile(result.zip)
    assert "ガブ리/ガブ리.safetensors" in archive.namelist()
    assert "`ガブ리, メイド服`" in archive.read("ガブ리/README.md").decode()


def test_scores_and_the_card_use_an_outfit_with_its_character(auto, shared, tmp_path):
    folder = shutil.copytree(shared["train_data_dir"], tmp_path / "in")
    draw_pictures(folder / "maid", 2, seed="maid")
    result = auto(folder=folder, steps=1)
    assert list(result.report.base.likeness_by_trigger) == ["zuno", "zuno, maid"]
    assert "`zuno, maid`" in zipfile.ZipFile(result.zip).read("zuno/README.md").decode()
    assert len(read_run_file(result.run.run_file, pytest.fail).sources) == 2


def test_a_model_without_a_recipe_is_refused(files, places, tmp_path):
    models = FileModels(files)
    models.profile = replace(PROFILE, recipes={})
    with pytest.raises(AnimaError, match="no recipe"):
        auto_lora(Request(tmp_path, "style"), models, places)


@pytest.mark.parametrize(
    ("trigger", "name"), [("biscuit (dog)", "biscuit_dog"), ("@ミク", "ミク"), ("nul", "my_style"), ("../", "my_style")]
)
def test_any_trigger_gives_a_name(trigger, name):
    assert name_for("style", trigger) == name


def test_it_acts_on_a_messy_folder_says_so_and_changes_no_file(auto, tmp_path):
    folder = scrape(tmp_path / "scrape")
    before = visible(folder)
    result = auto(folder=folder, steps=1)
    items = scan(read_run_file(result.run.run_file, pytest.fail).sources).items
    assert {item.path.stem for item in items}.isdisjoint({"blank", "blurred", "copy"})
    (marked,) = (item for item in items if item.path.stem == "marked")
    assert marked.texts() == ("zuno, 1girl, solo, watermark, smile",) and visible(folder) == before
    assert all(
        word in "".join(result.notes) for word in ("blank.png", "copy.jpg", "blue eyes", "sheet.png", "clip.mp4")
    )
