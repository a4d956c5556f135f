"""The pack in ComfyUI's own page, in both of its renderers."""

import itertools
import json
import re
import shutil

import pytest
from PIL import Image

from anima_core.data.sources.captions import TRIGGER_PLACEHOLDER
from tools.workflows.canvas import DOWNLOADS
from tools.workflows.templates import TEMPLATES

from ..data.test_uploads import stored
from ..helpers import ROOT, draw_pictures
from ..training.kit import logged
from .graphs import MINIATURE, shipped

pytestmark = [pytest.mark.host, pytest.mark.browser]
expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=120_000)
in_both_renderers = pytest.mark.parametrize("vue", [False, True], ids=["canvas", "vue"])
slow_in_vue = pytest.mark.parametrize("vue", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["canvas", "vue"])
TRAINER, DATASET = "AnimaTrainLoRA", "AnimaDataset"


def inputs_of(prompt):
    """Without those that a stock node's dynamic combo adds, such as `format.codec` in a newer SaveVideo."""
    return {
        key: (node["class_type"], {name: value for name, value in node["inputs"].items() if "." not in name})
        for key, node in prompt.items()
    }


def boxes(page, vue):
    if vue:
        script = "[...document.querySelectorAll('[data-node-id]')].map((e) => e.getBoundingClientRect())"
        return page.page.evaluate(script + ".map((box) => [box.x, box.y, box.width, box.height])")
    return page.page.evaluate("app.graph.nodes.map((node) => [...node.getBounding()])")


def assert_apart(page, vue):
    found = boxes(page, vue)
    assert len(found) == page.page.evaluate("app.graph.nodes.length")
    for a, b in itertools.combinations(found, 2):
        assert any(a[i] + a[i + 2] <= b[i] or b[i] + b[i + 2] <= a[i] for i in (0, 1)), (a, b)


@slow_in_vue
def test_each_template_opens_whole_and_keeps_its_values(canvas, vue):
    page = canvas(vue)
    for template in TEMPLATES:
        page.open(template)
        assert page.page.evaluate("app.graph.nodes.every((node) => node.type in LiteGraph.registered_node_types)")
        expected = inputs_of(shipped(template, TRIGGER_PLACEHOLDER))
        assert inputs_of(page.prompt()) == expected, template
        assert_apart(page, vue)
        page.load(page.page.evaluate("app.graph.serialize()"), template)
        assert inputs_of(page.prompt()) == expected, template

    page.open("train_lora")
    assert page.get(TRAINER, "learning_rate") == 2e-5
    page.look_at(TRAINER, 0.8)
    page.type_into(TRAINER, "learning_rate", "0.0000025", vue)
    assert page.get(TRAINER, "learning_rate") == 2.5e-6


def test_a_workflow_that_an_earlier_release_saved_keeps_its_values(canvas):
    page = canvas()
    page.load(json.loads((ROOT / "tests/host/saved_on_the_canvas.json").read_text()))
    by_kind = {node["class_type"]: node["inputs"] for node in page.prompt().values()}
    assert (by_kind[TRAINER]["learning_rate"], by_kind[TRAINER]["name"]) == (2e-5, "my_character")
    assert (by_kind["AnimaPreviewSettings"]["cfg"], by_kind["AnimaPreviewSettings"]["trigger_word"]) == (4, "")


