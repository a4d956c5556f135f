"""Folders and captions as people keep them."""

import json
import os
import subprocess
import sys

import pytest

from anima_core.base.errors import AnimaError
from anima_core.data.media.buckets import Buckets
from anima_core.data.sources.captions import CaptionSettings
from anima_core.data.sources.dataset import Source
from anima_core.data.sources.scan import scan

from ..helpers import ROOT, put


def captions_of(dataset, root):
    return {item.path.relative_to(root).as_posix(): item.caption for item in dataset.items}


def link(path, target):
    try:
        path.symlink_to(target, target_is_directory=True)
    except OSError:
        pytest.skip("this account may not make links")


def test_names_and_captions_as_people_keep_them(tmp_path):
    put(tmp_path / "初音 🌸/a.PNG", caption="one \r\ntwo \n")
    put(tmp_path / "b/a.png", caption="shared")
    put(tmp_path / "b/a.jpg")
    put(tmp_path / "c.v2.webp")
    (tmp_path / "C.V2.Caption").write_text("other\xa0extension", encoding="utf-8")
    put(tmp_path / "caf\xe9.png")
    (tmp_path / "cafe\u0301.png.tags").write_text("from a Mac", encoding="utf-8")
    dataset = scan([Source(tmp_path)])
    assert [item.caption for item in dataset.items] == ["other extension", "from a Mac", "shared", "shared", "one\ntwo"]
    assert [problem.path.name for problem in dataset.problems if "shares" in problem.message] == ["a.jpg", "a.png"]
    assert len(dataset.problems) == 2


def test_files_that_other_programs_leave_are_ignored(pictures):
    for name in (".thumbnails/x.png", "__MACOSX/0.png", "@eaDir/0.png/SYNO.jpg", "_controls/0.depth.jpg"):
        put(pictures / name)
    (pictures / "_latent_cache").mkdir()
    clutter = "Thumbs.db desktop.ini ._0.png .DS_Store 0_0064x0064_anima.npz 0.npz 0.json 0.psd 0.txt.bak 0.png.xmp"
    for name in (*clutter.split(), ".aitk_size.json", "metadata_cache.json", "_latent_cache/0_x.safetensors"):
        (pictures / name).write_bytes(b"\0")
    dataset = scan([Source(pictures)])
    assert (len(dataset.items), dataset.problems) == (4, ())


