"""sd-scripts' dataset TOML and metadata files."""

import json
import os
from pathlib import Path

import pytest

from anima_core.base.errors import AnimaError
from anima_core.data.media.views import PictureSettings
from anima_core.data.sources.captions import CaptionSettings
from anima_core.data.sources.dataset import Source
from anima_core.data.sources.dataset_toml import dataset_file_text
from anima_core.data.sources.scan import scan
from anima_core.interop.dataset_file import read_dataset
from anima_core.interop.run_file import read_run_file

from ..helpers import put

SUBSET = "[[datasets]]\n[[datasets.subsets]]\nimage_dir = 'img'\n"
FORMS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"]


@pytest.fixture
def read(tmp_path, observer):
    def read(text, name="set.toml", encoding="utf-8"):
        text = text if encoding == "utf-8" else text.replace("\n", "\r\n")
        (tmp_path / name).write_bytes(text.encode(encoding))
        return read_dataset(tmp_path / name, observer.note, {})

    return read


def test_every_honoured_key_reaches_the_source_and_is_written_back(read, tmp_path, observer):
    for name in ("img", "masks"):
        (tmp_path / name).mkdir()
    sources = read(
        "[general]\nshuffle_caption = true\nkeep_tokens = 1\ncaption_prefix = 'general'\nflip_aug = true\n"
        "caption_separator = '.'\nkeep_tokens_separator = '|||'\nsecondary_separator = ';;;'\nenable_wildcard = true\n"
        "[[datasets]]\nresolution = 512\nextra_resolutions = [768, 512, [640, 384]]\nkeep_tokens = 2\nbatch_size = 2\n"
        "resize_interpolation = 'Cubic'\ncaption_tag_dropout_rate = 0.1\ncaption_suffix = 's'\n"
        "[[datasets.subsets]]\nimage_dir = 'img'\ncaption_prefix = ''\nrandom_crop = true\ncrop_variants = 3\n"
        "alpha_mask = true\nconditioning_data_dir = 'masks'\nmasked_loss = true\nis_reg = true\nclass_tokens = 'dog'\n"
        "prior_loss_weight = 0.5\ntrigger_word = 'sks'\ncaption_variants = 5\nclean_underscores = true\n"
        "caption_dropout_every_n_epochs = 3\ncaption_encoding = 'cp949'\nsubfolders = false\n"
    )
    assert [source.buckets.resolution for source in sources] == [(512, 512), (768, 768), (640, 384)]
    s = sources[0]
    assert s.captions == CaptionSettings("sks", "", "s", ".", 2, "|||", ";;;", True, 0.1, True, True, 5)
    assert s.pictures == PictureSettings(True, True, 3, "bicubic", True, tmp_path / "masks", True)
    assert (s.loss_weight, s.dropout_every_n_epochs, s.caption_encoding, s.subfolders) == (0.5, 3, "cp949", False)
    assert read(dataset_file_text(sources)) == sources and not observer.notes


def test_keys_without_effect_are_noted(read, observer):
    text = "cache_info = true\ncustom_attributes = {a = 1}\ncolor_aug = false\nnetwork_multiplier = 1.0\n"
    assert len(read(SUBSET + text + "[[datasets.subsets]]\nimage_dir = 'off'\nnum_repeats = 0\n")) == 1
    assert all(part in observer.text for part in ("from cache_info", "from custom_attributes", "off is left out"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SUBSET + "color_aug = true", "color_aug = True is not supported: it needs the VAE"),
        (SUBSET + "face_crop_aug_range = [1.0, 3.0]", "random_crop works"),
        (SUBSET + "token_warmup_step = 10", "cannot change with the step"),
        (SUBSET + "network_multiplier = -1.0", "full strength"),
        (SUBSET + "dataset_class = 'my.Class'", "Python code"),
        (SUBSET + "Shuffle_Captions = true", "Did you mean 'shuffle_caption'"),
        (SUBSET + "resize_interpolation = 'best'", "one of: lanczos"),
        (SUBSET + "extra_resolutions = [500]", "multiples of 16"),
        (SUBSET + "num_repeats = 0", "every subset has num_repeats = 0"),
        ("[[datasets]]\n[[datasets.subsets]]\nnum_repeats = 2", "needs an image_dir"),
        ('[[datasets]]\n[[datasets.subsets]]\nimage_dir = "C:\\Users\\me"', "single quotes"),
        pytest.param("a = " + "[" * 5000, "nested too deeply", id="deep"),
        pytest.param("#" * 10_000_001, "limit for such a file is 10 MB", id="large"),
    ],
)
def test_a_refusal_names_the_file_and_the_reason(read, text, message):
    with pytest.raises(AnimaError, match=rf"set\.toml.*{message}"):
        read(text)


@pytest.mark.parametrize("encoding", FORMS)
def test_a_toml_from_windows(read, tmp_path, encoding):
    picture = put(tmp_path / "data/初音/a.png", caption="x")
    sources = read("[[datasets]]\n[[datasets.subsets]]\nimage_dir = '.\\DATA\\初音\\'\n", "Set.TOML", encoding)
    assert [item.path.samefile(picture) for item in scan(sources).items] == [True]


@pytest.mark.skipif(os.name == "nt", reason="it would be a real path")
def test_a_drive_letter_elsewhere_is_explained(read):
    with pytest.raises(AnimaError, match=r"D:/sets/a does not exist.*a Windows path"):
        scan(read("[[datasets]]\n[[datasets.subsets]]\nimage_dir = 'D:\\sets\\a'\n"))


