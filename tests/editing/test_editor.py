import io
import json
import random
import shutil
import stat

import pytest
from PIL import Image

from anima_core.base.errors import AnimaError
from anima_core.data.editing import history
from anima_core.data.editing.history import HISTORY, Conflict
from anima_core.data.media.buckets import Buckets
from anima_core.data.media.clips import ClipSettings
from anima_core.data.media.rendering import render_images
from anima_core.data.media.views import PictureSettings, View
from anima_core.data.sources.captions import CaptionSettings
from anima_core.data.sources.dataset import Source
from anima_core.data.sources.scan import scan
from anima_core.jobs.editing import DatasetEditor

from ..helpers import put
from ..kills import restore, states_during
from ..kills import visible as files
from ..videos import moving_square, write_video


@pytest.fixture
def folder(tmp_path):
    for name, caption in {"a.png": "red, hat", "b.png": "hat", "inner/c.png": None}.items():
        put(tmp_path / "data" / name, caption=caption)
    (tmp_path / "data/b.txt").write_text("hat, 初音\r\n", encoding="utf-16")
    return tmp_path / "data"


def opened(*folders, **options):
    """A new editor is like one after a restart."""
    sources = [Source(one, Buckets((64, 64), enabled=False), captions=CaptionSettings("zork")) for one in folders]
    editor = DatasetEditor(sources, lambda text: len(text.split()), **options)
    editor.load()
    return editor


def seen(editor, *names):
    return {entry.id: entry.version for entry in editor.entries.values() if entry.name in names or not names}


def test_a_row_shows_what_will_train_and_only_changes_are_sent_again(folder):
    put(folder / "wide.png", (128, 64), "x " * 600)
    Image.open(folder / "a.png").resize((48, 48)).save(folder / "copy.jpg", quality=95)
    (folder / "broken.png").write_text("no image")
    editor = opened(folder)
    rows = {row["name"]: row for row in editor.news()["rows"]}
    assert (rows["b.png"]["caption"], rows["b.png"]["trained"], rows["b.png"]["tokens"]) == (
        "hat, 初音",
        "zork, hat, 初音",
        3,
    )
    assert rows["wide.png"]["crops"] == [[0.25, 0, 0.5, 1]] and len(rows["wide.png"]["warnings"]) == 2
    assert rows["a.png"]["group"] == rows["copy.jpg"]["group"] != rows["b.png"]["group"]
    assert "skipped: not an image" in rows["broken.png"]["warnings"][-1]
    assert rows["inner/c.png"]["warnings"][0].startswith("no caption")
    editor.set_caption(seen(editor, "inner/c.png"), " new\r\n")
    editor.remove(seen(editor, "copy.jpg", "broken.png"))
    news = editor.news()
    assert [(row["name"], row["warnings"]) for row in news["rows"]] == [("a.png", []), ("inner/c.png", [])]
    assert len(news["order"]) == 4 and news["undo"] == "removing 2 images"


def test_any_edits_are_undone_and_redone_byte_for_byte_after_restarts(folder, tmp_path):
    put(tmp_path / "other/a.png", caption="hat")
    put(tmp_path / "other/a-masklabel.png")
    rng, folders = random.Random(0), (folder, tmp_path / "other")
    editor, states = opened(*folders), [list(map(files, folders))]
    edits = [
        lambda some: editor.set_caption(some, f"text {rng.random()}"),
        lambda some: editor.add_tags(some, "one, hat", rng.random() < 0.5),
        lambda some: editor.remove_tags(some, ["hat"]),
        lambda some: editor.rename_tag(some, "one", "two"),
        editor.delete_captions,
    ]
    for edit in [*rng.choices(edits, k=12), editor.remove, *edits, editor.remove]:
        edit(dict(rng.sample(list(seen(editor).items()), 2)))
        if (now := list(map(files, folders))) != states[-1]:
            states.append(now)
    assert len(states) > 10 and states[-1] == [{}, {}]
    for undo, wanted in ((True, states[-2::-1]), (False, states[1:])):
        for state in wanted:
            opened(*folders).step(undo, force=False)
            assert list(map(files, folders)) == state


def test_a_file_that_changed_on_disk_is_asked_about_and_never_lost(folder):
    editor = opened(folder)
    stale = seen(editor)
    (folder / "a.txt").write_text("theirs")
    before = files(folder)
    with pytest.raises(Conflict, match=r"a\.txt changed on disk"):
        editor.add_tags(stale, "new", False)
    assert files(folder) == before
    editor.add_tags(seen(editor), "new", False)
    assert (folder / "a.txt").read_text() == "theirs, new\n"
    (folder / "b.txt").write_text("later")
    with pytest.raises(Conflict, match=r"b\.txt"):
        editor.step(undo=True, force=False)
    editor.step(undo=True, force=True)
    assert files(folder) == before and [path.read_text() for path in folder.glob(".trash/**/b.txt")] == ["later"]
    put(folder / "a.png", (65, 65))
    with pytest.raises(Conflict, match=r"a\.png"):
        editor.remove(seen(editor, "a.png"))


