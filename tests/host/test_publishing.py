"""Publishing in the host, and drawing a published sample again with stock nodes alone."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import save_file

from anima_core.demo import miniature
from anima_core.interop.comfyui.schemas import inputs_of
from anima_core.interop.comfyui.stock import SCHEMAS
from anima_core.weights.tensor_file import open_weights

from ..helpers import random_lora
from . import graphs as g
from .server import Flow

pytestmark = pytest.mark.host
PUBLISH = "AnimaPublishLoRA"


def test_the_stock_nodes_are_as_the_samples_workflow_assumes(host):
    for kind, assumed in SCHEMAS.items():
        ours, theirs = ([(one.name, one.kind) for one in inputs_of(schema)] for schema in (assumed, host.schemas[kind]))
        assert ours == theirs and assumed["output"] == host.schemas[kind]["output"][: len(assumed["output"])], kind


def zip_of(host, outcome, node_id):
    return host.base / "output/anima_published" / outcome.history["outputs"][str(node_id)]["zip"][0]["file"]["filename"]


def packed(archive, folder):
    with zipfile.ZipFile(archive) as opened:
        (name,) = (name for name in opened.namelist() if name.endswith(".safetensors"))
        return name, open_weights(Path(opened.extract(name, folder)))


def test_the_node_gives_a_zip_reuses_an_identical_one_and_replaces_none(host, name, tmp_path):
    tags = {"ss_tag_frequency": json.dumps({"folder": {"own tag": 1}})}
    save_file(random_lora(miniature.MODEL), host.base / f"models/loras/{name}.safetensors", tags)
    flow, zips = Flow(), []
    models, quick = g.ours(flow), {"width": 32, "height": 32, "steps": 1, "prompts": "[trigger]\nb"}
    node = flow.add(PUBLISH, **models._asdict(), lora_name=f"{name}.safetensors", trigger_word="zork", **quick)
    for strip_tags in ("all but the triggers", "none", False, True):  # saved workflows hold the last two
        node.inputs["strip_tags"] = strip_tags
        outcome = host.run(flow)
        zips.append(zip_of(host, outcome, node.id))
        assert ("own tag" in str(packed(zips[-1], tmp_path)[1].metadata)) == (strip_tags == "none")
        assert len(outcome.history["outputs"][str(node.id)]["images"]) == 2
    assert zips[0] == zips[2] == zips[3] and sorted(zips[0].parent.glob(f"{name}*.zip")) == sorted(zips[:2])
    assert Image.open(zips[0].with_suffix("") / "samples/01.png").info["parameters"].startswith("zork <lora:")
    node.inputs["strip_tags"] = "some"
    assert "all but the triggers" in host.run(flow, fails=True).error
    node.inputs |= {"strip_tags": "none", "model": g.with_lora(flow, models.model, f"{name}.safetensors")}
    assert "Connect the loader's own" in host.run(flow, fails=True).error


@pytest.mark.browser
def test_a_saved_switch_becomes_the_private_choice_on_the_canvas(host, canvas):
    workflow = host.call("/api/workflow_templates/anima-nodes/train_two_characters.json")
    (node,) = (node for node in workflow["nodes"] if node["type"] == PUBLISH)
    node["widgets_values"] = ["a.safetensors", "", "", "", "", False, "mine", "", "", 0, 0, 12, 4.0, 0, "fixed"]
    (page := canvas()).load(workflow)
    values = [page.get(PUBLISH, widget) for widget in ("strip_tags", "name", "steps", "force")]
    assert values == ["all but the triggers", "mine", 12, False]


@pytest.mark.browser
def test_a_dropped_sample_is_drawn_again(host, stock_files, narrow_model, name, canvas):
    save_file(random_lora(narrow_model), host.base / f"models/loras/{name}.safetensors")
    flow, quick = Flow(), {"width": 64, "height": 48, "steps": 2, "prompts": "[trigger], a (star:1.2) --d 5 --fs 2"}
    flow.add(
        PUBLISH, **g.stock(flow, stock_files)._asdict(), lora_name=f"{name}.safetensors", trigger_word="z (z)", **quick
    )
    host.run(flow)
    (sample,) = host.base.glob(f"output/anima_published/{name}-*/samples/01.png")
    page = canvas()
    page.drop((700, 800), sample)
    page.page.wait_for_function("app.graph.nodes.some((node) => node.type === 'ModelSamplingAuraFlow')")
    prompt, stored = page.prompt(), json.loads(Image.open(sample).info["prompt"])
    assert {key: node["inputs"] for key, node in prompt.items()} == {
        key: node["inputs"] for key, node in stored.items()
    }

    def difference():
        (shown,) = host.run(prompt).history["outputs"].values()
        again = Image.open(host.base / "output" / shown["images"][0]["filename"])
        return np.abs(np.array(again, int) - np.array(Image.open(sample))).max()

    assert difference() <= 1
    next(node for node in prompt.values() if "lora_name" in node["inputs"])["inputs"]["strength_model"] = 0
    assert difference() > 10
