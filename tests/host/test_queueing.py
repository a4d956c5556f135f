"""Mistakes that can be seen when a workflow is queued are refused then: once, at their node, and with a remedy."""

import pytest

from . import graphs as g
from .server import Flow

pytestmark = pytest.mark.host


def refusal(host, flow):
    (only,) = host.run(flow, fails=True).refusals
    return only


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("", "has no path"),
        ("absent", "no dataset at"),
        ("empty", "no image"),
        ("bad.toml", "bad.toml"),
        ("..", "Settings"),
    ],
)
def test_a_datasets_path(host, path, message):
    (host.base / "input/empty").mkdir(exist_ok=True)
    (host.base / "input/bad.toml").write_text("[[datasets]\n")
    flow = Flow()
    flow.add("AnimaDataset", path=path)
    node, blamed, text = refusal(host, flow)
    assert (node, blamed) == ("AnimaDataset", "path") and message in text


@pytest.mark.parametrize(
    ("socket", "settings", "inputs", "blamed", "message"),
    [
        ("optimizer", "Optimizer", {"optimizer": "Prodigy"}, "TrainLoRA", "Set that to 1"),
        ("optimizer", "Optimizer", {"arguments": "what"}, "OptimizerSettings", "arguments"),
        ("noise", "Noise", {"min_timestep": 900, "max_timestep": 100}, "NoiseSettings", "below max_timestep"),
        ("memory", "Memory", {"fused_backward_pass": True}, "TrainLoRA", "for full fine-tunes"),
    ],
)
def test_settings_alone_and_together(host, folder, name, socket, settings, inputs, blamed, message):
    flow = Flow()
    models, given = g.ours(flow), flow.add(f"Anima{settings}Settings", **inputs)
    named = flow.add("PrimitiveString", value=name)[0]
    g.trained(flow, models.model, g.cached(flow, models, folder), named, **{socket: given[0]})
    node, _, text = refusal(host, flow)
    assert node == f"Anima{blamed}" and message in text


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("PrimitiveString", {"value": "a/b"}, "cannot be a file name"),
        ("AnimaTrainLoRA", {"rank": 0}, "rank"),
        ("AnimaPreviewSettings", {"prompts": "a cat --z 3"}, "Line 1"),
        ("AnimaCaptionSettings", {"encoding": "klingon"}, "cp932"),
        ("AnimaCacheDataset", {"vae": None}, "Connect the loader's vae"),
        ("AnimaCacheDataset", {"text_encoder": None}, "Connect the loader's text_encoder"),
        ("AnimaCompareCheckpoints", {"strengths": "0,5"}, "decimal comma"),
        ("AnimaCompareCheckpoints", {"run": "never trained"}, "no LoRA or model called"),
    ],
)
def test_mistakes_in_a_template(host, folder, name, kind, changes, message):
    usual = {"AnimaLoader": g.MINIATURE, "AnimaDataset": {"path": name, "resolution": 64}}
    if kind == "AnimaCompareCheckpoints":
        usual["AnimaTrainLoRA"] = {"steps": 0}  # the host would run a training that has no fault
    prompt = g.shipped("train_lora", **usual | {kind: changes})
    for node in prompt.values():
        node["inputs"] = {key: value for key, value in node["inputs"].items() if value is not None}
    assert any(message in text for _, _, text in host.run(prompt, fails=True).refusals)


def test_what_only_the_run_can_tell_is_left_to_it(host, folder, name):
    flow = Flow()
    path = flow.add("StringConcatenate", string_a=name[:3], string_b=name[3:])[0]
    node = flow.add("AnimaDataset", path=path, resolution=64)
    assert "3 images" in host.run(flow).text(node)
    path.node.inputs["string_b"] = "absent"
    outcome = host.run(flow, fails=True)
    assert not outcome.refusals and "no dataset at" in outcome.error
