import json

import pytest
import torch
from huggingface_hub import try_to_load_from_cache
from PIL import Image

from anima_core.base.errors import AnimaError, Cancelled
from anima_core.data.captioning.sentences import tidied
from anima_core.data.captioning.settings import CaptionerSettings
from anima_core.data.captioning.tagger import Tagger
from anima_core.data.editing.history import HISTORY
from anima_core.data.sources.dataset import Source
from anima_core.data.sources.scan import scan
from anima_core.jobs.captioners import needed_files
from anima_core.jobs.captioning_files import caption_folder

from ..helpers import Recorder, put
from .kit import write_tagger

WRITTEN = "safe, 1girl, smile\n"


@pytest.fixture
def tagger(tmp_path):
    return write_tagger(tmp_path / "tagger", likely={"general": 1.0, "1girl": 2.0, "smile": 3.0})


@pytest.fixture
def bare(tmp_path):
    for name in ("a", "b", "c", "inner/d", "é (1).v2"):
        put(tmp_path / f"bare/{name}.png")
    return tmp_path / "bare"


def texts(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*.txt")}


def test_the_report_offers_it_and_it_writes_only_where_there_is_none(anima, bare, tagger):
    (bare / "a.txt").write_bytes(mine := "café".encode("cp1252"))
    (bare / "b.caption").write_text("mine")
    (bare / "c.txt").touch()
    (bare / "broken.png").write_text("no image")
    assert "`anima caption FOLDER`" in anima("check", bare).out
    said = anima("caption", bare, "--model", tagger, "--max-tokens", 9)
    assert "2 captions were written, and 3 were there already" in said.out
    assert all(text in said.err for text in ("an empty caption: c.png", "broken.png", "No effect from max_tokens"))
    new = dict.fromkeys(("inner/d.txt", "é (1).v2.txt"), WRITTEN.encode())
    assert texts(bare) == {"a.txt": mine, "c.txt": b"", **new}
    assert "No caption was written" in anima("caption", bare, "--model", "needs/no-model").out


@pytest.mark.parametrize("overwrite", [False, True])
def test_it_resumes_and_undo_brings_back_the_old_bytes(anima, bare, tagger, overwrite):
    for name in ("a", "c"):
        (bare / f"{name}.txt").write_text("old", encoding="utf-16")
    before, settings = texts(bare), CaptionerSettings(batch_size=2)
    with pytest.raises(Cancelled):
        caption_folder(bare, str(tagger), settings, overwrite, observer=Recorder(stop_at=("Captioning", 2)))
    assert list(texts(bare).values()).count(WRITTEN.encode()) == 2
    caption_folder(bare, str(tagger), None, overwrite, observer=(observer := Recorder()))
    assert observer.reached["Captioning"] == 1 + 2 * overwrite and len(texts(bare)) == 5
    for _ in range(2):
        anima("caption", bare, "--undo")
    assert texts(bare) == before and "nothing to undo" in anima("caption", bare, "--undo", status=2).err


def test_a_batch_is_halved_until_it_fits_and_a_caption_typed_meanwhile_stays(bare, tagger, monkeypatch, observer):
    def caption(self, images):
        if len(images) > room:
            raise torch.OutOfMemoryError
        (bare / "b.txt").write_text("typed")
        return ["made"] * len(images)

    monkeypatch.setattr(Tagger, "caption", caption)
    room = 0
    with pytest.raises(AnimaError, match="does not fit in memory"):
        caption_folder(bare, str(tagger))
    room = 2
    caption_folder(bare, str(tagger), observer=observer)
    assert sorted(texts(bare).values()) == [b"made\n"] * 4 + [b"typed"] and "b.txt changed on disk" in observer.text


def test_a_dataset_file_says_which_ending_and_what_is_left_alone(anima, tmp_path, tagger):
    for name in ("own/a.png", "own/a.jpg", "reg/b.png", "listed/c.png"):
        put(tmp_path / name)
    (tmp_path / "listed/meta.json").write_text('{"c.png": {"caption": ""}}')
    subsets = (
        "'own'\ncaption_extension = '.cap'",
        "'reg'\nis_reg = true",
        "'listed'\nmetadata_file = 'listed/meta.json'",
    )
    text = "".join(f"[[datasets.subsets]]\nimage_dir = {lines}\n" for lines in subsets)
    (tmp_path / "data.toml").write_text(f"[[datasets]]\nresolution = 64\n{text}")
    said = anima("caption", "data.toml", "--model", tagger).err
    assert {path.name for path in tmp_path.rglob("*.cap")} == {"a.png.cap", "a.jpg.cap"} and not texts(tmp_path)
    assert "regularisation images: b.png" in said


@pytest.mark.parametrize("shared", [None, "old"])
def test_images_of_one_name_get_a_caption_each(anima, tmp_path, tagger, monkeypatch, shared):
    folder = put(tmp_path / "pair/1.jpg", (64, 32), shared).parent
    put(folder / "1.png", (32, 64))
    before = texts(folder)
    monkeypatch.setattr(Tagger, "caption", lambda self, images: [str(one.width > one.height) for one in images])
    anima("caption", folder, "--model", tagger, "--overwrite", "--batch-size", 1)
    dataset = scan([Source(folder)])
    assert [item.caption for item in dataset.items] == ["True", "False"] and not dataset.problems
    anima("caption", folder, "--undo")
    assert texts(folder) == before


def test_read_only_and_linked_captions_are_not_overwritten(anima, bare, tagger, tmp_path):
    (tmp_path / "kept.txt").write_text("kept")
    (bare / "a.txt").hardlink_to(tmp_path / "kept.txt")
    (bare / "b.txt").write_text("kept")
    (bare / "b.txt").chmod(0o444)
    said = anima("caption", bare, "--model", tagger, "--overwrite")
    assert "read-only or linked caption file: a.png, b.png" in said.err and "3 captions were" in said.out
    assert (bare / "a.txt").samefile(tmp_path / "kept.txt") and (bare / "b.txt").read_text() == "kept"


def link(path, target):
    try:
        path.symlink_to(target, target_is_directory=target.is_dir())
    except OSError:
        pytest.skip("this account may not make links")


@pytest.mark.parametrize("comes_first", [True, False])
@pytest.mark.parametrize(
    "made_up",
    [
        {"writes": [["out/new.txt", "planted", None]]},
        {"writes": [["out/a.txt", None, "private"]]},
        {"writes": [["out/../new.txt", "planted", None]]},
        {"writes": [[".anima-history/1-0.json", "planted", None]]},
        {"writes": [["a\0.txt", "planted", None]]},
        {"removed": ["out/planted.txt"]},
        {"removed": ["private/a.txt"]},
    ],
)
def test_a_made_up_history_is_refused_and_the_real_edit_is_undone(anima, bare, tagger, tmp_path, made_up, comes_first):
    outside = put(tmp_path / "home/private/a.png", caption="private").parent
    link(bare / "out", outside)
    edit = "9" * 19
    put(bare / f".trash/{edit}/out/planted.png", caption="planted")
    link(bare / f".trash/{edit}/private", outside)
    (bare / HISTORY).mkdir()
    untouched = texts(tmp_path / "home")

    def plant():
        (bare / HISTORY / f"{edit}-0.json").write_text(json.dumps({"anima_edit": 1, "label": "x"} | made_up))

    def refuse():
        assert "is set aside" in anima("caption", bare, "--undo", status=2).err

    def undo():
        assert "Undone: captioning" in anima("caption", bare, "--undo").out

    def caption():
        assert "5 captions were written" in anima("caption", bare, "--model", tagger).out

    for step in (plant, caption, undo, refuse) if comes_first else (caption, plant, refuse, undo):
        step()
    assert texts(tmp_path / "home") == untouched and not list(bare.glob("*.txt"))


def test_a_linked_subfolder_is_captioned_and_undone_by_its_own_history(anima, bare, tagger, tmp_path):
    link(bare / "more", put(tmp_path / "elsewhere/e.png").parent)
    anima("caption", bare, "--model", tagger)
    assert (tmp_path / "elsewhere/e.txt").read_text() == WRITTEN
    anima("caption", bare, "--undo")
    assert not texts(tmp_path)


def test_a_tagger_without_its_tags_is_not_taken_for_whole(anima, bare, tagger):
    (tagger / "selected_tags.csv").unlink()
    assert "lacks selected_tags.csv" in anima("caption", bare, "--model", tagger, status=2).err
    with pytest.raises(AnimaError, match="neither a tagger's"):  # as timm leaves it in the hub's cache
        needed_files([path.name for path in tagger.iterdir()])


def test_a_models_own_code_is_neither_fetched_nor_run(anima, bare, tmp_path):
    names = ["config.json", "model.safetensors", "modeling.py", "pytorch_model.bin", "processor_config.json"]
    assert needed_files(names) == ["config.json", "model.safetensors", "processor_config.json"]
    (model := tmp_path / "model").mkdir()
    (model / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (model / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    assert "its own code, which is never run" in anima("caption", bare, "--model", model, status=2).err
    assert not (tmp_path / "ran").exists()
    assert "neither a model's folder nor a name" in anima("caption", bare, "--model", "../x/y", status=2).err


@pytest.mark.parametrize(
    ("answer", "is_cut_off", "caption"),
    [
        (" The image shows a **red** fox.\n\nIt is 1.5 m long. It is", True, "A red fox. It is 1.5 m long."),
        ("In this image we can see a cat. A cat. A cat. A dog", False, "A cat. A dog"),
        ('<think>Hm.</think> A sign that says "Go." Behind', True, 'A sign that says "Go."'),
        ("one long sentence that is", True, "one long sentence that is"),
        ("", False, ""),
    ],
)
def test_an_answer_becomes_a_caption(answer, is_cut_off, caption):
    assert tidied(answer, is_cut_off) == caption


@pytest.mark.slow
def test_smolvlm_describes_photographs_in_one_batch(anima, tmp_path):
    model, photographs = "HuggingFaceTB/SmolVLM-256M-Instruct", pytest.importorskip("skimage.data")
    if not try_to_load_from_cache(model, "model.safetensors"):
        pytest.skip(f"needs `hf download {model}`")
    (folder := tmp_path / "photos").mkdir()
    for subject, name in (("cat", "chelsea"), ("coffee", "coffee")):
        Image.fromarray(getattr(photographs, name)()).save(folder / f"{subject}.jpg")
    anima("caption", folder, "--model", model, "--max-tokens", 30)
    assert [name[:-4] in text.decode().lower() for name, text in texts(folder).items()] == [True, True]
