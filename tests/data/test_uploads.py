"""Files from a browser stay in their folder, within limits, and overwrite nothing."""

import io
import random
import shutil
import stat
import zipfile

import pytest

from anima_core.base.errors import AnimaError
from anima_core.base.files import atomic
from anima_core.data.intake import uploads
from anima_core.data.intake.archive import Incoming
from anima_core.data.intake.image_sets import ImageSets
from anima_core.data.intake.uploads import Drop, store_uploads


def zipped(files, method=zipfile.ZIP_DEFLATED):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "input/set"


@pytest.fixture
def upload(folder):
    def upload(files, most=10_000, drop=None):
        given = [Incoming(name, len(data), lambda data=data: io.BytesIO(data)) for name, data in files.items()]
        return store_uploads(folder, given, most, drop)

    return upload


@pytest.fixture
def drop(upload, folder, tmp_path):
    """Uploads with the folder's record, as the host does."""

    def drop(title, files, **more):
        sets = ImageSets.load(tmp_path / "sets.json", folder)
        receipt = upload(files, drop=Drop(title, title, sets, **more))
        sets.save(tmp_path / "sets.json")
        return receipt

    return drop


def key(receipt, title):
    (choice,) = (choice for choice in receipt.choices if choice.title == title)
    return choice.key


