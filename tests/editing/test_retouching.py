import base64
import io

import numpy as np
import pytest
from PIL import Image, ImageDraw

from anima_core import Source, scan
from anima_core.base.errors import AnimaError
from anima_core.base.marks import MASK
from anima_core.data.intake.archive import Incoming
from anima_core.data.intake.uploads import store_uploads
from anima_core.data.media.images import png_bytes
from anima_core.data.media.rendering import mask_of, render_small
from anima_core.data.media.stripping.images import stripped_image

from ..curation.kit import save, scene, scrape
from ..helpers import turned
from ..kills import restore, states_during
from ..kills import visible as files
from .test_editor import opened, seen

HALVES = [(0, 0, 0.5, 1), (0.5, 0, 1, 1)]


def hiding(box):
    layer = Image.new("RGBA", (320, 240))
    ImageDraw.Draw(layer).rectangle(box, "red")
    return base64.b64encode(png_bytes(layer)).decode()


def fixes(editor):
    return {fix["kind"]: fix["ids"] for fix in editor.news()["fixes"]}


def test_every_entrys_action_clears_it_and_undo_restores_every_byte(tmp_path):
    folder = scrape(tmp_path / "data")
    before = files(folder)
    editor = opened(folder)

    def listed(kind):
        return {id: editor.entries[id].version for id in fixes(editor)[kind]}

    editor.unify_spellings(listed("spellings"))
    editor.strip_weights(listed("weights"))
    for kind in ("blank", "blurred", "tiny", "duplicates"):
        editor.remove(listed(kind))
    for kind in ("sheet", "several people"):
        editor.retouch(listed(kind), HALVES, 0, "", editor.retouchable(*listed(kind))["flagged"])
    editor.retouch(listed("watermark"), [], 0, hiding((0, 0, 50, 50)), [])
    assert editor.take_stills() == "taking 2 stills" and not fixes(editor)
    assert (folder / "sheet_2.txt").read_text() == "1girl, solo, blue eyes, long hair\n"
    after = files(folder)
    for undo, wanted in ((True, before), (False, after)):
        while opened(folder).history.label(undo):
            editor.step(undo, False)
        assert files(folder) == wanted


def test_boxes_are_cut_from_the_upright_image_with_their_part_of_the_mask(tmp_path):
    turned(scene(0), tmp_path / "a.png")
    (tmp_path / "a_1.txt").write_text("of another image")
    editor = opened(tmp_path)
    (original,) = (entry.item for entry in editor.entries.values())
    editor.retouch(seen(editor), HALVES, 1, hiding((0, 0, 79, 239)), [])
    left, right = scan([Source(tmp_path)]).items
    assert (left.path.name, right.path.name, right.mask) == ("a_2.png", "a_3.png", None)
    assert np.array_equal(Image.open(left.path), scene(0).crop((0, 0, 160, 240)).rotate(-90, expand=True))
    assert [mask_of(left).getpixel((100, y)) for y in (10, 150)] == [0, 255]
    assert render_small(original, 320).size == (320, 240)  # for a run that is under way
    assert MASK.encode() in stripped_image(left.mask.path.read_bytes())


@pytest.mark.parametrize(
    ("boxes", "mask", "message"),
    [
        ([*HALVES, (0, 0, 0.05, 0.05)], "", "too small"),
        ([(0, 0, 2, 1)], "", "outside"),
        ([], hiding((0, 0, 320, 240)), "whole image"),
        ([], "bm8=", "not a PNG"),
    ],
    ids=["small", "outside", "all hidden", "no mask"],
)
def test_a_bad_box_or_mask_changes_nothing(tmp_path, boxes, mask, message):
    save(tmp_path / "a.png", scene(0), "hat")
    before = files(tmp_path)
    editor = opened(tmp_path)
    with pytest.raises(AnimaError, match=message):
        editor.retouch(seen(editor), boxes, 0, mask, [])
    assert files(tmp_path) == before


def test_a_split_that_is_killed_at_any_point_can_be_undone(tmp_path):
    folder = save(tmp_path / "data/a.png", scene(0), "hat").parent
    before = files(folder)
    editor = opened(folder)
    for state in states_during(lambda: editor.retouch(seen(editor), HALVES, 0, "", []), folder, tmp_path / "states"):
        restore(state, folder)
        if editor.history.label(undo=True):
            editor.history.step(undo=True)
        assert files(folder) == before


def test_a_drop_renames_what_windows_cannot_store_and_leaves_out_what_was_removed(tmp_path):
    given = {"Shot 12:30:01.png": png_bytes(scene(0)), "Shot 12:30:01.txt": b"hat", "b.png": png_bytes(scene(1))}
    given |= {"copy.png": given["b.png"]}

    def drop():
        incoming = [Incoming(name, len(data), lambda data=data: io.BytesIO(data)) for name, data in given.items()]
        return store_uploads(tmp_path, incoming, 10**6)

    assert drop().renamed == {"Shot 12:30:01.png": "Shot 12_30_01.png"}
    assert (tmp_path / "Shot 12_30_01.txt").read_text() == "hat"
    editor = opened(tmp_path)
    editor.remove(seen(editor, "Shot 12_30_01.png", "copy.png"))
    assert list(drop().left_out.values()) == [["Shot 12:30:01.png", "copy.png"]] and list(files(tmp_path)) == ["b.png"]
