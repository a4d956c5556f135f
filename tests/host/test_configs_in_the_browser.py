"""Dropping configs on ComfyUI's own page."""

import shutil

import pytest

from ..helpers import ROOT
from .test_browser import assert_apart, expect
from .test_configs import DATA, LORA, MANY, PROMPTS, Dropped

pytestmark = [pytest.mark.host, pytest.mark.browser]


def test_dropping_on_the_page(canvas, host, folder, tmp_path):
    page, markup = canvas(), "<img src=x> [a](b) **c**"
    texts = {"run.toml": f"{LORA}{MANY}training_comment = '{markup}'", "prompts.txt": PROMPTS}
    texts |= {"data.toml": DATA.format(folder=folder), "bad.toml": f"'{markup}' = 1\nseed = 'x'"}
    for file, text in texts.items():
        (tmp_path / file).write_text(text)
    shutil.copy(ROOT / "workflows/doctor.json", tmp_path)
    tabs = "app.extensionManager.workflow.openWorkflows.map((one) => one.filename)"

    def drop(*files, tab):
        page.drop((700, 70), *(tmp_path / file for file in files))
        page.page.wait_for_function(f"(tab) => {tabs}.includes(tab) && !app.extensionManager.spinner", arg=tab)
        page.settle()

    drop("run.toml", "prompts.txt", "doctor.json", tab="doctor")
    drop("data.toml", tab="run (2)")
    assert page.page.evaluate(tabs)[-3:] == ["run", "doctor", "run (2)"]
    expected = Dropped(host, texts["run.toml"], data_toml=texts["data.toml"], prompts_txt=PROMPTS)
    shown = {key: {part: node[part] for part in ("class_type", "inputs")} for key, node in page.prompt().items()}
    assert shown == expected.prompt and markup in page.get("Left out", "text")
    assert_apart(page, vue=False)
    page.page.evaluate("app.extensionManager.setting.set('Comfy.VueNodes.Enabled', true)")
    drop("run.toml", "prompts.txt", "data.toml", tab="run (3)")
    assert_apart(page, vue=True)

    page.drop((700, 70), tmp_path / "bad.toml")
    dialog = page.page.locator(".anima-problems")
    expect(dialog).to_contain_text(markup)
    expect(dialog).to_contain_text("seed is 'x'")
    page.page.keyboard.press("Escape")
    expect(dialog).to_have_count(0)