@pytest.mark.parametrize("encoding", FORMS)
@pytest.mark.parametrize("name", ["meta.json", "META.JSONL"])
def test_metadata_files(read, tmp_path, name, encoding):
    for picture in ("a.png", "sub/b.jpg", "c.v2.webp", "sub/d.png", "e.png", "unlisted.png"):
        put(tmp_path / picture, caption="not this")
    records = {
        "a.png": {"caption": "初音", "tags": "x, y", "image_size": [1, 1]},
        "SUB\\B.JPG": {"tags": ["x", "y"]},
        "c.v2": {"caption": "one\r\ntwo", "tags": None},
        "Q:\\old\\set\\sub\\d.png": {"caption": "moved"},
        str(tmp_path / "e.png"): {},
        "gone.png": {"caption": "z"},
    }
    lines = [json.dumps({"image_path": key, **record}, ensure_ascii=False) for key, record in records.items()]
    text = json.dumps(records, ensure_ascii=False, indent=1) if name == "meta.json" else "\n".join(lines) + "\n\n"
    dataset = scan(read(text, name, encoding))
    got = {item.path.name: item.caption for item in dataset.items}
    assert got == {"a.png": "初音, x, y", "b.jpg": "x, y", "c.v2.webp": "one\ntwo", "d.png": "moved", "e.png": ""}
    problems = {problem.path.name: problem.message for problem in dataset.problems}
    reasons = {"d.png": "by its name", "e.png": "no caption", "gone.png": "not there", "unlisted.png": "not list"}
    assert problems.keys() == reasons.keys() and all(reason in problems[name] for name, reason in reasons.items())


def test_metadata_in_a_subset_gives_each_wildcard_line_the_tags(read, tmp_path):
    put(tmp_path / "img/a.png")
    (tmp_path / "m.json").write_text('{"a": {"caption": "one\\ntwo", "tags": "x\\ny"}}')
    (item,) = scan(read(SUBSET + "metadata_file = 'm.json'\nenable_wildcard = true")).items
    assert item.texts() == ("one, x, y", "two, x, y")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("m.json", '{"a": {"caption": "x"},\n}', "line [12] is not valid JSON"),
        ("m.json", '{"C:\\sets\\a.png": {}}', "Windows path"),
        ("m.json", '{"sub\\new.png": {}}', "control character"),
        ("m.json", '{"a": {"caption": 3}}', "caption of 'a' is not text"),
        ("m.json", '{"a": "x", "a": "y"}', "'a' is there twice"),
        ("m.json", "", "lists no image"),
        ("m.json", "3", "must hold an object"),
        pytest.param("m.json", "[" * 100_000, "nested too deeply", id="deep"),
        ("m.jsonl", '{"image_path": "a"}\n{"caption": "x"}', "line 2 has no image_path"),
        ("m.jsonl", '{"image_path": "a"}\n\n{"image_path": "b', "line 3 is not valid JSON"),
    ],
)
def test_a_bad_metadata_file_is_named_with_the_cause(read, name, text, message):
    with pytest.raises(AnimaError, match=f"{name}: .*{message}"):
        scan(read(text, name))


def test_a_folder_outside_the_source_is_asked_about_before_it_is_read(read, tmp_path):
    put(tmp_path / "outside/a.png")
    (tmp_path / "set").mkdir()
    sources, asked = read('{"../outside/a.png": "x"}', "set/m.json"), []
    assert len(scan(sources, permit=asked.append).items) == 1 and asked == [tmp_path / "outside"]


def test_a_run_file_names_regularisation_pictures_and_metadata(tmp_path, observer):
    def sources(text):
        (tmp_path / "run.toml").write_text(f"qwen3 = 'q'\nvae = 'v'\n{text}")
        return read_run_file(tmp_path / "run.toml", observer.note).sources

    taught, reg = sources("train_data_dir = 'a'\nreg_data_dir = 'b'\nprior_loss_weight = 0.3\nflip_aug = true")
    assert (taught.loss_weight, reg.loss_weight, reg.folder, reg.pictures.flip) == (1, 0.3, Path("b"), True)
    assert sources("train_data_dir = 'a'\nin_json = 'm.json'")[0].metadata_file == Path("m.json")


def test_kohyas_project_folder_is_recognised(tmp_path, observer):
    for name in ("img/5_sks dog/a.png", "reg/1_dog/b.png", "model/sample/c.png"):
        put(tmp_path / name)
    items = scan(read_dataset(tmp_path, observer.note, {})).items
    assert [(i.path.stem, i.repeats, i.source.is_reg) for i in items] == [("a", 5, False), ("b", 5, True)]
    assert "only its folders img and reg" in observer.text


def test_a_dataset_file_of_the_first_release_still_reads(read):
    text = (
        "[[datasets]]\nresolution = [1024, 1024]\nenable_bucket = true\nbucket_reso_steps = 16\n"
        'bucket_no_upscale = false\n\n[[datasets.subsets]]\ncaption_extension = ".txt"\ncaption_dropout_rate = 0.1\n'
        'image_dir = "/pictures"\nnum_repeats = 1\nclass_tokens = ""\n'
    )
    assert read(text) == [Source(Path("/pictures"), caption_dropout=0.1)]