def stored(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_datasets_files_are_stored_and_others_are_named(upload, folder):
    wanted = {"猫 1.PNG": b"p", "猫 1.txt": b"c", "more/2.jpg": b"q", "meta.jsonl": b"{}"}
    receipt = upload(wanted | {"run.py": b"x", "a.safetensors": b"x", ".DS_Store": b"x", "__MACOSX/._1.png": b"x"})
    assert stored(folder) == wanted and (receipt.pictures, receipt.others) == (2, 2)
    assert list(receipt.left_out.values()) == [["run.py", "a.safetensors"]]


@pytest.mark.parametrize("as_zip", [False, True])
def test_no_name_leaves_the_folder(upload, folder, tmp_path, as_zip):
    names = [
        "../a.png",
        "x/../../b.png",
        "..\\c.png",
        f"{tmp_path}/d.png",
        "C:/e.png",
        "nul.png",
        "x /h.png",
    ]
    files = dict.fromkeys([*names, "ok.png"], b"x")
    receipt = upload({"a.zip": zipped(files)} if as_zip else files)
    assert stored(tmp_path) == {"input/set/ok.png": b"x"}
    assert sum(map(len, receipt.left_out.values())) == len(names)


def test_links_are_neither_followed_nor_made(upload, folder, tmp_path):
    (tmp_path / "outside").mkdir()
    folder.mkdir(parents=True)
    try:
        (folder / "out").symlink_to(tmp_path / "outside", target_is_directory=True)
        (folder / "dangling.png").symlink_to(tmp_path / "outside/new.png")
    except OSError:
        pytest.skip("this account may not make links")
    link = zipfile.ZipInfo("link.png")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    receipt = upload({"out/a.png": b"x", "dangling.png": b"x", "a.zip": zipped({link: "../../outside"})})
    assert stored(tmp_path) == {"input/set/dangling_2.png": b"x"} and receipt.pictures == 1
    assert len(list(folder.iterdir())) == 3


def test_nothing_is_overwritten_and_a_taken_name_gets_a_number(upload, folder):
    first = {"1.png": b"old", "2.png": b"same", "3.png": b"p", "3.txt": b"edited since", "4.jpg": b"j", "4.txt": b"j"}
    upload(first)
    taken = {"1.txt": b"new", "1.png.caption": b"new", "1-masklabel.png": b"m", "1.PNG": b"new"}
    taken |= {"4.png": b"p", "4.txt": b"p"}
    second = taken | {"2.png": b"same", "2.txt": b"added", "3.png": b"p", "3.txt": b"as it was"}
    receipt = upload(second)
    expected = first | {"2.txt": b"added"} | {f"{name[0]}_2{name[1:]}": data for name, data in taken.items()}
    assert stored(folder) == expected and receipt.known == 2
    assert list(receipt.left_out.values()) == [["3.txt"]] and receipt.renamed == {
        "1.PNG": "1_2.PNG",
        "4.png": "4_2.png",
    }
    assert upload(second).known == len(second) - 1 and stored(folder) == expected


def test_second_captions_are_renamed_with_their_image(upload, folder):
    first = {"a.png": b"1", "a_nl.txt": b"1", "a.json": b"1", "b_old.png": b"b", "b_old.txt": b"b"}
    assert not upload(first).lone_captions and not upload({"a_tags.txt": b"later"}).lone_captions
    receipt = upload({"a_nl.txt": b"2", "a.png": b"2", "a.json": b"2", "gone_nl.txt": b"x"})
    added = {"a_2.png": b"2", "a_2_nl.txt": b"2", "a_2.json": b"2", "a_tags.txt": b"later", "gone_nl.txt": b"x"}
    assert stored(folder) == first | added and receipt.lone_captions == ["gone_nl.txt"]


@pytest.mark.parametrize("seed", range(5))
def test_each_picture_keeps_its_caption_whatever_is_dropped_in_turn(upload, folder, seed):
    rng, sent = random.Random(seed), set()

    def some_folder():
        files = {}
        for stem in rng.sample(["1", "1_2", "A", "a b", "more/1"], 3):
            sent.add(content := rng.choice("bcdefg").encode())
            files[rng.choice([stem, stem.lower()]) + rng.choice([".png", ".jpg", ".mp4"])] = content
            files[f"{stem}.txt"] = content
        return files

    for _ in range(6):
        receipt = upload(
            rng.choice([{}, some_folder()]) | {"a.zip": zipped(some_folder()), "b.zip": zipped(some_folder())}
        )
        assert not receipt.left_out and not receipt.lone_captions
    found = {name.lower(): data for name, data in stored(folder).items()}
    assert set(found.values()) == sent
    assert all(found[name[:-3] + "txt"] == data for name, data in found.items())


def test_images_of_one_name_in_one_drop_get_a_name_each(upload, folder):
    files = {"1.jpg": b"j", "1.png": b"p", "2.jpg": b"j", "2.png": b"p", "2.txt": b"both", "2.png.tags": b"p"}
    receipt = upload(files)
    assert receipt.renamed == {"1.png": "1_2.png", "2.png": "2_2.png"} and receipt.copied == ["2.txt"]
    expected = {"1.jpg": b"j", "1_2.png": b"p", "2.jpg": b"j", "2.txt": b"both"}
    expected |= {"2_2.png": b"p", "2_2.txt": b"both", "2_2.png.tags": b"p"}
    assert stored(folder) == expected and upload(files).known == len(expected)


def test_images_that_a_list_names_keep_their_names_or_the_list_is_left_out(drop, folder):
    listed = {"1.jpg": b"j", "1.png": b"p", "meta.jsonl": b"{}"}
    assert not drop("first", listed).left_out and stored(folder) == listed
    assert list(drop("second", {"1.jpg": b"other", "more.jsonl": b"{}"}).left_out.values()) == [["more.jsonl"]]
    assert list(drop("later", {"more.jsonl": b"{}"}).left_out.values()) == [["more.jsonl"]]


@pytest.mark.parametrize("title", "abc")
def test_later_captions_go_to_the_set_that_is_chosen(drop, folder, title):
    sets = {"a": ("00", "01"), "b": ("00", "02"), "c": ("00", "01", "02", "03")}
    for name, stems in sets.items():
        drop(name, {f"{stem}.jpg": f"{name}{stem}".encode() for stem in stems})
    endings = (".txt", "_nl.txt", ".json", ".jpg.tags", "-masklabel.png")
    later = {stem + ending: f"{title}{stem}".encode() for stem in sets[title] for ending in endings}
    images, asked = stored(folder), drop("captions", {"captions.zip": zipped(later)})
    assert stored(folder) == images and [choice.title for choice in asked.choices] == list(sets)
    receipt = drop("captions", later, choice=key(asked, title))
    assert not (receipt.left_out or receipt.lone_captions or receipt.choices)
    own = {name[:-4] + e: data for name, data in images.items() if data.startswith(title.encode()) for e in endings}
    assert stored(folder) == images | own


def test_later_captions_never_go_to_an_image_of_another_set(drop, folder):
    drop("a", {"0.jpg": b"a", "1.jpg": b"a", "2.jpg": b"a"})
    drop("b", {"0.jpg": b"b", "1.jpg": b"b"})
    (folder / "1_2.jpg").unlink()
    images, later = stored(folder), {"0.txt": b"b", "1.txt": b"b", "2.txt": b"b"}
    assert drop("later", {"1.txt": b"b"}).choices
    assert len(drop("later", later, choice="none").left_out["no image was chosen for it"]) == 3
    receipt = drop("later", later, choice=key(drop("later", later), "b"))
    assert stored(folder) == images | {"0_2.txt": b"b"} and list(receipt.left_out.values()) == [["1.txt"], ["2.txt"]]


def test_a_caption_that_can_mean_only_one_image_follows_it_unasked(drop, folder):
    drop("pair", {"1.jpg": b"j", "1.png": b"p", "2.png": b"p"})
    receipt = drop("later", {"1.png.txt": b"p", "2.txt": b"p", "1_2.tags": b"p"})
    assert receipt.followed == {"1.png.txt": "1_2.png.txt"} and receipt.others == 3 and not receipt.lone_captions
    assert [choice.image for choice in drop("later", {"1.txt": b"?"}).choices] == ["1.jpg", "1_2.png"]


@pytest.mark.parametrize(("second", "caption"), [("1_2.jpg", "1_2.txt"), ("1.png", "1.png.txt")])
def test_it_asks_in_a_folder_that_has_no_record_too(drop, folder, second, caption):
    folder.mkdir(parents=True)
    images = {"1.jpg": b"first", second: b"second"}
    for name, data in images.items():
        (folder / name).write_bytes(data)
    choices = {choice.image: choice.key for choice in drop("later", {"1.txt": b"c"}).choices}
    drop("later", {"1.txt": b"c"}, choice=choices[second])
    assert choices.keys() == images.keys() and stored(folder) == images | {caption: b"c"}


def test_a_renamed_image_takes_no_caption_that_another_has_left(upload):
    upload({"1.png": b"first", "1_2.txt": b"left"})
    assert upload({"1.png": b"second"}).renamed == {"1.png": "1_3.png"}


def test_one_drop_with_two_files_of_one_name_is_not_guessed_at(folder):
    files = [("1.jpg", b"a"), ("1.txt", b"a"), ("1.png", b"b"), ("1.txt", b"b"), ("2.png", b"c")]
    receipt = store_uploads(folder, [Incoming(n, 1, lambda d=d: io.BytesIO(d)) for n, d in files], 100)
    assert stored(folder) == {"2.png": b"c"} and [len(names) for names in receipt.left_out.values()] == [4]


def test_a_caption_without_a_picture_is_named_and_waits_for_it(upload, folder):
    assert upload({"1.txt": b"c", "2.txt": b"d", "2.png": b"p"}).lone_captions == ["1.txt"]
    assert not upload({"1.png": b"p"}).renamed and not upload({"1.caption": b"c"}).lone_captions


def test_a_damaged_zip_or_one_inside_a_folder_is_skipped_and_named(upload, folder):
    whole = zipped({"9.png": "z"})
    receipt = upload({"old/backup.zip": whole, "cut.zip": whole[:-30], "1.png": b"p"})
    assert stored(folder) == {"1.png": b"p"} and list(receipt.left_out.values()) == [["cut.zip"], ["old/backup.zip"]]


def test_a_file_that_appears_during_the_write_is_kept(tmp_path):
    with pytest.raises(AnimaError, match="exists"), atomic(tmp_path / "a.png", overwrite=False) as file:
        file.write(b"late")
        (tmp_path / "a.png").write_bytes(b"first")
    assert stored(tmp_path) == {"a.png": b"first"}


@pytest.mark.parametrize(
    ("top", "kept"), [("my set/", ""), ("10_cat/", "10_cat/"), ("img/10_cat/", "10_cat/"), ("./", "")]
)
def test_a_zip_of_one_folder_is_its_content_but_repeats_are_kept(upload, folder, top, kept):
    upload({"a.ZIP": zipped({top: "", f"{top}1.png": "p", f"{top}1.txt": "c", "__MACOSX/._1.png": "x"})})
    assert set(stored(folder)) == {f"{kept}1.png", f"{kept}1.txt"}


@pytest.mark.parametrize("encoding", ["utf-8", "cp932"])
def test_names_in_a_zip_that_does_not_say_their_encoding(upload, folder, encoding):
    raw = "ソファの写真".encode(encoding)
    upload({"a.zip": zipped({"Z" * len(raw) + ".png": "p"}).replace(b"Z" * len(raw), raw)})
    assert set(stored(folder)) == {"ソファの写真.png"}


def test_limits(upload, folder, monkeypatch):
    assert list(upload({"big.png": bytes(101), "big.txt": b"c"}, most=100).left_out.values()) == [
        ["big.png"],
        ["big.txt"],
    ]
    with pytest.raises(AnimaError, match="unpacks to 1 MB"):
        upload({"a.zip": zipped({f"{n}.png": bytes(10_000) for n in range(101)})})
    monkeypatch.setattr(uploads, "MAX_FILES", 2)
    with pytest.raises(AnimaError, match="holds 3 files"):
        upload({"a.zip": zipped(dict.fromkeys(("1.png", "2.png", "3.png"), "p"))})
    usage = shutil.disk_usage(folder.anchor)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(AnimaError, match="Make room"):
        upload({"1.png": b"p"})
    assert not folder.exists()


def test_a_zip_that_understates_a_size_stores_nothing_of_that_file(upload, folder):
    data = zipped({"1.png": bytes(1_000_000), "2.png": "p"}).replace((1_000_000).to_bytes(4, "little"), b"\5\0\0\0")
    assert upload({"a.zip": data}).left_out == {"damaged in the zip": ["1.png"]} and stored(folder) == {"2.png": b"p"}


def test_zips_that_cannot_be_read_say_why(upload, folder):
    whole = zipped({"1.png": "p"})
    locked = bytearray(whole)
    locked[whole.index(b"PK\1\2") + 8] |= 1
    cases = {
        "not a whole zip": whole[:-30],
        "password": bytes(locked),
        "Deflate": zipped({"1.png": "p"}, zipfile.ZIP_BZIP2),
    }
    for message, data in cases.items():
        with pytest.raises(AnimaError, match=message):
            upload({"a.zip": data})
    assert not folder.exists()