@pytest.mark.parametrize(
    ("text", "encoding", "guess"),
    [
        *(("1girl, café, 初音ミク\nsecond", name, None) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")),
        ("1girl, café, naïve – “quoted”\nsecond", "cp1252", "cp1252"),
        ("1girl, 初音ミク, 青い髪の少女\nsecond", "cp932", "cp932"),
        ("1girl, 蓝色头发的女孩\nsecond", "gbk", "gbk"),
    ],
)
def test_captions_in_any_encoding(tmp_path, text, encoding, guess):
    put(tmp_path / "a.png").with_suffix(".txt").write_bytes((text + "\n").replace("\n", "\r\n").encode(encoding))
    dataset = scan([Source(tmp_path)])
    assert dataset.items[0].caption == text and bool(dataset.problems) == bool(guess)
    assert not guess or all(part in dataset.warnings()[0] for part in ("a.txt", guess, "caption_encoding"))


def test_a_setting_overrides_the_guess_and_leaves_unicode_alone(tmp_path):
    for name, encoding in (("a", "cp1251"), ("b", "utf-8")):
        put(tmp_path / f"{name}.png").with_suffix(".txt").write_bytes("девушка".encode(encoding))
    dataset = scan([Source(tmp_path, caption_encoding="cp1251")])
    assert [item.caption for item in dataset.items] == ["девушка"] * 2 and not dataset.problems
    with pytest.raises(AnimaError, match="'klingon' is not a text encoding"):
        Source(tmp_path, caption_encoding="klingon")


def test_all_lines_are_kept_and_shown_unless_wildcards_pick_one(tmp_path):
    put(tmp_path / "a.png", caption="tags, here\nA sentence.")
    whole, picked = (scan([Source(tmp_path, captions=CaptionSettings(wildcards=on))]) for on in (False, True))
    assert whole.items[0].texts() == ("tags, here\nA sentence.",) and "tags, here\n    A sentence." in whole.report()
    assert picked.items[0].texts() == ("tags, here", "A sentence.") and "(2 of 2): A sentence." in picked.report()


def test_missing_captions_come_first_with_a_hint(tmp_path):
    put(tmp_path / "a.png").with_suffix(".florence").write_text("found")
    put(tmp_path / "b.png").with_suffix(".json").write_text('{"caption": "in json"}')
    put(tmp_path / "0.png", (8, 8))
    first = scan([Source(tmp_path)]).report().splitlines()[1]
    assert first.startswith("Warning: 1 x no caption") and ".florence files are captions" in first
    assert captions_of(scan([Source(tmp_path, caption_extension="florence")]), tmp_path)["a.png"] == "found"
    assert captions_of(scan([Source(tmp_path, caption_extension=".json")]), tmp_path)["b.png"] == "in json"


def test_ai_toolkits_trigger_mark_without_a_trigger_is_pointed_out(tmp_path):
    put(tmp_path / "a.png", caption="[trigger] on a beach")
    assert "no trigger word" in scan([Source(tmp_path)]).warnings()[0]
    assert not scan([Source(tmp_path, captions=CaptionSettings("sks"))]).problems


def test_dreambooth_folders_give_repeats_and_a_caption(tmp_path):
    for name in ("10_sks dog/a.png", "10_sks dog/deeper/b.png", "0_off/c.png", "2024_05_01/d.png"):
        put(tmp_path / name)
    put(tmp_path / "3_cat/e.png", caption="own")
    items = scan([Source(tmp_path, repeats=2)]).items
    assert [(i.path.stem, i.repeats, i.caption) for i in items] == [
        ("a", 20, "sks dog"),
        ("b", 20, "sks dog"),
        ("d", 2, ""),
        ("e", 6, "own"),
    ]


@pytest.mark.parametrize(
    ("names", "repeats", "warned"),
    [
        ("10_sks dog,100_ohwx,1_girl,2_2b,5_1girl,10_march 7th,150_me", [10, 100, 1, 2, 5, 10, 150], ""),
        ("1_cat,2_dog", [1, 2], ""),
        ("100_PANA,101_FUJI,102_0512,103___05,00_best,10_sks", [1, 1, 1, 1, 1, 10], ""),
        ("24_05_01,25_12_2023 beach,12_March_2024", [1, 1, 1], ""),
        ("00_best,01_good,10_1990s style", [1, 1, 10], ""),
        (",".join(f"{n:02}_x" for n in range(1, 11)), [1] * 10, ",".join(f"{n:02}_x" for n in range(2, 11))),
        ("001_face,002_body", [1, 1], "002_body"),
        ("05_cat,10_dog", [5, 10], "05_cat"),
        ("010_a,020_b,100_c", [10, 20, 100], "all"),
        ("1_face,2_body,3_hands", [1, 2, 3], "2_body,3_hands"),
        ("100_OHWX,110_fuji,12_march,12_25,512_crops", [100, 110, 12, 12, 512], "all"),
        ("23_trip,24_trip", [23, 24], "all"),
    ],
)
def test_a_cameras_a_dates_or_an_orderings_number_gives_no_repeats_or_a_warning(tmp_path, names, repeats, warned):
    for name in names.split(","):
        put(tmp_path / name / "a.png", caption="x")
    dataset = scan([Source(tmp_path)])
    got = {item.path.parent.name: item.repeats for item in dataset.items}
    assert got == dict(zip(names.split(","), repeats, strict=True))
    assert {p.path.name for p in dataset.problems} == set((names if warned == "all" else warned).split(",")) - {""}
    for name, message in ((p.path.name, p.message) for p in dataset.problems):
        assert (f"{name} gives {got[name]} repeats" if got[name] > 1 else "no repeats") in message


@pytest.mark.parametrize(("count", "want"), [(1, [6]), (4, [1, 2, 1, 2]), (9, [1] * 6)])
def test_regularisation_pictures_are_shown_as_often_as_the_others(tmp_path, count, want):
    for name in ("img/3_sks dog/a.png", "img/3_sks dog/b.png", *(f"reg/1_dog/{n}.png" for n in range(count))):
        put(tmp_path / name)
    sources = [
        Source(tmp_path / name, Buckets((side, side)), captions=CaptionSettings("ohwx"), is_reg=name == "reg")
        for name in ("reg", "img")
        for side in (64, 128)
    ]
    dataset = scan(sources)
    assert [item.repeats for item in dataset.items if item.source.is_reg] == want * 2
    assert {item.texts() for item in dataset.items} == {("dog",), ("ohwx, sks dog",)}
    assert ("3 x not needed" in dataset.report()) == (count == 9)


def test_a_folder_that_another_source_names_is_not_taken_twice(tmp_path):
    for name in ("a.png", "inner/b.png", "other/c.png"):
        put(tmp_path / name)
    items = scan([Source(tmp_path), Source(tmp_path / "inner", repeats=5)]).items
    assert [(item.path.stem, item.repeats) for item in items] == [("a", 1), ("c", 1), ("b", 5)]
    assert len(scan([Source(tmp_path, subfolders=False)]).items) == 1


def test_link_loops_end_and_links_count_once(tmp_path):
    root = put(tmp_path / "set/inner/a.png", caption="x").parents[1]
    put(tmp_path / "elsewhere/b.png", caption="x")
    put(tmp_path / "unrelated.png")
    for name, target in {
        "inner/up": root,
        "inner/top": tmp_path,
        "self": root / "self",
        "again": root / "inner",
    }.items():
        link(root / name, target)
    link(root / "more", tmp_path / "elsewhere")
    link(root / "gone.png", tmp_path / "absent.png")
    dataset = scan([Source(root)])
    assert sorted(item.path.name for item in dataset.items) == ["a.png", "b.png"]
    assert [problem.path.name for problem in dataset.problems] == ["gone.png"]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="no pipes in folders")
