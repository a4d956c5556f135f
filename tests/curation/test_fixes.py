import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from PIL import Image, ImageDraw

from anima_core import Buckets, Source, scan
from anima_core.data.curation.fixes import constant_features
from anima_core.data.curation.tag_groups import group_of
from anima_core.data.editing import tags
from anima_core.data.media.rendering import render_images
from anima_core.data.media.views import PictureSettings
from anima_core.data.sources.captions import CaptionSettings
from anima_core.data.sources.weights import without_weights
from anima_core.evaluation.subject import outlying

from ..evaluation.kit import tiny_dinov2
from .kit import blurred, save, scene, scrape


def names(paths):
    return sorted(Path(path).name for path in paths)


def test_each_fault_is_listed_once_in_the_order_of_harm(anima, tmp_path):
    folder = scrape(tmp_path / "data")
    report = json.loads(anima("check", folder, "--json").out)
    assert [(fix["kind"], *names(fix["paths"]), *names(fix["kept"])) for fix in report["fixes"]] == [
        ("blank", "blank.png"),
        ("sheet", "sheet.png"),
        ("several people", "party.png"),
        ("watermark", "marked.png"),
        ("blurred", "blurred.png"),
        ("tiny", "tiny.png"),
        ("duplicates", "copy.jpg", "good0.png"),
        ("weights", "marked.png"),
        ("spellings", "copy.jpg"),
        ("videos", "clip.mp4"),
    ]
    assert "outliers" not in report and "  Blank: 1 (blank.png). Remove." in anima("check", folder).out.splitlines()[:3]


def test_without_a_kind_no_model_is_needed(tmp_path):
    script = "import sys; from anima_core.cli import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    assert not subprocess.run([sys.executable, "-c", script, "check", scrape(tmp_path / "data")]).returncode


def test_a_dataset_that_is_soft_or_small_throughout_has_no_faults(anima, tmp_path):
    for number in range(4):
        save(tmp_path / f"data/{number}.png", blurred(scene(number, (96, 96)), 2))
    assert json.loads(anima("check", tmp_path / "data", "--json").out)["fixes"] == []


@pytest.mark.parametrize("kind", ["character", "style", "concept"])
def test_outliers_are_paths_and_each_image_is_described_once(anima, tmp_path, monkeypatch, kind):
    folder = scrape(tmp_path / "data")
    command = "check", folder, "--json", "--kind", kind, "--evaluation_encoder", tiny_dinov2(tmp_path / "encoder")
    monkeypatch.setattr("anima_core.jobs.subjects.outlying", lambda vectors: [len(vectors) - 1])
    report = json.loads(anima(*command).out)
    assert report["outliers"] and all(Path(path).parent == folder for path in report["outliers"])
    monkeypatch.setattr("anima_core.jobs.subjects.Subject", None)
    assert json.loads(anima(*command).out) == report


def test_an_outlier_is_far_from_its_neighbours_and_a_second_outfit_is_not():
    noise = 0.04 * torch.randn(41, 32, generator=torch.Generator().manual_seed(0))
    centres = torch.eye(32)[[0, 1] * 20 + [2]]
    assert outlying(centres + noise) == [40]


def test_useless_images_are_left_out_and_a_group_of_copies_counts_as_one(tmp_path):
    folder = scrape(tmp_path / "data")
    save(folder / "variant.png", scene(1, shift=2))
    save(folder / "same.png", scene(2))
    dataset = scan([Source(folder, pictures=PictureSettings(skip_unusable=True, duplicates_as_one=True))])
    repeats = Counter({item.path.stem: item.repeats for item in dataset.items})
    assert repeats.keys().isdisjoint({"blank", "blurred", "tiny", "copy", "same"})
    assert repeats["good1"] == repeats["variant"] == 1 and repeats["good0"] == repeats["good2"] == repeats["good3"] == 2
    assert all(f"{name}.png" in "".join(dataset.warnings()) for name in ("blank", "blurred", "tiny", "same"))