@pytest.mark.slow
def test_a_newcomer_finds_templates_downloads_help_and_what_to_do(canvas):
    page = canvas()
    screen = page.page
    screen.get_by_role("button", name="Templates").first.click()
    screen.get_by_text("anima-nodes", exact=True).click()
    thumbnail = screen.get_by_role("img", name="train_lora", exact=True)
    screen.get_by_role("dialog").get_by_text("train_lora", exact=True).scroll_into_view_if_needed()
    expect(thumbnail).to_have_js_property("naturalWidth", 400)
    thumbnail.click()
    screen.get_by_text("View details").click()
    assert not screen.evaluate("app.canvas.low_quality || 'anima_first_width' in app.graph.serialize().extra")
    for name in DOWNLOADS:
        expect(screen.get_by_role("button", name=f"Download {name}")).to_be_visible()

    page.run()
    expect(page.toast("Drop images and their captions")).to_be_visible()

    page.with_node(TRAINER, "app.canvas.selectNode(node)")
    screen.get_by_role("tab", name="Parameters").click()
    expect(screen.get_by_text("learning_rate", exact=True)).to_be_visible()
    assert page.panel.evaluate("(panel) => panel.offsetWidth") > 600
    screen.get_by_role("tab", name="Info").click()
    expect(screen.get_by_text("Makes this step the result")).to_be_visible()

    screen.mouse.dblclick(400, 70)
    screen.get_by_role("dialog").get_by_role("combobox").fill("xy plot")
    expect(screen.get_by_role("dialog").get_by_text("Compare Anima Checkpoints").first).to_be_visible()


def test_the_demo_draws_its_curve_and_previews_and_resumes_after_cancel(canvas, host):
    for path in (host.base / "output/loras").rglob("toadstool*"):
        path.unlink()
    page, result = canvas(), host.base / "output/loras/toadstool.safetensors"
    panel, pictures = page.panel, page.panel.locator(".anima-pictures img")
    page.open("demo")
    page.look_at(TRAINER, 0.8)
    page.run()
    page.wait_for_step(30)
    expect(panel).to_contain_text(re.compile(r"of 600.*(steps/s|s/step).* left.*validation.*Memory plan", re.DOTALL))
    assert page.points("smoothed") >= 30 and page.points("validation") >= 2
    expect(pictures).to_have_count(4)
    expect(pictures.first).to_have_js_property("naturalWidth", 64)

    page.page.get_by_role("button", name="Cancel current run").first.click()
    page.wait_for_state("stopped")
    stopped = page.step
    assert stopped == logged(result)[-1]["step"] < 600 and not result.exists()
    page.run()
    expect(panel).to_contain_text(f"Resuming toadstool from step {stopped} of 600")

    page.reload()
    page.wait_for_step(stopped + 5)
    assert page.points("smoothed") >= stopped + 5
    page.page.goto("about:blank")  # drawing the page takes a core from the training
    host.wait_until_idle()
    page.page.goto(host.url)
    page.wait_for_state("finished")
    assert [entry["step"] for entry in logged(result) if "loss" in entry] == list(range(1, 601))
    expect(pictures.first).to_have_attribute("src", re.compile("step000600-01"))
    panel.get_by_role("slider").fill("1")
    expect(pictures.first).to_have_attribute("src", re.compile("step000150-01"))


@slow_in_vue
def test_the_buttons_and_users_text(canvas, host, name, vue):
    page, markup = canvas(vue), "<img src=x onerror=window.wasRun=1>[[a|http://127.0.0.1/]]"
    name, folder = f"{name} &amp; co", host.base / "output/loras"
    page.open("demo")
    page.set(TRAINER, name=name, steps=1_000_000, batch_size=1)
    page.set("AnimaPreviewSettings", prompts=f'"{markup}', steps=1, every=0, at_start=False)
    page.set("AnimaCompareCheckpoints", prompts="a star", steps=1, checkpoints=1)
    page.set("AnimaSaveSettings", every=0)
    page.look_at(TRAINER, 0.8)
    page.run()
    page.wait_for_step(1)
    expect(page.panel.locator(".anima-title")).to_have_text(name)

    page.change_and_undo(TRAINER)
    expect(page.page.locator(".anima-report").first).to_have_value(re.compile("24 images"))
    page.wait_for_step(1)
    page.wait_for_step(page.step + 1)
    page.press("Save now")
    expect(page.panel).to_contain_text(f"Saved {name}-step")
    assert len(list(folder.glob(f"{name}-step*"))) == 1
    page.press("Preview now")
    expect(page.panel.locator("img")).to_have_attribute("alt", f'"{markup}')
    expect(page.panel.locator("img")).to_have_js_property("naturalWidth", 64)

    page.press("Pause")
    page.wait_for_state("paused")
    host.wait_until_idle()
    page.set(TRAINER, learning_rate=0.001)
    page.panel.get_by_role("button", name="Resume").dblclick()
    page.wait_for_step(page.step + 1)
    assert not host.call("/queue")["queue_pending"] and page.panel.locator(".anima-title").inner_text() == name
    page.press("Finish early")
    page.wait_for_state("finished")
    host.wait_until_idle()
    page.page.wait_for_function("Object.values(app.nodeOutputs).some((o) => o.images?.[0].filename.includes('_check'))")
    with page.page.expect_download() as download:
        page.panel.get_by_role("link", name="Download").click()
    assert download.value.path().read_bytes() == (folder / f"{name}.safetensors").read_bytes()
    assert "Finished early" in page.panel.inner_text()
    page.settle()
    assert_apart(page, vue)
    assert not page.page.evaluate("app.graph.nodes.some((n) => n.widgets?.some((w) => w.type === 'progressText'))")

    page.set(TRAINER, name=f"{name} 2")
    page.wait_for_state("idle")
    page.press("Runs")
    page.press(name)
    page.wait_for_state("finished")
    (folder / f"{name}.safetensors").unlink()
    page.panel.get_by_role("link", name="Download").click()
    expect(page.panel).to_contain_text("has been moved or deleted")
    assert page.page.evaluate("window.wasRun") is None
    assert all(url.startswith((host.url, "data:", "blob:")) for url in page.requests)