def test_a_pipe_is_not_waited_for(pictures):
    os.mkfifo(pictures / "pipe.png")
    os.mkfifo(put(pictures / "a.png").with_suffix(".txt"))
    dataset = scan([Source(pictures)])
    assert len(dataset.items) == 4 and all("not a plain file" in problem.message for problem in dataset.problems)


def test_limits(tmp_path):
    put(tmp_path.joinpath("deep", *"x" * 32, "a.png"), caption="word " * 20_000)
    assert len(scan([Source(tmp_path / "deep")]).items) == 1
    with pytest.raises(AnimaError, match="more than 32 levels deep"):
        scan([Source(tmp_path)])
    with pytest.raises(AnimaError, match="limit is 50,000,000"):
        scan([Source(tmp_path / "deep", repeats=10**12)])
    put(tmp_path / "long/a.png", caption="word " * 20_001)
    with pytest.raises(AnimaError, match=r"a\.txt is too large: the limit for such a file is 100 KB"):
        scan([Source(tmp_path / "long")]).require_items()


def test_a_missing_or_empty_folder_is_an_error(tmp_path):
    with pytest.raises(AnimaError, match="does not exist"):
        scan([Source(tmp_path / "absent")])
    with pytest.raises(AnimaError, match="no image to train on"):
        scan([Source(tmp_path)]).require_items()


def test_a_quoted_japanese_path_in_a_locale_that_is_not_utf_8(tmp_path):
    picture = put(tmp_path / "初音 🌸/2_青い髪/ミク.png")
    (tmp_path / "set.toml").write_text("[[datasets]]\n[[datasets.subsets]]\nimage_dir = '初音 🌸'", encoding="utf-8")
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}

    def check(*arguments):
        command = [sys.executable, "-m", "anima_core", "check", *arguments]
        return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, check=True).stdout

    assert b"1 images" in check(f'"{tmp_path / "初音 🌸"}"', "--sheet", tmp_path / "sheet.png")
    (item,) = json.loads(check(tmp_path / "set.toml", "--json"))["items"]
    assert (item["path"], item["caption"]) == (str(picture), "青い髪")
