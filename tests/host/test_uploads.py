"""Uploads that are cut off, and captions that come after their images."""

import pytest

from ..data.test_uploads import stored
from ..helpers import put
from .server import Flow
from .test_panel import upload

pytestmark = pytest.mark.host
expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=120_000)
DATASET, ROUTE = "AnimaDataset", "**/anima_nodes/upload?*"
LIST_FOREVER = """() => {
    const folder = { name: "set", isDirectory: true, createReader: () => ({ readEntries() {} }) };
    DataTransferItem.prototype.webkitGetAsEntry = () => folder;
}"""


def dataset(path):
    flow = Flow()
    flow.add(DATASET, path=path, resolution=64)
    return flow


def assert_unfinished(host, path):
    assert f"The upload to input/{path} is not done" in host.run(dataset(path), fails=True).error


def opened(canvas, path):
    page = canvas()
    page.open("check_dataset")
    page.set(DATASET, path=path)
    page.look_at(DATASET, 0.7)
    return page, page.page.locator(".anima-status")


def test_only_the_same_files_finish_an_upload_that_was_cut_off(host, folder, name):
    upload(host, {}, path=name, id="cut", content="ours", left=3)
    upload(host, {}, path=name, id="listing", suggested="set", left=1)
    for id, more in enumerate(({"content": "others"}, {"content": "ours"}, {"content": "new", "suggested": "set"})):
        assert_unfinished(host, name)
        upload(host, {}, path=name, id=id, **more)
    host.run(dataset(name))


def test_a_damaged_zip_in_a_drop_is_named_and_the_drop_goes_on(host, name):
    status, receipt = upload(host, {"a.zip": b"no zip"}, path=name, left=1)
    assert status == 200 and list(receipt["left_out"].values()) == [["a.zip"]]


@pytest.mark.browser
def test_run_refuses_a_folder_until_its_upload_is_finished_or_accepted(canvas, host, name, tmp_path):
    source = tmp_path / "set"
    for number in range(3):
        put(source / f"{number}.png")
        with (source / f"{number}.png").open("ab") as file:
            file.write(bytes(2**19 * host.MAX_UPLOAD_MB // 2))  # so that each takes a request
    page, status = opened(canvas, name)
    screen, requests = page.page, []

    def fail_the_second_batch(route):
        requests.append(route)
        route.abort() if len(requests) == 3 else route.continue_()

    screen.route(ROUTE, fail_the_second_batch)
    page.drop(page.point_in(DATASET), source)
    expect(status).to_contain_text("is unfinished")
    assert len(stored(host.base / "input" / name)) == 1
    assert_unfinished(host, name)
    page.drop(page.point_in(DATASET), source)
    expect(status).to_contain_text("2 images and 0 other files added")
    host.run(dataset(name))

    screen.evaluate(LIST_FOREVER)
    with screen.expect_response(ROUTE):
        page.drop(page.point_in(DATASET), source)
    expect(status).to_contain_text("Listing the files")
    assert_unfinished(host, name)
    workflow = screen.evaluate("app.graph.serialize()")
    page.reload()
    page.load(workflow)
    page.look_at(DATASET, 0.7)
    expect(status).to_contain_text(f"The upload to input/{name} is unfinished")
    assert_unfinished(host, name)
    screen.get_by_role("button", name="Use what arrived").click()
    expect(screen.get_by_role("button", name="Edit dataset")).to_be_visible()
    host.run(dataset(name))


@pytest.mark.browser
def test_the_drop_asks_which_images_later_captions_are_for(canvas, host, name, tmp_path):
    page, status = opened(canvas, name)
    for title in ("cats", "dogs"):
        for number in range(2):
            put(tmp_path / title / f"0{number}.jpg")
        page.drop(page.point_in(DATASET), tmp_path / title)
        expect(status).to_contain_text("00.jpg to 00_2.jpg" if title == "dogs" else "2 images")
    captions = [tmp_path / "00.txt", tmp_path / "01.txt"]
    for path in captions:
        path.write_text("a dog")
    question = page.page.get_by_role("dialog", name="Which images are these captions for?")
    page.drop(page.point_in(DATASET), *captions)
    expect(question.locator("img").last).to_have_js_property("naturalWidth", 64)
    page.page.keyboard.press("Escape")
    expect(status).to_contain_text("Left out 00.txt, 01.txt")
    page.drop(page.point_in(DATASET), *captions)
    question.get_by_role("button", name="dogs: 2 images").click()
    expect(status).to_contain_text("Named after their images: 00.txt to 00_2.txt")
    assert sorted(path.name for path in (host.base / "input" / name).glob("*.txt")) == ["00_2.txt", "01_2.txt"]