@pytest.mark.slow
def test_the_buttons_are_in_view_on_a_small_screen(canvas):
    page = canvas(size=(1366, 650), **{"Comfy.Minimap.Visible": True})
    page.open("demo")
    page.set(TRAINER, name="not trained")
    expect(page.panel.get_by_role("button")).to_have_count(5)
    is_on_top = """(button) => {
        const { right, bottom } = button.getBoundingClientRect();
        return document.elementFromPoint(right - 3, bottom - 3) === button;
    }"""
    for button in page.panel.get_by_role("button").all():
        page.page.wait_for_function(is_on_top, arg=button.element_handle(), timeout=20_000)


@pytest.mark.slow
def test_the_panel_follows_the_theme_and_stays_small_at_100_000_steps(canvas, host, name):
    folder = host.base / "output/loras"
    (folder / "sample").mkdir(parents=True, exist_ok=True)
    entries = ({"step": step, "loss": 0.1 + 1 / step + step % 7 / 100} for step in range(1, 100_001))
    (folder / f"{name}.log.jsonl").write_text("\n".join(map(json.dumps, entries)))
    for step, number in itertools.product(range(250, 100_001, 250), range(1, 6)):
        Image.new("RGB", (8, 8)).save(folder / f"sample/{name}-step{step:06}-{number:02}-seed0.png")
    page = canvas()
    page.open("train_lora")
    page.set("Name", value=name)
    page.look_at(TRAINER, 0.8)
    page.wait_for_step(100_000)
    assert page.points("smoothed") <= 512 and page.panel.locator("*").count() < 100
    page.press("1/2")
    expect(page.panel.locator("img")).to_have_attribute("src", re.compile("step100000-05"))
    assert sum("/view?" in url for url in page.requests) <= 5
    page.panel.locator(".anima-plot").hover()
    expect(page.panel.locator(".anima-legend")).to_contain_text(re.compile(r"step 4\d,\d{3}"))

    def is_dark():
        text = page.panel.evaluate("(panel) => getComputedStyle(panel).color")
        return int(re.search(r"\d+", text)[0]) > 128

    assert is_dark()
    page.page.evaluate("app.extensionManager.setting.set('Comfy.ColorPalette', 'light')")
    host.wait_for(lambda: not is_dark())


