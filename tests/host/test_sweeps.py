"""Sweeps and comparisons on the canvas."""

import shutil
from urllib.parse import quote

import pytest

from ..evaluation.kit import tiny_dinov2
from ..helpers import draw_pictures
from ..training.kit import logged, same
from . import graphs as g
from .server import Flow
from .test_configs import Dropped
from .test_evaluating import QUICK, id_of, panel, result_of, scoring, small

pytestmark = pytest.mark.host
SWEEP, COMPARE = "AnimaSweepSettings", "AnimaCompareRuns"


def flow_of(path, name, tries="", resolution=32, **settings):
    flow = Flow()
    models = g.ours(flow)
    if tries:
        settings["sweep"] = flow.add(SWEEP, **models.encoders, tries=tries)[0]
    settings = {"steps": 2, "rank": 2, "evaluation": scoring(flow, models, during_training=False)} | settings
    g.trained(
        flow, models.model, g.cached(flow, models, path, resolution=resolution, trigger_word="zuno"), name, **settings
    )
    return flow


def table_of(host, name):
    return host.call(f"/anima_nodes/sweep?kind=loras&name={name}")


@pytest.fixture(scope="module")
def swept(host):
    tiny_dinov2(host.base / "models/clip_vision" / QUICK["encoder"])
    draw_pictures(host.base / "input/swept", 2)
    host.run(flow_of("swept", "swept", "rank = 1, 4\n# steps = 1, 2\nresolution = 48\noptimizer = Adafactor"))
    return table_of(host, "swept")


@pytest.mark.slow
def test_the_template_trains_its_four_runs(host, swept, name):
    flow, small = Flow(), {"AnimaDataset": {"path": "swept", "resolution": 32}, "AnimaPreviewSettings": {"steps": 1}}
    prompt = g.shipped(
        "sweep", AnimaLoader=g.MINIATURE, Name={"value": name}, AnimaTrainLoRA={"steps": 2, "rank": 2}, **small
    )
    scoring(flow, g.ours(flow), during_training=False)
    trainer, sweep = (next(n for n in prompt.values() if n["class_type"] == kind) for kind in ("AnimaTrainLoRA", SWEEP))
    prompt["scoring"] = flow.for_api(host.schemas)["2"]
    prompt["scoring"]["inputs"] |= {key: sweep["inputs"][key] for key in ("text_encoder", "vae")}
    trainer["inputs"]["evaluation"] = ["scoring", 0]
    host.run(prompt)
    rows = table_of(host, name)["rows"]
    assert len({row["run"] for row in rows}) == 4 and {row["status"] for row in rows} <= {"finished", "best"}


def test_each_run_is_the_one_that_its_widgets_would_give(host, swept):
    assert swept["headings"][-1] == "rank" and {"likeness", "drift", "copying"} < set(swept["headings"])
    assert [row["cells"][-1] for row in swept["rows"]] == ["1", "4"]
    assert (host.base / "output/loras" / swept["grid"]["filename"]).exists()
    flow = flow_of("swept", "by_hand", resolution=48, rank=4)
    trainer = flow.nodes[-1]
    trainer.inputs["optimizer"] = flow.add("AnimaOptimizerSettings", optimizer="Adafactor")[0]
    host.run(flow)
    assert same(result_of(host, "by_hand"), result_of(host, swept["rows"][1]["run"]))


def test_a_cancelled_sweep_keeps_its_finished_runs_and_says_where_it_stopped(host, swept, name):
    def cancel():
        host.wait_for(lambda: len(logged(host.base / f"output/loras/{name}-max_train_steps=100000.safetensors")) > 1)
        host.call("/interrupt", {})

    assert host.run(flow_of("swept", name, "steps = 1, 100000"), fails=True, meanwhile=cancel).interrupted
    table = table_of(host, name)
    assert [row["status"] for row in table["rows"]] == ["finished", "stopped"] and "Press Run" in table["remarks"][0]
    assert panel(host, name)["name"] == table["rows"][1]["run"] and panel(host, name)["state"] == "stopped"


@pytest.mark.slow
def test_a_sweep_that_only_the_disk_knows_shows_a_run_in_the_panel(host, swept, new_host):
    other = new_host()
    shutil.copytree(host.base / "output/loras", other.base / "output/loras", dirs_exist_ok=True)
    shown = panel(other, "swept")
    other.stop()
    assert shown["name"] in [row["run"] for row in swept["rows"]] and len(shown["loss"]) == 2


def test_lllites_are_swept_and_compared(host, swept, name):
    flow = Flow()
    models = g.ours(flow)
    sweep = flow.add(SWEEP, **models.encoders, tries="seed = 1, 2")[0]
    cache, previews = g.cached(flow, models, "swept", resolution=32)[0], g.previews(flow, models, steps=1)
    flow.add("AnimaTrainLLLite", model=models.model, cache=cache, name=name, steps=1, sweep=sweep, previews=previews)
    host.run(flow)
    assert host.call(f"/anima_nodes/sweep?kind=model_patches&name={name}")["grid"]

    flow = Flow()
    inputs = g.ours(flow)._asdict() | {"steps": 1, "width": 32, "height": 32}
    flow.keep(runs=flow.add(COMPARE, **inputs, runs=f"{name}-seed=1\n{name}-seed=2")[0])
    flow.keep(steps=flow.add("AnimaCompareCheckpoints", **inputs, run=f"{name}-seed=1", prompts="a")[0])
    outcome = host.run(flow)
    assert outcome["runs"].shape[2] > outcome["steps"].shape[2] and "The grid lacks" not in str(outcome.history)


