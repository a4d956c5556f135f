"""The routes behind the live panel and the uploads."""

import json
import urllib.parse

import pytest

from ..data.test_uploads import stored, zipped
from ..training.kit import logged, same
from . import graphs as g
from .server import Flow

pytestmark = pytest.mark.host


def view(host, **query):
    return host.call("/anima_nodes/run?" + urllib.parse.urlencode({"kind": "loras", **query}))


def training(name, dataset, steps=1_000_000):
    flow = Flow()
    models = g.ours(flow)
    return flow, g.trained(flow, models.model, g.cached(flow, models, dataset), name, steps=steps)


def pressing(host, request, **query):
    def press():
        start = host.wait_for(lambda: (run := view(host, **query)) and run["state"] == "training" and run)
        host.wait_for(lambda: view(host, **query)["step"] > start["step"])
        host.call(f"/anima_nodes/run/{start['id']}/{request}", {})

    return press


def test_pause_frees_all_and_finish_early_goes_on_with_the_workflow(host, folder, name):
    flow, node = training(name, folder)
    result, place = host.base / f"output/loras/{name}.safetensors", {"workflow": name, "node": node.id}
    extra = {"extra_pnginfo": {"workflow": {"id": name}}}
    host.run(flow, extra=extra, meanwhile=pressing(host, "pause", name="renamed", **place))
    run = view(host, name=name)
    assert run["state"] == "paused" and run["step"] == len(logged(result))
    assert view(host, **place)["id"] == run["id"] and view(host, name="renamed", **place) is None
    status, answer = host.send(f"/anima_nodes/run/{run['id']}/save", b"")
    assert status == 400 and "Press Run" in answer["error"]
    probe = Flow()
    counter = probe.add("ProbeTrainedTensors", nonce=name)
    assert host.run(probe).text(counter) == "0"

    flow.keep(lora=node[1])
    finished = host.run(flow, meanwhile=pressing(host, "finish", name=name))
    assert f"Resuming {name} from step {run['step']}" in finished.text(node) and finished["lora"]
    steps = view(host, name=name)["step"]
    host.run(training(f"{name}_whole", folder, steps)[0])
    assert same(result, result.with_stem(f"{name}_whole"))

    for path in result.parent.glob(f"{name}.*"):
        path.unlink()
    assert view(host, name=name) is None


def test_the_panel_shows_the_run_that_was_asked_for_last_and_lists_them_all(host, folder, name):
    def train(name, rate):
        flow, node = training(name, folder, 2)
        node.inputs["learning_rate"] = rate
        host.run(flow)

    train(name, 1e-3), train(f"{name}_2", 1e-3), train(name, 2e-3)
    assert (view(host, name=name)["name"], view(host, name=f"{name}_2")["name"]) == (f"{name}_3", f"{name}_2")
    train(name, 1e-3)
    assert view(host, name=name)["result"]["filename"] == f"{name}.safetensors"
    assert view(host, name=name, run=f"{name}_3")["name"] == f"{name}_3"
    rows = [row for row in host.call("/anima_nodes/runs?kind=loras") if row["name"].startswith(name)]
    assert [row["name"] for row in rows] == [name, f"{name}_3", f"{name}_2"]
    assert all((row["state"], row["step"], row["total"]) == ("finished", 2, 2) and row["loss"] > 0 for row in rows)

    (host.base / f"output/loras/{name}.safetensors").unlink()
    gone = view(host, name=name)
    assert gone["result"] is None and "moved or deleted" in gone["notes"][-1]


def test_resume_has_the_runs_own_settings_and_is_queued_once(host, folder, name):
    flow, node = training(name, folder)
    host.run(flow, meanwhile=pressing(host, "pause", name=name))
    step, route = view(host, name=name)["step"], f"/anima_nodes/run/workflow?kind=loras&run={name}"
    node.inputs |= {"learning_rate": 0.005, "steps": 1}
    host.run(flow)

    def meanwhile():
        second = host.send(route)
        pressing(host, "pause", name=name)()
        assert second[0] == 400 and "in the queue already" in second[1]["error"]

    assert f"Resuming {name} from step {step}" in host.run(host.call(route)["output"], meanwhile=meanwhile).log


