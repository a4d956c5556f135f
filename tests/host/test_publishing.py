"""Publishing in the host, and drawing a published sample again with stock nodes alone."""

import json
import zipfile

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import save_file

from anima_core.demo import miniature
from anima_core.interop.comfyui.schemas import inputs_of
from anima_core.interop.comfyui.stock import SCHEMAS

from ..helpers import random_lora
from . import graphs as g
from .server import Flow

pytestmark = pytest.mark.host
PUBLISH = "AnimaPublishLoRA"


def test_the_stock_nodes_are_as_the_samples_workflow_assumes(host):
    for kind, assumed in SCHEMAS.items():
        ours, theirs = ([(one.name, one.kind) for one in inputs_of(schema)] for schema in (assumed, host.schemas[kind]))
        assert ours == theirs and assumed["output"] == host.schemas[kind]["output"][: len(assumed["output"])], kind


def test_the_node_gives_a_zip_and_replaces_no_earlier_one(host, name):
    save_file(random_lora(miniature.MODEL), host.base / f"models/loras/{name}.safetensors")
    flow = Flow()
    models, small = g.ours(flow), {"width": 32, "height": 32, "steps": 1, "prompts": "[trigger]\nb"}
    node = flow.add(PUBLISH, **models._asdict(), lora_name=f"{name}.safetensors", trigger_word="zork", **small)
    for title, folder in (("One", name), ("Two", f"{name}_2")):
        node.inputs["title"] = title
        shown = host.run(flow).history["outputs"][str(node.id)]
        with zipfile.ZipFile(host.base / "output/anima_published" / shown["zip"][0]["file"]["filename"]) as archive:
            assert f"# {title}" in archive.read(f"{folder}/README.md").decode() and len(archive.namelist()) == 6
    node.inputs["model"] = g.with_lora(flow, models.model, f"{name}.safetensors")
    assert "Connect the loader's own" in host.run(flow, fails=True).error


@pytest.mark.browser
def test_a_dropped_sample_is_drawn_again(host, stock_files, narrow_model, name, canvas):
    save_file(random_lora(narrow_model), host.base / f"models/loras/{name}.safetensors")
    flow, small = Flow(), {"width": 64, "height": 48, "steps": 2, "prompts": "[trigger], a (star:1.2) --d 5 --fs 2"}
    flow.add(
        PUBLISH, **g.stock(flow, stock_files)._asdict(), lora_name=f"{name}.safetensors", trigger_word="z (z)", **small
    )
    host.run(flow)
    page, sample = canvas(), host.base / f"output/anima_published/{name}/samples/01.png"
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