def test_an_edit_that_was_cut_off_can_be_undone(folder, monkeypatch):
    editor, before, put_file = opened(folder), files(folder), history._put

    def fail_on_b(path, *contents):
        if path.stem == "b":
            raise AnimaError("The disk is full.")
        put_file(path, *contents)

    with monkeypatch.context() as patch, pytest.raises(AnimaError, match="disk is full"):
        patch.setattr(history, "_put", fail_on_b)
        editor.add_tags(seen(editor), "new", False)
    assert files(folder) != before
    opened(folder).step(undo=True, force=False)
    assert files(folder) == before


def test_a_shared_caption_stays_and_a_job_under_way_still_reads_a_removed_image(folder):
    put(folder / "a.jpg")
    editor, item = opened(folder), scan([Source(folder)]).items[0]
    image = render_images(item, [View()])
    editor.remove(seen(editor, item.path.name))
    assert (folder / "a.txt").exists() and not item.path.exists() and render_images(item, [View()]) == image
    assert len(scan([Source(folder)]).items) == 3 and not editor.news()["rows"][0]["warnings"]


def test_nothing_is_written_without_leave_or_outside_the_folder(folder, tmp_path):
    def refuse(path):
        raise AnimaError("not approved")

    editor, before = opened(folder, may_write=refuse), sorted(tmp_path.rglob("*"))
    for edit in (editor.remove, editor.delete_captions):
        with pytest.raises(AnimaError, match="not approved"):
            edit(seen(editor))
    assert sorted(tmp_path.rglob("*")) == before
    (folder / HISTORY).mkdir()
    (folder / HISTORY / "1-0.json").write_text(json.dumps({"label": "x", "writes": [["../out.txt", "text", None]]}))
    with pytest.raises(AnimaError, match="outside its images"):
        opened(folder).step(undo=True, force=True)
    assert not (tmp_path / "out.txt").exists()


def test_a_caption_in_a_metadata_file_is_shown_but_not_edited(folder):
    (listing := folder / "meta.json").write_text('{"a.png": {"caption": "listed"}}')
    editor = DatasetEditor([Source(folder, metadata_file=listing)], len)
    editor.load()
    assert [row["caption"] for row in editor.news()["rows"]] == ["listed"]
    with pytest.raises(AnimaError, match=r"that meta\.json lists cannot be edited"):
        editor.set_caption(seen(editor), "new")


def test_an_emptied_trash_is_named_and_does_not_block_earlier_edits(folder):
    editor = opened(folder)
    editor.set_caption(seen(editor, "a.png"), "new")
    editor.remove(seen(editor, "b.png"))
    shutil.rmtree(folder / ".trash")
    with pytest.raises(AnimaError, match=r"b\.png, b\.txt cannot be brought back"):
        editor.step(undo=True, force=False)
    editor.step(undo=True, force=False)
    assert (folder / "a.txt").read_text() == "red, hat"


def captions(folder):
    return {item.path.name: item.caption for item in scan([Source(folder)]).items}


@pytest.mark.parametrize("shared", [None, "both"])
def test_editing_one_of_two_images_of_one_name_leaves_the_other(tmp_path, shared):
    put(tmp_path / "1.jpg", caption=shared)
    put(tmp_path / "1.png")
    before, report = files(tmp_path), scan([Source(tmp_path)]).report()
    assert ("shares its caption file" in report) == bool(shared) and "(1.jpg, 1.png)" in report
    editor = opened(tmp_path)
    editor.set_caption(seen(editor, "1.png"), "mine")
    assert captions(tmp_path) == {"1.jpg": shared or "", "1.png": "mine"}
    assert editor.add_tags(seen(editor), "hat", True) == "adding hat to 2 captions"
    rows = editor.news()["rows"]
    assert {row["name"]: row["caption"] for row in rows} == captions(tmp_path)
    assert not any(row["warnings"] for row in rows)
    for _ in range(2):
        editor.step(undo=True, force=False)
    assert files(tmp_path) == before


def test_deleting_one_of_a_pairs_captions_keeps_the_others(tmp_path):
    put(tmp_path / "1.jpg", caption="both")
    put(tmp_path / "1.png")
    editor = opened(tmp_path)
    assert editor.delete_captions(seen(editor, "1.jpg")) == "deleting 1 caption"
    assert captions(tmp_path) == {"1.jpg": "", "1.png": "both"}


def test_the_file_that_stands_in_for_a_deleted_caption_is_shown(folder):
    (folder / "a.caption").write_text("older")
    editor = opened(folder)
    editor.delete_captions(seen(editor, "a.png"))
    assert editor.news()["rows"][0]["caption"] == "older"