def test_a_crop_keeps_the_subject(tmp_path):
    image = Image.new("RGB", (64, 256), "white")
    ImageDraw.Draw(image).ellipse((12, 10, 52, 50), "red")
    save(tmp_path / "a.png", image)
    shown = []
    for keeps in (True, False):
        source = Source(tmp_path, Buckets((64, 64), enabled=False), pictures=PictureSettings(crop_to_subject=keeps))
        (item,) = scan([source]).items
        shown.append(render_images(item, item.views())[0].getchannel("G").histogram()[0])
    assert shown == [image.getchannel("G").histogram()[0], 0]


@pytest.mark.parametrize(
    ("written", "plain"),
    [
        (r"(1girl:0.987), (solo:0.91), (poster \(object\):0.71)", "1girl, solo, poster (object)"),
        ("((hat)), [scarf], {{smile}}, (a b)1.2, 1.5::sky::, sun:0.8", "hat, scarf, smile, a b, sky, sun"),
        ("(red hair, blue eyes:1.2), (saber (fate):1.1)", "red hair, blue eyes, saber (fate)"),
        ("A girl with (red hair:1.3) sits.", "A girl with red hair sits."),
        ("[trigger], saber (fate), :), >:(, (o)_(o), {a|b}, re:zero, 16:9, (16:9) frame", None),
    ],
)
def test_weights_and_emphasis_are_told_from_literal_brackets(written, plain):
    assert without_weights(written) == (plain or written)
    assert CaptionSettings(strip_weights=True).plain_text(written) == (plain or written)


def test_a_tag_is_counted_found_and_edited_whatever_its_weight():
    wording = CaptionSettings()
    caption = "(solo:0.91), (hat, scarf:1.1), saber (fate)"
    assert tags.tags_of(caption, wording) == wording.caption_tags(caption) == ["solo", "hat", "scarf", "saber (fate)"]
    assert tags.without_tags(caption, ["solo", "hat"], wording) == "(scarf:1.1), saber (fate)"
    assert tags.renamed(caption, "solo", "duo", wording).startswith("(duo:0.91), ")
    assert tags.with_tags(caption, ["solo"], wording) == tags.without_tags(caption, ["fate"], wording) == caption


@pytest.mark.parametrize(("caption", "result"), [("She is looking up.", "She is looking up"), ("c.c.", "c.c.")])
def test_a_tag_follows_a_sentence_without_its_full_stop(caption, result):
    assert tags.with_tags(caption, ["outdoors"], CaptionSettings()) == f"{result}, outdoors"


@pytest.mark.parametrize(
    ("group", "members"),
    [
        ("hair", "Long_Hair, blunt bangs, twintails, hair between eyes, ahoge"),
        ("eyes", "blue eyes, heterochromia"),
        ("body", "cat ears, mole under eye, dark skin, horns"),
        ("clothes", "pleated skirt, hair ribbon, hair ornament, thighhighs, arm warmers"),
        ("pose", "looking at viewer, sitting, arms up, from behind, holding hair"),
        ("expression", "closed eyes, smile, :d"),
        ("place", "outdoors, white background, blue sky"),
        ("watermark", "watermark, artist name, twitter_username"),
        ("text", "english text, speech bubble"),
        ("several people", "3girls, 6+boys, multiple_girls"),
        ("", "1girl, solo, a girl with long hair, chair person, no text, texture"),
    ],
)
def test_tags_fall_into_groups(group, members):
    assert {tag: group_of(tag) for tag in members.split(", ")} == dict.fromkeys(members.split(", "), group)


def test_only_features_that_most_captions_have_are_constant_and_are_dropped_in_any_spelling():
    captions = [["1girl", "blue_eyes", "smile", "dress", "ponytail" if n % 2 else "braid"] for n in range(5)]
    assert constant_features([*captions, ["closed eyes"]]) == ["blue eyes"]
    wording = CaptionSettings("zuno", drop_tags="blue eyes")
    assert wording.plain_text("1girl, (Blue_Eyes:0.9), blue eyeshadow") == "zuno, 1girl, blue eyeshadow"


def test_an_empty_caption_file_gets_its_own_advice(tmp_path):
    save(tmp_path / "a.png", scene(0), "")
    report = scan([Source(tmp_path)]).report()
    assert "file is empty" in report and "anima caption" not in report
