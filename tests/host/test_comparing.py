"""The grid of checkpoints."""

import numpy as np
import pytest
import torch
from PIL import Image

from anima_core.evaluation.grid import Heading, Row, labelled_grid

from . import graphs as g
from .server import Flow

pytestmark = pytest.mark.host


def compared(flow, models, run, **inputs):
    usual = {"prompts": g.PROMPT, "negative": g.NEGATIVE, "steps": 4, "seed": 7, "width": 64, "height": 64}
    node = flow.add("AnimaCompareCheckpoints", **models._asdict(), run=run, **usual | inputs)
    flow.keep(grid=node[0])
    return node


def keep_picture(flow, models, name, model):
    latent = g.ksampler(flow, model, g.prompts(flow, models))
    flow.keep(**{name: flow.add("WanVAEDecode", vae=models.vae, latent=latent)[0]})


def levels_apart(outcome, title, headings, rows):
    def picture(name):
        return Image.fromarray((outcome[name][0] * 255).round().to(torch.uint8).numpy())

    wanted = labelled_grid(
        title, list(map(Heading, headings)), [Row(k, list(map(picture, v))) for k, v in rows.items()]
    )
    return np.abs(np.asarray(wanted, float) - outcome["grid"][0].numpy() * 255).max()


def test_each_cell_is_what_the_stock_loader_and_ksampler_draw(host, folder, name):
    flow = Flow()
    models = g.ours(flow)
    saving = flow.add("AnimaSaveSettings", every=3)[0]
    training = g.trained(flow, models.model, g.cached(flow, models, folder), name, saving=saving, learning_rate=0.02)
    node = compared(flow, models, training[3])
    assert f"step 3: {name}-step000003.safetensors" in host.run(flow).text(node)

    flow = Flow()
    models = g.ours(flow)
    node = compared(flow, models, f"{name}-step000003.safetensors", strengths="0.5, 1")
    keep_picture(flow, models, "base", models.model)
    for column, file in enumerate((f"{name}-step000003.safetensors", f"{name}.safetensors")):
        for strength in (0.5, 1):
            loader = flow.add("LoraLoaderModelOnly", model=models.model, lora_name=file, strength_model=strength)
            keep_picture(flow, models, f"{column} {strength}", loader[0])
    outcome, headings = host.run(flow), ["base model", "step 3", "step 6, final"]
    rows = {f"strength {s}: {g.PROMPT}": ["base", f"0 {s}", f"1 {s}"] for s in (0.5, 1)}
    swapped = {label: [base, last, first] for label, (base, first, last) in rows.items()}
    assert levels_apart(outcome, name, headings, rows) < 3 < 30 < levels_apart(outcome, name, headings, swapped)

    assert not host.run(flow).ran(node)
    flow = Flow()
    node = compared(flow, g.ours(flow), name.upper(), checkpoints=1)
    assert "1 of 2 checkpoints" in host.run(flow).text(node)
    (host.base / f"output/loras/{name}.safetensors").unlink()
    assert host.run(flow).text(node).startswith("step 3: ")
    node.inputs["run"] = name[:-1]
    assert f"Did you mean {name}" in host.run(flow, fails=True).error


def test_a_fine_tunes_checkpoints_are_loaded_whole(host, folder, name):
    flow = Flow()
    models = g.ours(flow)
    cache = g.cached(flow, models, folder)[0]
    tuned = flow.add("AnimaFineTune", model=models.model, cache=cache, name=name, steps=2, learning_rate=0.001)
    node = compared(flow, models, tuned[2])
    keep_picture(flow, models, "base", models.model)
    keep_picture(flow, models, "tuned", tuned[0])
    outcome = host.run(flow)
    assert levels_apart(outcome, name, ["base model", "step 2, final"], {g.PROMPT: ["base", "tuned"]}) < 3
    assert "Anima Save Settings" in outcome.text(node) and not torch.equal(outcome["base"], outcome["tuned"])
    assert host.call(f"/anima_nodes/run?kind=diffusion_models&name={name}")["result"]["subfolder"] == "diffusion_models"
    node.inputs["strengths"] = "0.5"
    assert "Set its strength to 1" in host.run(flow, fails=True).error
