"""Captioning and the dataset editor, in the host and in its page."""

import json
import shutil

import pytest

from ..captioning.kit import write_tagger
from ..helpers import put
from . import graphs as g
from .server import Flow

pytestmark = pytest.mark.host
CAPTION = "AnimaCaptionDataset"


@pytest.fixture(scope="module")
def tagger(host):
    return write_tagger(host.base / "models/captioners/tiny", likely={"general": 1.0, "smile": 2.0}).name


def captioning(path, **inputs):
    flow = Flow()
    node = flow.add(CAPTION, dataset=flow.add("AnimaDataset", path=str(path), resolution=64)[0], **inputs)
    return flow, node


def opened(host, path):
    flow = Flow()
    node = flow.add("AnimaDataset", path=str(path), captions=flow.add("AnimaCaptionSettings", prefix="my words,")[0])
    return host.send(
        "/anima_nodes/editor", json.dumps({"prompt": flow.for_api(host.schemas), "nodes": [str(node.id)]}).encode()
    )


def edit(host, listed, action, **values):
    seen = {row["id"]: row["version"] for row in listed["rows"]}
    return host.call(f"/anima_nodes/editor/{listed['session']}/{action}", {"seen": seen, **values})


def test_the_node_stops_for_review_and_the_next_run_goes_on(host, folder, name, tagger):
    (folder / "1.txt").unlink()
    flow, node = captioning(name, captioner=tagger)
    cache = flow.add("AnimaCacheDataset", dataset=node[0], **g.ours(flow).encoders)
    for _ in range(2):
        first = host.run(flow)
        assert "press Run again" in first.text(node) and str(cache.id) not in first.history["outputs"]
        assert (folder / "1.txt").read_text() == "safe, smile\n"
        (folder / "1.txt").unlink()
    node.inputs["review"] = False
    assert "3 images are cached" in host.run(flow).text(cache)
    assert "No caption was written" in host.run(flow).text(node)


def test_only_the_input_folder_and_folders_approved_for_editing_are_written_to(host, name, tagger):
    folder = put(host.base / f"listed/{name}/a.png").parent
    (link := host.base / "input" / name).symlink_to(folder)
    for path in (folder, link):
        assert "not approved for editing" in host.run(captioning(path, captioner=tagger)[0], fails=True).error
        _, listed = opened(host, path)
        assert "not approved for editing" in listed["locked"] and edit(host, listed, "remove")["error"]
    assert [path.name for path in folder.iterdir()] == ["a.png"]
    assert "outside the folders" in opened(host, host.base / "user")[1]["error"]
    host.call("/settings", {"AnimaNodes.EditableFolders": str(folder)})
    (row,) = edit(host, listed, "set_caption", caption="a cat")["rows"]
    host.call("/settings", {"AnimaNodes.EditableFolders": ""})
    assert (folder / "a.txt").read_text() == "a cat\n" and (row["trained"], row["tokens"]) == ("my words, a cat", 7)
    assert host.send(f"/anima_nodes/editor/{listed['session']}/remove", b"{}", "text/plain")[0] == 400


def test_a_malformed_request_is_refused_with_its_reason(host, folder, name):
    def asked(others=None, **inputs):
        prompt = {"1": {"class_type": "AnimaDataset", "inputs": {"path": name} | inputs}} | (others or {})
        return json.dumps({"prompt": prompt, "nodes": ["1"]})

    def node(kind, **inputs):
        return {"class_type": kind, "inputs": inputs}

    chain = {str(n): node("PrimitiveString", value=[str(n + 1), 0]) for n in range(2, 3000)}
    forks = {str(n): node("AnimaCaptionSettings", prefix=[str(n + 1), 0], suffix=[str(n + 1), 0]) for n in range(2, 60)}
    bodies = {
        asked(forks | {"60": node("AnimaCaptionSettings")}, captions=["2", 0]): "settings nodes before it",
        asked(trigger_word="\ud800"): "valid Unicode",
        asked(path=["9", 0]): "links to the node 9",
        asked({"2": node("PrimitiveString", value=["2", 0])}, path=["2", 0]): "loop",
        asked(chain | {"3000": node("PrimitiveString", value=name)}, path=["2", 0]): "an input of node 1",
        asked({"2": {"class_type": "PrimitiveString"}}, path=["2", 0]): "needs a workflow",
        asked({"2": node("AnimaCaptionSettings", unknown=1)}, captions=["2", 0]): "an input of node 1",
        asked(path=5): "an input of node 1",
        asked(captions=3): "an input of node 1",
        asked(resolution="large"): "resolution",
        "[" * 100_000: "JSON object",
    }
    for body, reason in bodies.items():
        status, answer = host.send("/anima_nodes/editor", body.encode())
        assert status == 400 and reason in answer["error"], body[:200]
    session = opened(host, name)[1]["session"]
    for body in ("[" * 100_000, '{"self": 1, "seen": {}}', '{"seen": []}'):
        assert host.send(f"/anima_nodes/editor/{session}/remove", body.encode())[0] == 400
    form = b'--edge\r\nContent-Disposition: form-data; name="names"\r\n\r\n' + b"[" * 100_000 + b"\r\n--edge--\r\n"
    for route in ("upload", "config", "returned"):
        assert host.send(f"/anima_nodes/{route}", form, "multipart/form-data; boundary=edge")[0] == 400


