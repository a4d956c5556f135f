"""The way from a folder to a zip in each language. It leaves screenshots in the test's folder."""

import json
import re
import zipfile

import pytest

from tools.workflows.translations import LOCALES, node_texts

from ..curation.kit import scrape
from ..test_translations import LANGUAGES, catalog
from . import graphs as g
from .test_auto import AUTO, SHORT, flow_for
from .test_evaluating import encoder, id_of  # noqa: F401

pytestmark = pytest.mark.host
WORDS = {"zh": ("我的角色", "猫耳"), "ja": ("私のキャラ", "猫耳"), "ko": ("내캐릭터", "고양이")}
"""A folder's name, which is also the trigger word, and a word to type."""
ENGLISH = re.compile(r"\b(the|an?|of|to|is|are|it|and|not|with|step|images?|Download|Remove|Show|Add)\b(?![./])")
CUT_OFF = """(root) => [...root.querySelectorAll("button, th, .anima-state, .anima-stages span")]
    .filter((one) => one.scrollWidth > one.clientWidth + 1 || one.scrollHeight > one.clientHeight + 2)
    .map((one) => one.textContent)"""


@pytest.mark.parametrize("language", LANGUAGES)
def test_a_nodes_changed_text_needs_a_new_translation(host, language):
    assert set(json.loads((LOCALES / language / "nodes.json").read_bytes())) == set(node_texts(host.schemas))


@pytest.mark.browser
@pytest.mark.parametrize("vue", [False, True], ids=["canvas", "vue"])
@pytest.mark.parametrize("language", LANGUAGES)
def test_the_way_from_a_folder_to_a_zip_is_translated(canvas, host, name, tmp_path, language, vue):
    from playwright.sync_api import expect

    said = catalog(language)
    trigger = WORDS[language][0] + name
    typed = WORDS[language][1]
    page = canvas(vue, size=(1920, 950), **{"Comfy.Locale": language})
    zone = page.page.locator(".anima-drop")

    def look(moment, *parts):
        page.page.screenshot(path=tmp_path / f"{language}-{moment}.png")
        for part in parts:
            assert not ENGLISH.findall(part.inner_text()), part.inner_text()
            assert part.evaluate(CUT_OFF) == []

    page.open("train_auto")
    page.set("AnimaLoader", **g.MINIATURE)
    assert not ENGLISH.findall(page.with_node("MarkdownNote", "node.widgets[0].value").partition("- [")[0])
    assert not page.with_node(AUTO, "node.title + node.widgets.find((w) => w.name === 'kind').label").isascii()
    box = zone.bounding_box()
    (scrape(tmp_path / trigger) / "clip.txt").write_text(typed, encoding="utf-8")
    page.drop((box["x"] + 40, box["y"] + 20), tmp_path / trigger)
    expect(zone).to_contain_text(f"input/{trigger}", timeout=60_000)
    page.run()
    toast = page.toast("zorbo")
    expect(toast).to_contain_text(said["character"])
    look("refused", zone, page.panel, toast)
    page.page.keyboard.press("Escape")

    zone.get_by_role("button", name=said["Edit dataset"]).click()
    editor = page.page.frame_locator(".anima-editor iframe")
    expect(editor.locator("[data-kind=blank]")).to_contain_text(said["Blank"])
    editor.locator(".cell", has_text="good0.png").click()
    caption = editor.locator("#caption")
    caption.fill("")
    keys = page.context.new_cdp_session(page.page)
    keys.send("Input.imeSetComposition", {"text": "neko", "selectionStart": 4, "selectionEnd": 4})
    keys.send("Input.dispatchKeyEvent", {"type": "rawKeyDown", "key": "Enter", "windowsVirtualKeyCode": 229})
    keys.send("Input.insertText", {"text": typed})
    expect(editor.locator(".detail h2")).to_have_text("good0.png")
    expect(caption).to_have_value(typed)
    caption.press("Enter")
    host.wait_for(lambda: (host.base / "input" / trigger / "good0.txt").read_text("utf-8") == f"{typed}\n", 30)
    editor.locator("[data-kind=blank] button").last.click()
    expect(editor.locator("footer [role=status]")).to_contain_text("blank.png")
    look("editor", *editor.locator("body > header, .fixes ol, .shared, main, footer").all())
    editor.locator("[data-kind=sheet] button").last.click()
    expect(editor.locator(".retouching canvas")).to_be_visible()
    look("cropping", editor.locator(".retouching"))
    editor.get_by_role("button", name=said["Cancel"], exact=True).click()
    editor.get_by_role("button", name=said["Close"], exact=True).click()

    page.set(AUTO, trigger_word=trigger, **SHORT | {"steps": 12})
    prompt = page.prompt()
    node = prompt[id_of(prompt, AUTO)]["inputs"]
    assert node["kind"] == "character"
    quick = flow_for(name)[0].for_api(host.schemas)["2"]
    quick["inputs"] |= {key: node[key] for key in ("text_encoder", "vae")}
    node["evaluation"] = ["quick", 0]
    host.run(prompt | {"quick": quick}, meanwhile=lambda: (page.wait_for_step(2), look("training", page.panel)))
    with page.page.expect_download() as download:
        page.panel.locator(".anima-foot a").click()
    assert f"{trigger}/{trigger}.safetensors" in zipfile.ZipFile(download.value.path()).namelist()
    look("finished", page.panel)

    page.open("check_dataset")
    page.set("AnimaDataset", path=trigger, resolution=32, trigger_word=trigger)
    page.look_at("AnimaDataset")
    page.run()
    report = page.page.locator(".anima-report").first
    expect(report).to_have_value(re.compile(said["Texts as they are trained:"]), timeout=60_000)
    assert not ENGLISH.findall(report.input_value()), report.input_value()
    look("report")

    page.page.evaluate("app.ui.settings.setSettingValueAsync('Comfy.Locale', 'fr')")
    expect(zone.get_by_role("button", name="Edit dataset")).to_be_visible(timeout=60_000)