def test_prompt_sliders_are_compared_and_their_run_file_opens(host, name):
    changes = {
        "AnimaLoader": g.MINIATURE,
        "AnimaBlankDataset": {"resolution": 64},
        "AnimaPreviewSettings": {"steps": 1},
    }
    for seed in (1, 2):
        trainer = {"steps": 1, "rank": 2, "seed": seed}
        host.run(g.shipped("train_slider", Name={"value": f"{name}{seed}"}, AnimaTrainLoRA=trainer, **changes))
    flow = Flow()
    node = flow.add(COMPARE, **g.ours(flow)._asdict(), runs=f"{name}1\n{name}2", steps=1)
    flow.keep(grid=node[0])
    outcome = host.run(flow)
    assert "is a slider" in outcome.text(node) and "outside the folders" not in str(outcome.history)

    files = {path.name: path.read_text() for path in host.base.glob(f"output/loras/{name}1.*") if "toml" in path.name}
    prompts = (host.base / f"output/loras/{name}1.prompts.json").read_text()
    dropped = Dropped(
        host,
        files[f"{name}1.run.toml"],
        **{f"{name}1.dataset_toml": files[f"{name}1.dataset.toml"], f"{name}1.prompts_json": prompts},
    )
    assert dropped["AnimaBlankDataset"] == {"resolution": 64} and "Before you run" not in dropped.notes
    assert "already finished" in host.run(dropped.prompt).log


@pytest.mark.parametrize(
    ("tries", "message"),
    [
        ("learning_rat = 1, 2", "Did you mean"),
        ("rank = 2, 0", "With rank=0"),
        ("vae = a, b", "cannot be tried on the canvas"),
        ("logging_dir = a, b", "cannot be tried on the canvas"),
        ("train_data_dir = swept, ../user", "outside the folders"),
        ("preservation_prompts = ../paths.yaml, ''", "outside the folders"),
        ("start_from = none, ../../paths.yaml", "not among the LoRAs"),
    ],
)
def test_mistakes_and_paths_are_refused_when_it_is_queued(host, swept, tries, message):
    outcome = host.run(flow_of("swept", "refused", tries), fails=True)
    assert outcome.refusals and message in outcome.error


def test_finished_runs_are_compared_by_name(host, swept):
    def compared(*runs, **options):
        flow = Flow()
        node = flow.add(COMPARE, **g.ours(flow)._asdict(), runs="\n".join(runs), prompts="zuno", steps=1)
        if not options:
            flow.keep(grid=node[0])
        return host.run(flow, **options), str(node.id)

    names = [row["run"] for row in swept["rows"]]
    outcome, key = compared(*names)
    (view,) = outcome.history["outputs"][key]["anima_table"]
    assert view["headings"][-2:] == ["network_dim", "network_alpha"] and outcome["grid"].shape[2] > 3 * 160
    assert [row["cells"][:-2] for row in view["rows"]] == [row["cells"][:-1] for row in swept["rows"]]
    assert host.call(f"/anima_nodes/comparison?runs={quote(chr(10).join(names))}")["rows"] == view["rows"]
    assert "two runs or more" in compared(names[0], fails=True)[0].error


def test_the_template_sweeps(host, swept, name):
    changes = {"AnimaDataset": {"path": "swept", "resolution": 32}, SWEEP: {"tries": "learning_rate = 1e30, 1e-3"}}
    prompt = small("sweep", name, **changes, AnimaPreviewSettings={"steps": 1, "at_start": False, "prompts": "a"})
    encoders = {key: prompt[id_of(prompt, SWEEP)]["inputs"][key] for key in ("text_encoder", "vae")}
    quick = QUICK | {"during_training": False, "patience": 0, "prompts": ""}
    prompt["quick"] = {"class_type": "AnimaEvaluationSettings", "inputs": encoders | quick}
    prompt[id_of(prompt, "AnimaTrainLoRA")]["inputs"]["evaluation"] = ["quick", 0]
    output = host.run(prompt).history["outputs"][id_of(prompt, "AnimaTrainLoRA")]
    assert table_of(host, name)["rows"][0]["status"] == "diverged"
    assert output["images"][0]["filename"] == f"{name}-learning_rate.sweep.png"


@pytest.mark.slow
@pytest.mark.browser
def test_the_nodes_show_the_table_and_the_grid(host, swept, canvas):
    page = canvas()
    page.page.evaluate(
        "(prompt) => app.loadApiJson(prompt, 'sweep')", flow_of("swept", "swept", "rank = 1, 4").for_api(host.schemas)
    )
    page.look_at(SWEEP)
    page.page.locator(".anima-results img").wait_for()
    page.page.locator(".anima-results tr[data-status]").last.dispatch_event("click")
    page.page.locator(".anima-panel .anima-title", has_text=swept["rows"][1]["run"]).wait_for(state="attached")

    page.page.evaluate("(kind) => void app.graph.add(LiteGraph.createNode(kind))", COMPARE)
    page.look_at(COMPARE)
    page.page.locator(".anima-picker select").select_option(swept["rows"][0]["run"])
    assert page.get(COMPARE, "runs") == swept["rows"][0]["run"]
