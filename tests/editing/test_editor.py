import io
import json
import random
import shutil

import pytest
from PIL import Image

from anima_core.base.errors import AnimaError
from anima_core.data.editing import history
from anima_core.data.editing.history import HISTORY, Conflict
from anima_core.data.media.buckets import Buckets
from anima_core.data.media.clips import ClipSettings
from anima_core.data.media.rendering import render_images
from anima_core.data.media.views import View
from anima_core.data.sources.captions import CaptionSettings
from anima_core.data.sources.dataset import Source
from anima_core.data.sources.scan import scan
from anima_core.jobs.editing import DatasetEditor

from ..helpers import put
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


def files(folder):
    found = {path.relative_to(folder): path for path in folder.rglob("*") if path.is_file()}
    return {name.as_posix(): path.read_bytes() for name, path in found.items() if not str(name).startswith(".")}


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
    assert len(scan([Source(folder)]).items) == 3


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
    with pytest.raises(AnimaError, match="outside it"):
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


def test_a_video_has_a_thumbnail_and_a_caption_to_edit(tmp_path):
    write_video(tmp_path / "a.mp4", moving_square((12, 20), (4, 0), 10, "red"), caption="old")
    editor = DatasetEditor([Source(tmp_path, Buckets((64, 64)), clips=ClipSettings((5,)))], len)
    editor.load()
    editor.set_caption(some := seen(editor), "new")
    assert max(Image.open(io.BytesIO(editor.thumbnail(*some, 32))).size) == 32
    assert (tmp_path / "a.txt").read_text() == "new\n"
