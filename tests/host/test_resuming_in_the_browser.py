"""Resume on the page, and what a new tab shows of a finished run."""

import pytest

from ..evaluation.kit import tiny_dinov2
from ..training.kit import logged
from . import graphs as g
from .test_browser import TRAINER, expect
from .test_evaluating import EVALUATE, QUICK, result_of, small

pytestmark = [pytest.mark.host, pytest.mark.browser]


def paused(page, host, name):
    page.open("train_lora")
    page.set("AnimaLoader", **g.MINIATURE)
    page.set("Name", value=name)
    page.set("Trigger word", value="zork")
    page.set("AnimaDataset", path=name, resolution=32)
    page.set(TRAINER, steps=1_000_000, rank=2)
    page.set("AnimaPreviewSettings", steps=1, every=0, at_start=False)
    page.set("AnimaSaveSettings", every=0)
    page.look_at(TRAINER, 0.8)
    page.run()
    page.wait_for_step(1)
    return pause(page, host)


def pause(page, host):
    page.press("Pause")
    page.wait_for_state("paused")
    host.wait_until_idle()
    return page.step


def test_resume_goes_on_with_a_corrected_caption_and_from_another_workflow(canvas, host, folder, name):
    page = canvas()
    step = paused(page, host, name)
    (folder / "0.txt").write_text("a corrected caption")
    page.press("Resume")
    expect(page.panel).to_contain_text(f"It goes on from step {step} with that, as {name}_2")
    page.wait_for_step(step + 1)
    later = pause(page, host)
    assert [entry["step"] for entry in logged(result_of(host, f"{name}_2"))] == list(range(1, later + 1))

    page.open("train_slider")
    page.look_at(TRAINER, 0.8)
    page.press("Runs")
    page.press(f"{name}_2")
    page.wait_for_state("paused")
    page.press("Resume")
    page.wait_for_state("training")
    assert page.page.evaluate("app.extensionManager.workflow.activeWorkflow.filename") == f"{name}_2"
    assert page.get("AnimaDataset", "path") == name
    page.wait_for_step(later + 1)
    pause(page, host)


@pytest.mark.parametrize("vue", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["canvas", "vue"])
def test_a_new_tab_shows_the_sheet_and_the_zip_of_its_run_and_of_no_other(canvas, host, folder, name, vue):
    tiny_dinov2(host.base / "models/clip_vision" / QUICK["encoder"])
    host.run(small(g.SEPARATE_NODES, name, AnimaTrainLoRA={"steps": 2, "rank": 2, "auto_learning_rate": False}))
    page = canvas(vue)
    page.open(g.SEPARATE_NODES)
    page.set("Name", value=name)
    page.look_at("AnimaPublishLoRA", 0.7)
    link = page.page.locator(".anima-exported a")
    expect(link).to_contain_text(f"Download {name}-step")
    page.look_at(EVALUATE, 0.7)
    assert "cannot see" in page.page.locator(".anima-table").input_value()
    is_drawn = "app.graph.nodes.some((node) => node.imgs?.length) || document.querySelector('img[src*=\"scores.png\"]')"
    page.page.wait_for_function(is_drawn)
    page.set("Name", value=f"{name} 2")
    expect(page.page.locator(".anima-table")).to_have_value("")
    expect(link).to_be_hidden()