def test_all_of_an_images_files_go_with_it_and_no_others(tmp_path):
    own = "a.txt A.Caption a.png.tags a.json a.florence a_nl.txt a_0064x0064_anima.npz a_anima_te.npz a.npz".split()
    others = "a_2.txt ab.txt a_old.txt a.toml a.psd notes.txt".split()
    for name in own + others:
        (tmp_path / name).write_text("text")
    own += ["a.png", "a-masklabel.png", "a-condlabel.png", "masks/a.png", "controls/a.jpg"]
    others += ["a_old.png", "masks/a_old.png", "controls/a_old.png"]
    for name in (name for name in own + others if name.endswith((".png", ".jpg"))):
        put(tmp_path / name)
    source = Source(
        tmp_path, pictures=PictureSettings(mask_folder=tmp_path / "masks"), control_folder=tmp_path / "controls"
    )
    editor, before = DatasetEditor([source], len), files(tmp_path)
    editor.load()
    editor.remove(seen(editor, "a.png"))
    assert files(tmp_path).keys() == set(others)
    editor.step(undo=True, force=False)
    assert files(tmp_path) == before


def test_messages_count_what_happens_in_the_folders_that_are_open(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    for path in (first / "a.png", first / "b.png", second / "a.png"):
        put(path, caption="hat")
    both = opened(first, second)
    assert both.add_tags(seen(both), "red", False) == "adding red to 3 captions"
    assert both.add_tags(seen(both), "red", False) == ""
    assert opened(first).news()["undo"] == "adding red to 2 captions"
    assert opened(first).step(undo=True, force=False) == "adding red to 2 captions"
    assert both.step(undo=True, force=False) == "adding red to 1 caption"
    assert both.step(undo=False, force=False) == "adding red to 3 captions"
    assert both.remove(seen(both)) == "removing 3 images"
    assert opened(second).step(undo=True, force=False) == "removing 1 image"


@pytest.mark.parametrize("kind", ["read-only", "symlink", "hard link"])
def test_a_read_only_or_linked_caption_is_not_replaced(folder, tmp_path, kind):
    caption, original = folder / "a.txt", tmp_path / "original.txt"
    if kind == "read-only":
        caption.chmod(0o444)
    else:
        caption.rename(original)
        try:
            (caption.symlink_to if kind == "symlink" else caption.hardlink_to)(original)
        except OSError:
            pytest.skip("this account may not make links")
    before, status = files(folder), caption.lstat()
    editor = opened(folder)
    for edit in (editor.delete_captions, lambda some: editor.add_tags(some, "new", False)):
        with pytest.raises(AnimaError, match=r"read-only or linked .*: a\.png"):
            edit(seen(editor))
    editor.remove(seen(editor, "a.png"))
    editor.step(undo=True, force=False)
    assert files(folder) == before and caption.lstat()[:4] == status[:4]


def test_a_caption_keeps_its_permissions(folder):
    (caption := folder / "a.txt").chmod(0o640)
    mode, editor = stat.S_IMODE(caption.stat().st_mode), opened(folder)
    editor.set_caption(seen(editor, "a.png"), "new")
    assert stat.S_IMODE(caption.stat().st_mode) == mode
    editor.delete_captions(seen(editor, "a.png"))
    editor.step(undo=True, force=False)
    assert stat.S_IMODE(caption.stat().st_mode) == mode


def test_after_a_kill_at_any_point_undo_leads_back(folder, tmp_path):
    put(folder / "a.jpg")
    editor, before = opened(folder), files(folder)
    editor.set_caption(seen(editor, "b.png"), "first")
    states = states_during(lambda: editor.add_tags(seen(editor), "new", False), folder, tmp_path / "states")
    (states[0] / HISTORY / f"{editor.history.new_edit()}-0.json").touch()
    for state in states:
        restore(state, folder)
        while editor.history.label(undo=True):
            editor.step(undo=True, force=False)
        assert files(folder) == before


def test_a_history_of_the_first_version_is_undone_and_counts_only_its_own_folder(folder):
    before = files(folder)
    (folder / "a.txt").write_bytes(b"new\n")
    (folder / ".trash/1700000000001/inner").mkdir(parents=True)
    (folder / "inner/c.png").rename(folder / ".trash/1700000000001/inner/c.png")
    (folder / HISTORY).mkdir()
    (folder / HISTORY / "1700000000000-0.json").write_text(
        '{"anima_edit": 1, "label": "renaming hat in 10 captions", "job": "", '
        '"writes": [["a.txt", "red, hat", "new\\n"]], "removed": []}'
    )
    (folder / HISTORY / "1700000000001-0.json").write_text(
        '{"anima_edit": 1, "label": "removing 4 images", "job": "", "writes": [], "removed": ["inner/c.png"]}'
    )
    editor, after, labels = opened(folder), files(folder), ["removing 1 image", "renaming hat in 1 caption"]
    assert [editor.step(undo=True, force=False) for _ in labels] == labels and files(folder) == before
    assert [editor.step(undo=False, force=False) for _ in labels] == labels[::-1] and files(folder) == after


def test_a_video_has_a_thumbnail_and_a_caption_to_edit(tmp_path):
    write_video(tmp_path / "a.mp4", moving_square((12, 20), (4, 0), 10, "red"), caption="old")
    editor = DatasetEditor([Source(tmp_path, Buckets((64, 64)), clips=ClipSettings((5,)))], len)
    editor.load()
    editor.set_caption(some := seen(editor), "new")
    assert max(Image.open(io.BytesIO(editor.thumbnail(*some, 32))).size) == 32
    assert (tmp_path / "a.txt").read_text() == "new\n"