@in_both_renderers
def test_dropping_a_dataset_on_its_node(canvas, host, name, tmp_path, vue):
    page, source = canvas(vue), draw_pictures(tmp_path / name, 2)
    draw_pictures(source / "more", 1, seed=1)
    status, target = page.page.locator(".anima-status"), host.base / "input" / name
    page.open("check_dataset")
    page.look_at(DATASET, 0.7)
    page.drop(page.point_in(DATASET), source)
    expect(status).to_contain_text(f"3 images and 3 other files added to input/{name}.")
    assert stored(target) == stored(source) and page.get(DATASET, "path") == name

    other = draw_pictures(tmp_path / "other", 3, seed=2)
    (other / "big.png").write_bytes(bytes(2**20 * host.MAX_UPLOAD_MB + 1))
    box = page.page.locator(".anima-report").first.bounding_box()
    page.drop((box["x"] + 20, box["y"] + 20), *other.iterdir())
    expect(status).to_contain_text(re.compile("3 images and 3 other files.*0.png to 0_2.png", re.DOTALL))
    assert (
        "--max-upload-size" in status.inner_text()
        and (target / "0.png").read_bytes() == (source / "0.png").read_bytes()
    )

    page.set(DATASET, path="")
    archive = shutil.make_archive(str(tmp_path / f"{name} zip"), "zip", tmp_path, name)
    page.page.locator(".anima-drop input").set_input_files(archive)
    expect(status).to_contain_text(f"added to input/{name}_zip.")
    assert stored(target.with_name(f"{name}_zip")) == stored(source)
    assert page.page.evaluate("app.graph.nodes.length") == len(TEMPLATES["check_dataset"]().nodes)


def test_an_upload_holds_back_run_and_outlasts_a_change_of_tabs(canvas, host, name, tmp_path):
    page, source, held = canvas(), draw_pictures(tmp_path / name, 2), []
    shutil.make_archive(str(source / "backup"), "zip", draw_pictures(tmp_path / "other", 3))
    (source / "stray.txt").write_text("a caption")
    screen, status = page.page, page.page.locator(".anima-status")

    def let_one_through():
        while not held:
            page.settle()
        held.pop().continue_()

    def switch_to(tab):
        screen.locator(".workflow-tab", has_text=tab).click()
        screen.wait_for_function("(tab) => app.extensionManager.workflow.activeWorkflow.filename === tab", arg=tab)

    page.open("compare_checkpoints")
    page.open("check_dataset")
    page.set("AnimaLoader", **MINIATURE)
    page.look_at(DATASET, 0.7)
    screen.route("**/anima_nodes/upload?*", lambda route: held.append(route))
    page.drop(page.point_in(DATASET), source)
    while not held:
        page.settle()
    switch_to("compare_checkpoints")
    let_one_through()
    let_one_through()
    switch_to("check_dataset")
    expect(status).to_contain_text("Uploading: 5 of")
    assert page.get(DATASET, "path") == name
    page.run()
    expect(page.toast(f"The upload to input/{name} is not done")).to_be_visible()
    let_one_through()
    expect(status).to_contain_text(re.compile("2 images.*backup.zip: a zip inside.*goes with stray.txt", re.DOTALL))
    page.set(DATASET, path=f"input/{name}")
    dataset = next(node for node in page.prompt().values() if node["class_type"] == DATASET)
    assert "2 images" in str(host.run({"1": dataset}).history["outputs"])

    for picture in (host.base / "input" / name).glob("*.png"):
        picture.write_text("damaged")
    page.run()
    expect(page.toast("1.png")).to_be_visible()


def test_approving_a_folder_in_settings(canvas, host, tmp_path):
    page, folder = canvas(), draw_pictures(tmp_path / "mine", 2)
    screen = page.page
    node = {
        "class_type": DATASET,
        "inputs": shipped("check_dataset", AnimaDataset={"path": str(folder)})["4"]["inputs"],
    }
    assert "Settings > Anima Nodes > Dataset folders" in host.run({"1": node}, fails=True).error
    screen.get_by_role("button", name="Settings").first.click()
    screen.get_by_role("dialog").get_by_text("Anima Nodes").click()
    screen.get_by_role("textbox", name=re.compile("^Dataset folders")).fill(str(tmp_path))
    host.wait_for(lambda: host.call("/settings").get("AnimaNodes.DatasetFolders") == str(tmp_path))
    assert "2 images" in host.run({"1": node}).history["outputs"]["1"]["text"][0]
    host.call("/settings", {"AnimaNodes.DatasetFolders": ""})
