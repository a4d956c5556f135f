import json
import shutil
import subprocess
import sys

import pytest
from PIL import Image

from anima_core.data.media.buckets import Buckets
from anima_core.data.media.views import PictureSettings
from anima_core.data.sources.dataset import Source
from anima_core.data.sources.report import estimated_cache_bytes
from anima_core.data.sources.scan import scan
from anima_core.data.sources.sheet import chosen, contact_sheet, sheet_key

from ..helpers import ROOT, put


def test_the_report_has_every_part(anima, tmp_path):
    put(tmp_path / "set/3_cat/a.png", (256, 256), "cat, red")
    put(tmp_path / "set/3_cat/small.png", (64, 64), "cat, blue, cat")
    put(tmp_path / "set/wide.png", (512, 256))
    put(tmp_path / "set/tiny.png", (8, 8))
    shutil.copy(tmp_path / "set/3_cat/a.png", tmp_path / "set/3_cat/copy.png")
    (tmp_path / "set.toml").write_text("[[datasets]]\nenable_bucket = false\n[[datasets.subsets]]\nimage_dir = 'set'")
    report = anima("check", "set.toml", "--resolution", 128).out
    for line in (
        "4 images, 10 per epoch with repeats.",
        "1 x no caption, so it is trained with no text (wide.png)",
        "1 x skipped: a side is under 32 pixels (tiny.png)",
        "(3_cat/copy.png = 3_cat/a.png)",
        "Steps per epoch: 10 at batch size 1, 5 at 2, 3 at 4, 2 at 8.",
        "The cache will take about",
        "3_cat: 3 items, 9 per epoch",
        "Buckets: 128x128: 4",
        "Crop loss: 12.5% on average, 50.0% at most.",
        "Cropped by over 20%: 1 (wide.png 50%)",
        "1 (3_cat/small.png 2.0x)",
        "Commonest tags: cat (3), red (1), blue (1)",
    ):
        assert line in report
    assert "Steps per epoch: 4 at batch size 3." in anima("check", "set.toml", "--batch-size", 3).out
    assert any("a.png" in problem["message"] for problem in json.loads(anima("check", "set", "--json").out)["problems"])


def test_a_run_file_is_checked_with_its_own_settings(anima, run_file):
    report = anima(
        "check", run_file("train_batch_size = 2\ngradient_accumulation_steps = 2\nextra_resolutions = [32]")
    ).out
    assert "4 images as 8 items" in report and "Steps per epoch: 2 at batch size 2, with 2 batches" in report


def test_the_report_stays_short_and_its_estimate_is_near(cache_of, tmp_path):
    for number in range(40):
        put(tmp_path / f"set/{number}/a.png", (256 + 16 * number, 256)).with_suffix(".txt").write_bytes(b"\1")
    put(tmp_path / "set/a.png", (600, 256))
    data = cache_of(tmp_path / "set", buckets=Buckets((256, 256)), pictures=PictureSettings(flip=True))
    assert estimated_cache_bytes(data.dataset.items) == pytest.approx(data.disk_bytes, rel=0.05)
    assert len(data.dataset.report().splitlines()) < 35 and "more kinds of problem" in data.dataset.report()


def test_the_sheet_shows_the_crop_and_the_caption(tmp_path):
    picture = Image.new("RGB", (300, 100), "blue")
    picture.paste("red", (90, 0, 210, 100))
    picture.save(tmp_path / "a.png")

    def checked(caption):
        (tmp_path / "a.txt").write_text(caption, encoding="utf-8")
        return scan([Source(tmp_path, Buckets((64, 64), enabled=False))])

    first, second = checked("one"), checked("初音ミク 🌸\n" + "long " * 200 + "x" * 300)
    colours = {colour for _, colour in contact_sheet(first).getcolors(1 << 20)}
    assert (255, 0, 0) in colours and (0, 0, 255) not in colours
    assert contact_sheet(first) != contact_sheet(second) and sheet_key(first) != sheet_key(second)


def test_a_large_dataset_is_sampled_with_its_worst_crop(anima, tmp_path):
    for number in range(30):
        put(tmp_path / f"set/{number:02}.png", (64 + 100 * (number == 17), 64))
    items = scan([Source(tmp_path / "set", Buckets((64, 64), enabled=False))]).items
    assert len(chosen(items, 7)) == 7 and items[17] in chosen(items, 7) and chosen(items, 48) == list(items)
    anima("check", "set", "--resolution", 64, "--sheet", "sheet.png", "--sheet-pictures", 7)
    assert Image.open("sheet.png").width > 1000


def test_a_check_does_not_wait_for_pytorch(pictures):
    command = [sys.executable, "-X", "importtime", "-m", "anima_core", "check", pictures]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert "4 images" in done.stdout and "torch" not in done.stderr
