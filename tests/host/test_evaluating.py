"""Scoring checkpoints on the canvas, with a tiny DINOv2 of random weights."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import save_file

from anima_core.demo import miniature
from anima_core.evaluation.scoring.store import scores_path, stored_report
from anima_core.interop.run_file import read_run_file
from anima_core.weights.tensor_file import open_weights

from ..conformance.kit import error
from ..evaluation.kit import tiny_dinov2
from ..helpers import draw_pictures, random_lora
from . import graphs as g
from .server import Flow
from .test_configs import LORA, Dropped
from .test_publishing import PUBLISH, packed, zip_of

pytestmark = pytest.mark.host
EVALUATE, SETTINGS, TRAINER = "AnimaEvaluateCheckpoints", "AnimaEvaluationSettings", "AnimaTrainLoRA"
QUICK = {"encoder": "mine/tiny dino", "images": 2, "steps": 1, "size": 32, "cfg": 1.0}


@pytest.fixture(scope="module", autouse=True)
def encoder(host):
    return tiny_dinov2(host.base / "models/clip_vision" / QUICK["encoder"])


def scoring(flow, models, **settings):
    return flow.add(SETTINGS, **models.encoders, **QUICK | settings)[0]


def small(template, name, **changes):
    usual = {
        "AnimaLoader": g.MINIATURE,
        "Name": {"value": name},
        "AnimaDataset": {"path": name, "resolution": 32},
        TRAINER: {"steps": 4, "rank": 2, "batch_size": 1},
        "AnimaSaveSettings": {"every": 2},
        "AnimaPreviewSettings": {"steps": 1, "at_start": False},
        SETTINGS: QUICK,
        "AnimaPublishLoRA": {"steps": 1, "force": True},
    }
    return g.shipped(template, **usual | changes)


def id_of(prompt, kind):
    return [key for key, node in prompt.items() if node["class_type"] == kind][-1]


def result_of(host, name):
    return host.base / f"output/loras/{name}.safetensors"


def samples(host):
    return {path: path.stat().st_mtime_ns for path in host.base.glob("output/loras/sample/*.samples")}


def panel(host, name):
    return host.call(f"/anima_nodes/run?kind=loras&name={name}")


@pytest.fixture(scope="module")
def auto(host, encoder):
    """A run of the separate nodes."""
    draw_pictures(host.base / "input/auto", 3)
    prompt = small(g.SEPARATE_NODES, "auto", **{"Trigger word": {"value": "zork"}})
    return host.run(prompt).history["outputs"][id_of(prompt, EVALUATE)]


def test_the_separate_nodes_end_in_a_recommendation(host, auto):
    settings = read_run_file(result_of(host, "auto").with_suffix(".run.toml"), lambda note: None).settings
    assert settings.optimizer.auto_rate and settings.preservation.weight and settings.evaluation.in_training
    report, (text,) = stored_report(result_of(host, "auto")), auto["text"]
    assert [one.step for one in report.checkpoints] == [2, 4] and list(report.base.likeness_by_trigger) == ["zork"]
    assert report.recommended.name in text.splitlines()[0] and report.reason in text and "cannot see" in text
    assert (host.base / "temp" / auto["images"][0]["filename"]).exists()
    assert len(json.loads(scores_path(report.result).read_text())["evaluations"]) == 1


def test_without_a_trigger_they_are_always_on(host, folder, name):
    for caption in folder.glob("*.txt"):
        caption.write_text(f"1girl, solo, long hair, hat {caption.stem}")
    prompt = small(
        g.SEPARATE_NODES, name, trigger="", AnimaTrainLoRA={"steps": 2, "rank": 2, "auto_learning_rate": False}
    )
    outcome = host.run({key: node for key, node in prompt.items() if node["class_type"] != "AnimaPublishLoRA"})
    assert list(stored_report(result_of(host, name)).base.likeness_by_trigger) == [""]
    (preview,) = json.loads(result_of(host, name).with_suffix(".prompts.json").read_text())
    assert preview["prompt"] == "masterpiece, best quality, safe, outdoors" and "nothing is preserved" in outcome.log


def test_they_pack_what_they_trained_and_only_if_that_has_learned(host, folder, name, tmp_path):
    other = host.base / f"models/loras/{name}.safetensors"
    save_file(random_lora(miniature.MODEL), other)
    os.utime(other, (2**32, 2**32))  # it has the run's name, and is the newer file
    idle = {"steps": 1, "rank": 2, "auto_learning_rate": False, "learning_rate": 1e-8}
    prompt = small(g.SEPARATE_NODES, name, AnimaTrainLoRA=idle, AnimaPublishLoRA={"steps": 1, "prompts": "a"})
    assert "learned nothing. No checkpoint looks more like" in host.run(prompt, fails=True).error
    assert not list(host.base.glob(f"output/anima_published/{name}*"))
    node_id = id_of(prompt, PUBLISH)
    prompt[node_id]["inputs"]["force"] = True
    for run in (prompt[id_of(prompt, EVALUATE)]["inputs"]["run"], name):
        prompt[id_of(prompt, EVALUATE)]["inputs"]["run"] = run
        member, weights = packed(zip_of(host, host.run(prompt), node_id), tmp_path)
        assert member == f"{name}/{name}.safetensors"
        assert weights.digest() == open_weights(result_of(host, name)).digest()


def test_a_preview_lora_changes_the_scored_images(host, auto, name):
    save_file(random_lora(miniature.MODEL), host.base / f"models/loras/{name}.safetensors")
    for file in host.base.glob("output/loras/auto*"):  # so that the other tests' scores stay as they are
        shutil.copy(file, file.with_name(file.name.replace("auto", f"{name}_run")))
    flow = Flow()
    models = g.ours(flow, precision="auto")
    for key, strength in (("off", 0.0), ("on", 1.0)):
        fast = flow.add("AnimaFastPreviewSettings", lora_name=f"{name}.safetensors", strength=strength, steps=2)[0]
        flow.keep(**{key: flow.add(EVALUATE, **models._asdict(), run=f"{name}_run", fast_previews=fast)[2]})
    outcome = host.run(flow)
    assert not torch.equal(outcome["on"], outcome["off"])


def test_the_panel_has_the_measured_rate(host, auto):
    shown = panel(host, "auto")
    assert f"The automatic learning rate is {shown['measured_rate']:g}." in shown["notes"]


def test_the_panel_has_scores_while_it_trains_and_cancel_keeps_them(host, folder, name):
    prompt = small(g.SEPARATE_NODES, name, AnimaTrainLoRA={"steps": 10**6, "rank": 2, "auto_learning_rate": False})

    def cancel():
        shown = host.wait_for(lambda: (shown := panel(host, name)) and shown["scores"] and shown, 60)
        host.call("/interrupt", {})
        assert shown["state"] == "training" and shown["recommended"]["filename"].startswith(f"{name}-step")

    assert host.run(prompt, fails=True, meanwhile=cancel).interrupted
    assert panel(host, name)["state"] == "stopped" and panel(host, name)["scores"]


def test_its_name_is_enough_nothing_is_sampled_again_and_the_stock_loader_takes_the_file(host, auto):
    flow, before = Flow(), samples(host)
    models = g.ours(flow, precision="auto")
    node, texts = flow.add(EVALUATE, **models._asdict(), run="auto"), g.prompts(flow, models)
    stock = g.with_lora(flow, models.model, node[1])
    drawn = {"ours": node[0], "stock": stock, "base": models.model}
    flow.keep(sheet=node[2], **{kind: g.euler(flow, model, texts, steps=1) for kind, model in drawn.items()})
    got = host.run(flow)
    assert samples(host) == before and got.text(node) == auto["text"][0]
    assert error(got["ours"], got["stock"]) < 1e-5 and not torch.equal(got["ours"], got["base"])
    assert got["sheet"].shape[1] > 400


def test_two_characters_each_get_a_likeness_and_a_preview(host, folder, name):
    draw_pictures(folder.with_name(f"{name}_b"), 2, seed="b")
    words = {"First trigger word": {"value": "zuno"}, "Second trigger word": {"value": "brix"}}
    prompt = small("train_two_characters", name, **words)
    prompt[id_of(prompt, "AnimaDataset")]["inputs"]["path"] = f"{name}_b"
    prompt[id_of(prompt, TRAINER)]["inputs"] |= {"steps": 1, "auto_learning_rate": False}
    host.run(prompt)
    shown = panel(host, name)
    assert shown["scores"]["triggers"] == ["zuno", "brix"]
    assert [["zuno" in text, "brix" in text] for text in shown["prompts"]] == [[True, False], [False, True]]


def test_a_run_that_was_not_scored_in_training_is_sampled_and_its_panel_follows(host, folder, name):
    flow = Flow()
    models = g.ours(flow)
    training = g.trained(flow, models.model, g.cached(flow, models, name, resolution=32), name, steps=1)
    host.run(flow)
    assert panel(host, name)["scores"] is None
    lines = "a [trigger] star\r\n\r\na ring"
    node = flow.add(EVALUATE, **models._asdict(), run=training[3], evaluation=scoring(flow, models, prompts=lines))
    host.run(flow)
    shown = panel(host, name)
    assert shown["recommended"]["filename"] == f"{name}.safetensors" and shown["sheet"]["filename"].endswith(".png")
    assert shown["scores"]["checkpoints"][0]["drift"] > 0 and str(host.base) not in json.dumps(shown["scores"])

    node.inputs["model"] = training[0]
    assert "Connect the loader's model" in host.run(flow, fails=True).error


def test_a_runs_dataset_is_read_only_where_a_workflow_may(host, auto, name, tmp_path):
    result, elsewhere = result_of(host, "auto"), draw_pictures(tmp_path / "private", 2)
    (place := host.base / "models/loras" / name).mkdir()
    shutil.copy(result, place / f"{name}.safetensors")
    flow = Flow()
    models = g.ours(flow)
    node = flow.add(EVALUATE, **models._asdict(), run=name, evaluation=scoring(flow, models))
    assert "Connect Anima Dataset" in host.run(flow, fails=True).error
    (place / f"{name}.dataset.toml").write_text(f"[[datasets]]\n[[datasets.subsets]]\nimage_dir = '{elsewhere}'")
    assert "outside the folders that workflows may read" in host.run(flow, fails=True).error
    node.inputs["dataset"] = flow.add("AnimaDataset", path="auto", resolution=32, trigger_word="zork")[0]
    assert f"{name}/{name}.safetensors" in host.run(flow).text(node).splitlines()[0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({SETTINGS: {"encoder": "someone/else"}}, "no DINOv2 model in models/clip_vision/someone/else"),
        ({SETTINGS: QUICK | {"patience": 2}, "AnimaSaveSettings": {"every": 0}}, "this run saves none"),
    ],
)
def test_mistakes_are_refused_when_they_are_queued(host, folder, name, changes, message):
    assert any(
        message in text for _, _, text in host.run(small(g.SEPARATE_NODES, name, **changes), fails=True).refusals
    )


def test_a_broken_image_encoder_stops_the_run_before_its_first_step(host, folder, name):
    flow = Flow()
    models = g.ours(flow)
    (broken := host.base / "models/clip_vision" / name).mkdir()
    (broken / "config.json").write_text('{"model_type": "dinov2"}')
    (broken / "model.safetensors").write_text("cut off")
    g.trained(flow, models.model, g.cached(flow, models, name), name, evaluation=scoring(flow, models, encoder=name))
    assert "model.safetensors" in host.run(flow, fails=True).error
    assert not list(host.base.glob(f"output/loras/{name}*"))


def test_a_dropped_run_file_gets_both_nodes(host, folder):
    keys = "evaluation_patience = 2\nsave_every_n_steps = 5\nevaluation_prompts = ['[trigger] runs', 'a ring']\n"
    keys += "evaluation_max_checkpoints = 3\nevaluation_encoder = 'D:/models/tiny dino'\n"
    dropped = Dropped(host, f"{LORA}{keys}train_data_dir = '{folder}'\nresolution = 32")
    assert "Before you run" not in dropped.notes and "evaluation" not in dropped.notes.get("Left out", "")
    wanted = {"patience": 2, "prompts": "[trigger] runs\na ring", "encoder": QUICK["encoder"]}
    assert wanted.items() <= dropped[SETTINGS].items() and dropped[EVALUATE]["max_checkpoints"] == 3
    assert dropped[EVALUATE]["evaluation"] == dropped[TRAINER]["evaluation"]


@pytest.mark.browser
@pytest.mark.parametrize("vue", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["canvas", "vue"])
def test_the_panel_marks_the_recommended_checkpoint(host, auto, canvas, vue):
    from playwright.sync_api import expect

    file = scores_path(result_of(host, "auto"))
    stored = json.loads(original := file.read_text())
    scored = stored["evaluations"][-1]
    scored["base"] |= {"likeness": 0.2, "likeness_by_trigger": {"zork": 0.2}, "overall": 0}
    for entry, value in zip(scored["checkpoints"], (0.9, 0.3), strict=True):
        entry["scores"] = scored["base"] | {"likeness": value, "likeness_by_trigger": {"zork": value}, "overall": value}
    file.write_text(json.dumps(stored))
    try:
        page = canvas(vue)
        page.open(g.SEPARATE_NODES)
        assert page.with_node(TRAINER, "node.widgets.find((w) => w.name === 'learning_rate').disabled")
        page.set("Name", value="auto")
        page.look_at(TRAINER, 0.8)
        advice = page.panel.locator(".anima-recommendation")
        expect(advice).to_contain_text("Recommended: step 2")
        expect(page.panel.locator(".anima-scores .anima-legend")).to_contain_text("likeness 0.90")
        assert page.points("likeness") == 3 and page.panel.get_by_role("button", name="★ step 2").is_visible()
        with page.page.expect_download() as download:
            advice.get_by_role("link", name="Download").click()
        assert download.value.suggested_filename == "auto-step000002.safetensors"
        page.press("Show loss")
        expect(page.panel.locator("polyline.anima-smoothed")).to_be_attached()
        page.press("Add loader")
        page.page.wait_for_function("app.graph.nodes.at(-1).widgets[0].value === 'auto-step000002.safetensors'")
    finally:
        file.write_text(original)