def test_a_workflow_names_only_listed_models_and_a_blind_clip_is_refused(host, stock_files, name):
    put(host.base / f"input/{name}/a.png")
    assert host.run(captioning(name, captioner="someone/else")[0], fails=True).refusals
    assert "models/captioners/wd-vit-tagger-v3" in host.run(captioning(name)[0], fails=True).error
    flow, node = captioning(name)
    node.inputs["clip"] = g.stock(flow, stock_files).text_encoder
    assert "would not look at the images" in host.run(flow, fails=True).error


@pytest.mark.slow
def test_the_hosts_own_vision_language_model_captions_each_image(host, name, tmp_path):
    for stem in "ab":  # always the same two, since the made-up model gives some pairs one caption
        put(tmp_path / f"fixed/images/{stem}.png")
    images = list(shutil.copytree(tmp_path / "fixed/images", host.base / "input" / name).iterdir())
    flow, node = captioning(name, max_tokens=8)
    node.inputs["clip"] = flow.add("ProbeSmallQwen3Vl")[0]
    host.run(flow)
    assert len({image.with_suffix(".txt").read_text(encoding="utf-8") for image in images}) == 2


@pytest.mark.browser
@pytest.mark.parametrize("vue", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["canvas", "vue"])
def test_the_editor_works_by_keyboard_shows_text_as_text_and_asks(host, name, canvas, vue):
    from playwright.sync_api import expect

    markup, folder = "<img src=x onerror=window.top.wasRun=true>", host.base / "input" / name
    for number in range(300):
        put(folder / f"{number:03}.png", (32, 32), f"{markup}, blue eyes, tag {number % 3}")
    page = canvas(vue, "light" if vue else "dark")
    page.open("check_dataset")
    page.set("AnimaDataset", path=name, resolution=32, trigger_word="zork")
    page.look_at("AnimaDataset")
    page.page.get_by_role("button", name="Edit dataset").click()
    editor, keys = page.page.frame_locator(".anima-editor iframe"), page.page.keyboard
    status, box = editor.get_by_role("status"), editor.get_by_label("Caption", exact=True)
    expect(box).to_have_value(f"{markup}, blue eyes, tag 0", timeout=60_000)
    assert editor.locator(".cell").count() < 40

    def press(*names):
        for key in names:
            keys.press(key)

    press("ArrowRight", "Enter", "Control+a")
    keys.type("typed")
    press("Enter", "Escape", "Shift+ArrowRight", "Delete")
    expect(status).to_have_text("Done: removing 2 images.")
    assert (folder / "001.txt").read_text() == "typed\n" and not (folder / "003.png").exists()
    press("Control+z")
    expect(status).to_have_text("Undone: removing 2 images.")
    assert (folder / "003.txt").exists() and page.get("AnimaDataset", "path") == name

    press("End", "Enter")
    keys.type("mine")
    (folder / "299.txt").write_text("theirs")
    press("Escape")
    expect(editor.get_by_role("dialog")).to_contain_text("It now says: theirs")
    press("Enter")
    expect(box).to_have_value("theirs")

    editor.get_by_label(markup).uncheck()
    editor.get_by_role("button", name="Remove from all captions").click()
    expect(status).to_have_text("Done: removing blue eyes from 298 captions.")
    editor.get_by_role("button", name="tag 2 99").click()
    editor.get_by_role("button", name="Select all").click()
    editor.get_by_label("New name").fill("third")
    press("Enter")
    expect(status).to_have_text("Done: renaming tag 2 in 99 captions.")
    assert (folder / "005.txt").read_text() == f"{markup}, third\n" and not page.page.evaluate("window.wasRun")
    press("Escape", "Escape")
    expect(page.page.locator(".anima-editor")).to_have_count(0)


@pytest.mark.browser
def test_a_double_click_or_a_held_key_changes_only_the_selection(host, name, canvas):
    from playwright.sync_api import expect

    folder = host.base / "input" / name
    for number in range(8):
        put(folder / f"{number}.png", caption="hat, scarf")
    page = canvas()
    page.open("check_dataset")
    page.set("AnimaDataset", path=name, resolution=64, trigger_word="zork")
    page.look_at("AnimaDataset")
    page.page.get_by_role("button", name="Edit dataset").click()
    editor, keys = page.page.frame_locator(".anima-editor iframe"), page.page.keyboard
    status = editor.get_by_role("status")
    expect(editor.locator(".cell")).to_have_count(8, timeout=60_000)

    editor.get_by_role("button", name="Remove images").dblclick(delay=200)
    expect(status).to_have_text("Done: removing 0.png.")
    expect(editor.get_by_text("0 images selected")).to_be_visible()
    editor.locator(".cell", has_text="1.png").click()
    for _ in range(5):
        keys.down("Delete")
    expect(status).to_have_text("Done: removing 1.png.")
    for _ in range(5):
        keys.down("Delete")
    keys.up("Delete")
    keys.press("Delete")
    expect(editor.get_by_text("0 images selected")).to_be_visible()

    editor.get_by_label("scarf").uncheck()
    editor.get_by_role("button", name="Remove from all captions").dblclick(delay=200)
    expect(status).to_have_text("Done: removing hat from 6 captions.")
    expect(editor.get_by_label("scarf")).not_to_be_checked()
    assert [path.read_text() for path in folder.glob("*.txt")] == ["scarf\n"] * 6
    editor.get_by_role("button", name="Select all").click()
    expect(editor.get_by_text("6 images selected")).to_be_visible()
