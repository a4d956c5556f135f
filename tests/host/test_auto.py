"""Make Anima LoRA, on the toy model with a tiny DINOv2."""

import zipfile

import pytest

from anima_core.interop.run_file import read_run_file

from ..helpers import draw_pictures
from . import graphs as g
from .server import Flow
from .test_evaluating import QUICK, encoder, id_of, panel, result_of  # noqa: F401

pytestmark = pytest.mark.host
AUTO = "AnimaAutoLoRA"
SHORT = {"steps": 2, "resolution": 32, "learning_rate": 0.01, "force": True}


def flow_for(name, **inputs):
    flow = Flow()
    models = g.ours(flow, precision="auto")
    evaluation = flow.add("AnimaEvaluationSettings", **models.encoders, **QUICK)[0]
    inputs = {"path": name, "trigger_word": name, "evaluation": evaluation, **SHORT, **inputs}
    return flow, models, flow.add(AUTO, **models._asdict(), **inputs)


def test_settings_nodes_override_the_recipe_only_where_they_are_changed(host, folder, name):
    flow, models, node = flow_for(name)
    node.inputs |= {
        "optimizer": flow.add("AnimaOptimizerSettings", weight_decay=0.2)[0],
        "noise": flow.add("AnimaNoiseSettings")[0],
        "adapter": flow.add("AnimaAdapterSettings", dropout=0.1)[0],
        "preservation": flow.add("AnimaPreservationSettings", text_encoder=models.text_encoder)[0],
        "saving": flow.add("AnimaSaveSettings", author="me")[0],
        "captions": flow.add("AnimaCaptionSettings", suffix="flat")[0],
        "pictures": flow.add("AnimaPictureSettings", flip=True)[0],
    }
    flow.keep(latents=g.euler(flow, node[0], g.prompts(flow, models), steps=1))
    shown = host.run(flow).history["outputs"][str(node.id)]
    run = read_run_file(result_of(host, name).with_suffix(".run.toml"), pytest.fail)
    settings = run.settings
    assert (settings.optimizer.weight_decay, settings.lora.dropout, settings.output.about.author) == (0.2, 0.1, "me")
    assert run.sources[0].pictures.flip and run.sources[0].captions.suffix == "flat"
    assert (settings.optimizer.ema_decay, settings.noise.discrete_flow_shift, settings.lora.rank) == (0.98, 3, 16)
    assert settings.preservation.weight < 1 and settings.saving.every_steps == 1
    assert shown["zip"][0]["file"]["filename"] == panel(host, name)["published"]["file"]["filename"]
    assert not host.run(flow).ran(node)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({}, "has no path"), ({"path": "."}, "needs a trigger word"), ({"path": "/etc"}, "outside")],
)
def test_the_template_says_what_it_needs_when_it_is_queued(host, folder, changes, message):
    assert (
        message in host.run(g.shipped("train_auto", AnimaLoader=g.MINIATURE, AnimaAutoLoRA=changes), fails=True).error
    )


@pytest.mark.browser
@pytest.mark.parametrize("vue", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["canvas", "vue"])
def test_a_drop_and_a_word_end_in_a_download_without_scrolling(canvas, host, name, tmp_path, vue):
    from playwright.sync_api import expect

    page = canvas(vue, size=(1920, 950))
    page.open("train_auto")
    page.set("AnimaLoader", **g.MINIATURE)
    zone = page.page.locator(".anima-drop")
    expect(zone).to_be_in_viewport(ratio=1)
    box = zone.bounding_box()
    page.drop((box["x"] + 40, box["y"] + 20), draw_pictures(tmp_path / name, 2))
    expect(zone).to_contain_text("2 images")
    page.set(AUTO, trigger_word=name, **SHORT)
    page.load(page.page.evaluate("app.graph.serialize()"))
    prompt = page.prompt()
    node = prompt[id_of(prompt, AUTO)]["inputs"]
    assert (node["path"], node["kind"], node["trigger_word"]) == (name, "character", name)
    quick = flow_for(name)[0].for_api(host.schemas)["2"]
    quick["inputs"] |= {key: node[key] for key in ("text_encoder", "vae")}
    node["evaluation"] = ["quick", 0]
    host.run(prompt | {"quick": quick})

    link = page.panel.locator(".anima-foot a")
    expect(link).to_be_in_viewport(ratio=1)
    expect(page.panel.locator(".anima-stages [data-place=done]")).to_have_count(4)
    with page.page.expect_download() as download:
        link.click()
    assert f"{name}/{name}.safetensors" in zipfile.ZipFile(download.value.path()).namelist()
    if vue:
        return
    zone.get_by_role("button", name="Edit dataset").click()
    expect(page.page.frame_locator(".anima-editor iframe").get_by_text("2 images").first).to_be_visible()
    page.page.keyboard.press("Escape")
    page.press("Open as full workflow")
    page.page.wait_for_function("app.graph.nodes.some((node) => node.type === 'AnimaPublishLoRA')")
    page.set("AnimaPublishLoRA", force=True, steps=1)
    assert "This run is already finished" in host.run(page.prompt()).log
