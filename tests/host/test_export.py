"""Exporting a paused run from the page, and dropping what comes back on it."""

import json
import shutil

import pytest

from anima_core.base.files import new_work_folder
from anima_core.cli import rented
from anima_core.interop.run_file import read_run_file

from ..data.test_uploads import stored
from ..kills import abandon
from ..training.kit import logged
from .test_browser import TRAINER, expect
from .test_configs import LORA

pytestmark = [pytest.mark.host, pytest.mark.browser]
ADD_EXPORT = """{
    const added = app.graph.add(LiteGraph.createNode("AnimaExportRun"));
    added.connect(0, node, node.findInputSlot("export"));
}"""


def test_a_paused_run_goes_away_and_comes_back(canvas, host, name, tmp_path, monkeypatch):
    page = canvas()
    page.open("demo")
    page.set(TRAINER, name=name, steps=1_000_000, batch_size=1)
    page.set("AnimaPreviewSettings", prompts="a star", steps=1, every=0, at_start=False)
    page.look_at(TRAINER, 0.8)
    page.run()
    page.wait_for_state("training")  # until then, the panel may show the demo's own run
    page.wait_for_step(1)
    page.press("Pause")
    page.wait_for_state("paused")
    step = page.step
    page.set(TRAINER, steps=step + 1)
    page.with_node(TRAINER, f"(() => {ADD_EXPORT})()")
    page.run()
    expect(page.panel).to_contain_text(f"It resumes from step {step} of {step + 1}.")
    with page.page.expect_download() as download:
        page.panel.get_by_role("link", name=f"Download {name}.zip").click()
    shutil.unpack_archive(download.value.path(), tmp_path, "zip")

    monkeypatch.chdir(tmp_path / name)
    assert rented.main([]) == 0
    results = tmp_path / name / f"{name}-trained.zip"
    assert results.stat().st_size > host.MAX_UPLOAD_MB * 2**20 / 2  # more than one part
    box = page.panel.bounding_box()
    page.drop((box["x"] + 50, box["y"] + 100), results)
    page.wait_for_state("finished")
    expect(page.panel.locator(".anima-title")).to_have_text(f"{name}_2")
    expect(page.panel.locator("img")).to_have_js_property("naturalWidth", 64)
    steps = [entry["step"] for entry in logged(host.base / f"output/loras/{name}_2.safetensors") if "loss" in entry]
    assert steps == list(range(1, step + 2))
    own = host.call(f"/anima_nodes/run/workflow?kind=loras&run={name}_2")["output"]
    assert [node["inputs"].get("export") for node in own.values() if node["class_type"] == TRAINER] == [None]
    assert read_run_file(host.base / f"output/loras/{name}_2.run.toml", print).sources[0].folder.exists()
    page.press("final")
    page.page.wait_for_function("app.graph.nodes.at(-1).type === 'LoraLoaderModelOnly'")
    listed = "app.graph.nodes.at(-1).widgets.map((w) => w.options.values?.includes(w.value) && w.value)[0]"
    assert page.page.evaluate(listed) == f"{name}_2.safetensors"

    page.drop((400, 70), tmp_path / name)
    expect(page.toast("already")).to_be_visible()

    (config := tmp_path / "dropped.toml").write_text(LORA)
    page.open("check_dataset")
    page.look_at("AnimaDataset", 0.7)
    before = stored(host.base / "input")
    page.drop(page.point_in("AnimaDataset"), results)
    page.wait_for_state("finished")
    page.open("check_dataset")
    page.look_at("AnimaDataset", 0.7)
    page.drop(page.point_in("AnimaDataset"), config)
    page.page.wait_for_function("app.extensionManager.workflow.activeWorkflow.filename === 'dropped'")
    assert stored(host.base / "input") == before


def test_an_upload_that_stops_short_stores_nothing(host):
    offer = {"title": "a", "is_zip": False, "files": [["data/cat.png", 9], ["output/a.log.jsonl", 9]]}
    transfer = host.call("/anima_nodes/returned", offer)
    assert transfer["wanted"] == [1]
    status, answer = host.send(f"/anima_nodes/returned/{transfer['id']}", b"")
    assert status == 400 and "has not arrived whole" in answer["error"]
    assert not list(host.base.glob("output/anima_runs/.arriving/*"))
    assert host.send("/anima_nodes/returned", json.dumps(offer | {"files": [["a", -1]]}).encode())[0] == 400


def test_what_a_killed_host_left_is_tidied(host):
    places = "loras", "anima_runs", "anima_runs/.arriving"
    left = [abandon(new_work_folder(host.base / "output" / place)) for place in places]
    assert host.send("/anima_nodes/returned", b'{"title": "a", "is_zip": false, "files": [["a.png", 1]]}')[0] == 400
    assert not any(path.exists() for path in left) and not list(left[-1].parent.iterdir())