def test_a_record_keeps_only_the_nodes_that_its_run_needs(host, folder, name):
    flow, node = training(name, folder)
    needed = set(flow.for_api(host.schemas))
    flow.add("PreviewAny", source=flow.add("StringConcatenate", string_a=node[3], string_b="sk-secret")[0])
    prompt = flow.for_api(host.schemas)
    nodes = [{"id": int(key), "type": one["class_type"], "widgets_values": [one]} for key, one in prompt.items()]
    workflow = {"id": name, "nodes": nodes, "extra": {"key": "sk-secret"}}
    host.run(flow, extra={"extra_pnginfo": {"workflow": workflow}}, meanwhile=pressing(host, "pause", name=name))
    file, route = host.base / f"output/loras/{name}.run.json", f"/anima_nodes/run/workflow?kind=loras&run={name}"
    assert "sk-secret" not in file.read_text()
    resumed = host.call(route)
    assert set(resumed["output"]) == {str(one["id"]) for one in resumed["workflow"]["nodes"]} == needed

    record = json.loads(file.read_text())
    record["origin"] |= {"prompt": prompt, "workflow": workflow}  # as earlier releases wrote it
    file.write_text(json.dumps(record))
    assert host.call(route) == resumed
    assert f"Resuming {name}" in host.run(prompt, meanwhile=pressing(host, "pause", name=name)).log
    assert "sk-secret" not in file.read_text()


def test_a_failure_shows_in_the_panel(host, folder, name):
    flow, node = training(name, folder, 20)
    node.inputs["optimizer"] = flow.add("AnimaOptimizerSettings", arguments="eps=1e-45 weight_decay=1e38")[0]
    host.run(flow, fails=True)
    run = view(host, name=name)
    assert run["state"] == "failed" and "Lower the learning rate" in run["notes"][-1]


def test_a_run_from_before_the_start_is_read_from_disk_and_only_from_the_output_folder(host, name):
    lines = [json.dumps({"step": step, "loss": 0.5}) for step in (1, 2)] + ['{"step": 3, "lo']
    (host.base / "output/loras/sample").mkdir(parents=True, exist_ok=True)
    for place in (f"output/loras/{name}_2", f"output/{name}"):
        (host.base / f"{place}.log.jsonl").write_text("\n".join(lines))
    (host.base / f"output/loras/sample/{name}_2-step000002-01-seed0.png").touch()
    run = view(host, name=name)
    assert (run["state"], run["name"], run["step"], len(run["previews"])) == ("stopped", f"{name}_2", 2, 1)
    assert "previews" not in view(host, name=name, drawn=run["drawn"])
    assert view(host, name=f"../{name}") is None and view(host, name=name, kind="") is None


def upload(host, files, **query):
    parts = [b'name="names"\r\n\r\n' + json.dumps(list(files)).encode()]
    parts += [b'name="file"; filename="file"\r\n\r\n' + data for data in files.values()]
    body = b"".join(b"--edge\r\nContent-Disposition: form-data; " + part + b"\r\n" for part in parts) + b"--edge--\r\n"
    route = "/anima_nodes/upload?" + urllib.parse.urlencode(query)
    return host.send(route, body, "multipart/form-data; boundary=edge")


def test_uploads_go_to_the_named_folder_or_to_a_new_one(host, name):
    archive = {"a.zip": zipped({"top/1.png": "p", "top/1.txt": "c"})}
    paths = [upload(host, archive, path=path, suggested=f"../{name}")[1]["path"] for path in ("", "", f"{name}\\more")]
    assert paths == [name, f"{name}_2", f"{name}/more"]
    assert set(stored(host.base / "input" / name)) == {"1.png", "1.txt", "more/1.png", "more/1.txt"}


def test_uploads_cannot_leave_the_input_folder(host, name):
    approved = host.base / "listed" / name
    approved.mkdir()
    paths = [name, approved, f"../{name}", f"../output/{name}", host.base / "custom_nodes", "."]
    try:
        (host.base / "input" / f"{name}_link").symlink_to(approved, target_is_directory=True)
        paths.append(f"{name}_link/inside")
    except OSError:
        pass
    for path in paths:
        status, answer = upload(host, {f"{name}.png": b"p"}, path=path)
        assert status == 400 and answer["error"], path
    assert not list(host.base.rglob(f"{name}.png"))


def test_an_upload_is_held_to_the_hosts_limit_and_to_its_form(host, name):
    status, answer = upload(host, {"1.png": bytes(2**20 * host.MAX_UPLOAD_MB + 1)}, path=name)
    assert status == 400 and "--max-upload-size" in answer["error"]
    assert host.send(f"/anima_nodes/upload?path={name}", b"{}")[0] == 400
    assert not (host.base / "input" / name).exists()
