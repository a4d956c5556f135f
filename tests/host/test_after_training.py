"""Blending, tuning and profiling LoRAs, and many runs from one folder."""

import pytest
import torch

from anima_core.demo import miniature
from anima_core.families import open_model
from anima_core.families.anima.family import ANIMA
from anima_core.methods.lora.keys import lora_tensors

from ..captioning.kit import write_tagger
from ..conformance.kit import error
from ..helpers import draw_pictures, put, random_adapter
from ..training.kit import ADAPTERS
from . import graphs as g
from .server import Flow
from .test_auto import AUTO, SHORT
from .test_evaluating import QUICK, encoder  # noqa: F401
from .test_loras import save

pytestmark = pytest.mark.host


def saved(host, name, kind, model=miniature.MODEL):
    adapter = random_adapter(ANIMA.load(open_model(model)[1]), ADAPTERS[kind])
    return save(host, f"{name}_{kind}", lora_tensors(adapter, "kohya", torch.float32))


def test_a_blend_equals_its_parts_through_the_stock_loaders(host, stock_files, narrow_model, name):
    first, second = (saved(host, name, kind, narrow_model) for kind in ("lora", "lokr"))
    flow = Flow()
    stock = g.stock(flow, stock_files)
    texts = g.prompts(flow, stock)
    parts = stock.model
    for file, strength in ((first, 0.7), (second, -0.4)):
        parts = flow.add("LoraLoaderModelOnly", model=parts, lora_name=file, strength_model=strength)[0]
    blend = flow.add("AnimaBlendLoRA", lora_name=first, strength=0.7, lora_2=second, strength_2=-0.4)
    models = {"base": stock.model, "parts": parts, "blend": g.with_lora(flow, stock.model, blend[2])}
    flow.keep(**{key: g.ksampler(flow, model, texts, steps=1) for key, model in models.items()})
    got = host.run(flow)
    assert error(got["blend"] - got["base"], got["parts"] - got["base"]) < 1e-3


def test_a_profile_switches_each_part_off(host, folder, name):
    flow = Flow()
    models = g.ours(flow)
    dataset = flow.add("AnimaDataset", path=name, resolution=32, trigger_word="zork")[0]
    evaluation = flow.add("AnimaEvaluationSettings", **models.encoders, **QUICK)[0]
    inputs = {"lora_name": saved(host, name, "lora"), "dataset": dataset, "evaluation": evaluation}
    node = flow.add("AnimaProfileLoRA", **models._asdict(), **inputs)
    rows = [line.split() for line in host.run(flow).text(node).splitlines()[-11:-2]]
    assert [row[0] for row in rows] == ["nothing", "0", "1-2", "3", "4-5", "cross_attn", "mlp", "self_attn", "all"]
    assert len({row[1] for row in rows}) > 2


@pytest.mark.browser
def test_five_subfolders_train_from_one_run_and_tidying_keeps_each_lora(host, canvas, name, tmp_path):
    from playwright.sync_api import expect

    folder = host.base / "input" / name
    for seed in range(3):
        draw_pictures(folder / f"{name}{seed}", 2, seed=seed)
    put(folder / f"{name}bare/a.png")
    (put(folder / f"{name}corrupt/a.png")).write_text("no image")
    tagger = write_tagger(host.base / "models/captioners/tiny", likely={"smile": 2.0}).name
    page = canvas(size=(1920, 950))
    page.open("train_auto")
    page.set("AnimaLoader", **g.MINIATURE)
    page.set(AUTO, path=name, trigger_word="", each=True, captioner=tagger, **SHORT)
    add_node(page, "AnimaEvaluationSettings", AUTO, "evaluation", **QUICK)
    page.run()
    rows = page.panel.locator(".anima-runs tr", has_text=name)
    expect(rows).to_have_count(5, timeout=120_000)
    expect(rows.filter(has_text="corrupt")).to_contain_text("failed")
    expect(rows.get_by_role("link", name="zip")).to_have_count(4)
    page.page.screenshot(path=tmp_path / "runs.png")
    page.press("Tidy")
    page.press("Delete them")
    expect(page.panel.locator(".anima-tidy")).to_contain_text("Deleted")
    assert not list((host.base / "output/loras").glob(f"{name}*.state"))

    kept = [link.get_attribute("download") for link in rows.get_by_role("link", name="LoRA").all()]
    flow = Flow()
    for file in kept:
        flow.add("AnimaInspectLoRA", lora_name=file)
    assert len(kept) == 4 and host.run(flow)

    page.page.evaluate("app.reloadNodeDefs?.() ?? app.refreshComboInNodes()")
    page.with_node(AUTO, "node.graph.remove(node)")
    add_node(page, "AnimaTuneLoRA", lora_name=kept[0], width=64, height=64, steps=1)
    page.run()
    grid = "app.nodeOutputs[node.id]?.images?.[0].filename"
    has_drawn = f"(old) => app.graph.nodes.some((node) => node.type === 'AnimaTuneLoRA' && ({grid} ?? old) !== old)"
    page.page.wait_for_function(has_drawn, arg="")
    first = page.with_node("AnimaTuneLoRA", grid)
    page.look_at("AnimaTuneLoRA")
    page.page.mouse.click(*page.point_in("AnimaTuneLoRA", "mlp"), button="left")
    page.with_node("AnimaTuneLoRA", "node.widgets.filter((w) => w.name === 'mlp').map((w) => w.callback(w.value = 0))")
    page.page.wait_for_function(has_drawn, arg=first)
    page.page.screenshot(path=tmp_path / "tuned.png")


def add_node(page, kind, target=None, socket=None, **values):
    """It takes the loader's outputs of its inputs' names."""
    script = """([kind, target, socket]) => {
        const node = app.graph.add(LiteGraph.createNode(kind));
        const of = (type) => app.graph.nodes.find((one) => one.type === type);
        node.pos = [-700, 0];
        for (const [slot, { name }] of of("AnimaLoader").outputs.entries()) {
            if (node.findInputSlot(name) >= 0) of("AnimaLoader").connect(slot, node, name);
        }
        if (target) node.connect(0, of(target), socket);
    }"""
    page.page.evaluate(script, [kind, target, socket])
    page.set(kind, **values)


@pytest.mark.browser
def test_the_panel_tries_a_prompt_and_continues_after_a_change_of_the_dataset(host, canvas, folder, name, tmp_path):
    from playwright.sync_api import expect

    flow = Flow()
    models = g.ours(flow)
    trainer = g.trained(flow, models.model, g.cached(flow, models, name), name, steps=1)
    host.run(flow)
    put(folder / "new.png", caption="a star")
    trainer.inputs["steps"] = 100_000
    page = canvas()
    page.page.evaluate("(prompt) => app.loadApiJson(prompt, 'mine')", flow.for_api(host.schemas))
    page.look_at("AnimaTrainLoRA")
    page.run()
    page.wait_for_step(2)
    page.panel.get_by_label("Prompt to try").fill("a red star")
    page.press("Draw")
    expect(page.panel.locator(".anima-tried img")).to_have_count(2, timeout=60_000)
    expect(page.panel).to_contain_text("1 image was added")
    page.page.screenshot(path=tmp_path / "tried.png")
    page.set("AnimaTrainLoRA", steps=1)
    page.press(f"Continue from {name}.safetensors")
    expect(page.panel.locator(".anima-title")).to_have_text(f"{name}_3", timeout=60_000)
    page.wait_for_state("finished")
    assert f"{name}.safetensors" in (host.base / f"output/loras/{name}_3.run.toml").read_text()
