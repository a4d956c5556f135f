"""A messy folder becomes a clean dataset in the page, with no other program."""

import pytest

from anima_core import Source, scan
from anima_core.data.media.rendering import mask_of

from ..captioning.kit import write_tagger
from ..curation.kit import save, scene, scrape
from ..kills import visible
from .server import Flow

pytestmark = pytest.mark.host


def editor_of(page):
    page.look_at("AnimaDataset")
    page.page.get_by_role("button", name="Edit dataset").click()
    return page.page.frame_locator(".anima-editor iframe")


def drag(page, canvas, *corners):
    """The corners are in shares of the canvas."""
    box = canvas.bounding_box()
    for number, (x, y) in enumerate(corners):
        page.page.mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"])
        if not number:
            page.page.mouse.down()
    page.page.mouse.up()


def test_the_nodes_report_starts_with_what_to_fix(host, name):
    scrape(host.base / "input" / name)
    flow = Flow()
    node = flow.add("AnimaDataset", path=name, resolution=64)
    assert "Blank: 1 (blank.png)" in host.run(flow).text(node).splitlines()[2]


@pytest.mark.browser
def test_each_entry_is_fixed_with_its_button_and_undo_restores_every_byte(host, name, canvas, tmp_path):
    from playwright.sync_api import expect

    write_tagger(host.base / "models/captioners/tiny", likely={})
    page = canvas()
    page.open("check_dataset")
    page.set("AnimaDataset", path="", resolution=64, trigger_word="zork")
    page.look_at("AnimaDataset")
    zone = page.page.locator(".anima-drop")
    box = zone.bounding_box()
    middle = box["x"] + 40, box["y"] + 20
    (tmp_path / "broken.zip").write_text("no zip")
    page.drop(middle, tmp_path / "broken.zip")
    expect(zone).to_contain_text("broken.zip")
    assert page.get("AnimaDataset", "path") == ""
    page.drop(middle, scrape(tmp_path / name))
    expect(zone).to_contain_text("2 stills taken", timeout=60_000)
    folder = host.base / "input" / name
    before = visible(folder)

    editor = editor_of(page)
    status = editor.locator("footer [role=status]")
    sketch = editor.locator(".retouching canvas")

    def fix(kind):
        editor.locator(f"[data-kind='{kind}'] button").last.click()

    def saved(kind):
        editor.get_by_role("button", name="Save").click()
        expect(editor.locator(f"[data-kind='{kind}'], .retouching")).to_have_count(0)

    editor.get_by_role("button", name="Copies of another image (1)").click()
    expect(editor.locator(".cell")).to_contain_text(["copy.jpg", "good0.png"])
    expect(editor.locator(".cell .badges")).to_have_text(["duplicate", "best copy"])
    for kind in ("spellings", "weights", "duplicates", "blank", "blurred", "tiny"):
        fix(kind)
        expect(editor.locator(f"[data-kind={kind}]")).to_have_count(0)
    fix("sheet")
    drag(page, sketch, (0.01, 0.01), (0.5, 0.99))
    drag(page, sketch, (0.52, 0.01), (0.99, 0.99))
    saved("sheet")
    fix("several people")
    drag(page, sketch, (0.1, 0.1), (0.6, 0.9))
    editor.get_by_role("button", name="Rotate", exact=True).click()
    editor.get_by_role("button", name="Mask brush").click()
    drag(page, sketch, (0.8, 0.2), (0.8, 0.3))
    saved("several people")
    fix("watermark")
    drag(page, sketch, (0.7, 0.8), (0.99, 0.99))
    saved("watermark")
    expect(editor.get_by_text("Nothing was found.")).to_be_visible()
    items = {item.path.stem: item for item in scan([Source(folder)]).items}
    assert len(items) == 10 and [mask_of(items["marked"]).getpixel((x, 220)) for x in (100, 300)] == [255, 0]
    assert items["party_1"].size == (192, 160) and mask_of(items["party_1"]).getpixel((168, 48)) == 0

    editor.get_by_label("Group of tags").select_option("eyes")
    editor.get_by_role("button", name="Remove these tags").click()
    expect(status).to_have_text("Done: removing blue eyes from 8 captions.")
    for typed, completed in (("hat, ha", "hat, long hair"), ("smi", "smile")):
        editor.get_by_label("Tag", exact=True).fill(typed)
        page.page.keyboard.press("Tab")
        expect(editor.get_by_label("Tag", exact=True)).to_have_value(completed)

    undo = editor.get_by_role("button", name="Undo")
    for _ in range(10):
        undo.click()
    expect(undo).to_have_attribute("title", "Undo taking 2 stills", timeout=30_000)
    assert visible(folder) == before


@pytest.mark.browser
def test_a_failed_save_is_tried_again_on_close_and_unticked_tags_stay_so(host, name, canvas):
    from playwright.sync_api import expect

    folder = host.base / "input" / name
    for number in range(5):
        save(folder / f"{number}.png", scene(number), "hat, scarf")
    page = canvas()
    page.open("check_dataset")
    page.set("AnimaDataset", path=name, resolution=64, trigger_word="zork")
    editor = editor_of(page)
    editor.get_by_label("scarf").uncheck()
    page.page.route("**/set_caption", lambda route: route.abort(), times=1)
    editor.get_by_label("Caption", exact=True).fill("hat, scarf, rain")
    page.page.keyboard.press("Enter")
    expect(editor.get_by_role("status")).to_contain_text("does not answer")
    editor.get_by_role("button", name="Close").click()
    expect(page.page.locator(".anima-editor")).to_have_count(0)
    assert (folder / "0.txt").read_text() == "hat, scarf, rain\n"
    expect(editor_of(page).get_by_label("scarf")).not_to_be_checked()
