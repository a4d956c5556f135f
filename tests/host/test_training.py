import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from anima_core.cli.commands import main
from anima_core.demo import miniature
from anima_core.interop.run_file import read_run_file

from ..conformance.kit import error
from ..helpers import random_lora
from . import graphs as g
from .server import Flow

pytestmark = pytest.mark.host


def training_flow(name, **settings):
    flow = Flow()
    models = g.ours(flow)
    cache = g.cached(flow, models, name)
    return flow, cache, g.trained(flow, models.model, cache, name, **settings)


def test_sample_train_sample_leaves_the_base_unchanged(host, folder, name):
    before = g.base_sample(host, 1)
    flow = Flow()
    models = g.ours(flow)
    training, texts = g.trained(flow, models.model, g.cached(flow, models, name), name), g.prompts(flow, models)
    applied = flow.add("LoraModelLoader", model=models.model, lora=training[1], strength_model=1.0)[0]
    flow.add("LossGraphNode", loss=training[2])
    flow.add("SaveLoRA", lora=training[1], steps=6)
    flow.keep(trained=g.euler(flow, training[0], texts), applied=g.euler(flow, applied, texts))
    got = host.run(flow)
    assert error(got["applied"], got["trained"]) < 1e-6 < 1e-2 < error(got["trained"], before)
    assert torch.equal(g.base_sample(host, 2), before)


def test_training_starts_from_the_loras_on_its_input(host, folder, name):
    save_file(random_lora(miniature.MODEL), host.base / f"models/loras/{name}_first.safetensors")
    flow = Flow()
    models = g.ours(flow)
    patched = g.with_lora(flow, models.model, f"{name}_first.safetensors")
    flow.add("AnimaSaveCheckpoint", model=patched, name=name, precision="fp32")
    flow.keep(sampled=g.euler(flow, patched, g.prompts(flow, models)))
    host.run(flow)

    flow = Flow()
    models, merged = g.ours(flow), g.ours(flow, model=f"{name}.safetensors")
    cache, patched = g.cached(flow, models, name), g.with_lora(flow, models.model, f"{name}_first.safetensors")
    for kind, model in (("patched", patched), ("merged", merged.model), ("base", models.model)):
        flow.keep(**{kind: g.trained(flow, model, cache, f"{name}_{kind}")[1]})
    got = host.run(flow)
    assert all(torch.equal(got["patched"][key], got["merged"][key]) for key in got["merged"])
    assert not all(torch.equal(got["patched"][key], got["base"][key]) for key in got["base"])


def test_settings_nodes_reach_the_run_file_which_repeats_the_run(host, folder, name):
    flow = Flow()
    models = g.ours(flow)
    options = {
        "adapter": flow.add("AnimaAdapterSettings", alpha=2.0, key_style="kohya", save_precision="fp32")[0],
        "optimizer": flow.add("AnimaOptimizerSettings", schedule="cosine", warmup_steps=2, accumulation=2)[0],
        "noise": flow.add("AnimaNoiseSettings", timestep_sampling="shift", discrete_flow_shift=3.0)[0],
        "memory": flow.add("AnimaMemorySettings", gradient_checkpointing="off")[0],
    }
    g.trained(flow, models.model, g.cached(flow, models, name, caption_dropout=0.3, repeats=2), name, **options)
    host.run(flow)

    result = host.base / f"output/loras/{name}.safetensors"
    run = read_run_file(result.with_suffix(".run.toml"), pytest.fail)
    s = run.settings
    assert (s.lora.alpha, s.optimizer.schedule, s.optimizer.betas, s.accumulation) == (2, "cosine", (0.9, 0.99), 2)
    assert (s.noise.discrete_flow_shift, s.memory.gradient_checkpointing, run.sources[0].repeats) == (3, False, 2)

    want = load_file(result.rename(result.with_name(f"{name}_graph.safetensors")))
    for suffix in (".state", ".run.json", ".log.jsonl"):
        result.with_suffix(suffix).unlink()
    assert main(["train", str(result.with_suffix(".run.toml"))]) == 0
    got = load_file(result)
    assert max(error(got[key], want[key]) for key in want) < 1e-2


def test_queueing_again_redoes_only_what_changed(host, folder, name):
    flow, cache, training = training_flow(name)
    result = host.base / f"output/loras/{name}.safetensors"
    assert "3 images are cached" in host.run(flow).text(cache)
    assert not host.run(flow).ran(training)

    first = result.read_bytes()
    (folder / "1.txt").write_text(f"edited for {name}")
    edited = host.run(flow)
    assert "0 images, 1 texts" in edited.text(cache)
    assert f"{name}_2.safetensors" in edited.text(training) and result.read_bytes() == first

    result.with_stem(f"{name}_2").unlink()
    assert host.run(flow).ran(training) and result.with_stem(f"{name}_2").exists()

    shutil.rmtree(host.base / "user/__anima/cache")
    rebuilt = host.run(flow)
    assert "3 images, 4 texts" in rebuilt.text(cache) and "already finished" in rebuilt.text(training)


def test_cancel_stops_the_sampler(host):
    flow = Flow()
    models = g.ours(flow)
    flow.keep(x=g.euler(flow, models.model, g.prompts(flow, models), g.empty(flow, 512, 512), steps=1000))

    def cancel():
        host.wait_for(lambda: host.call("/queue")["queue_running"])
        host.wait_for(lambda: host.call("/interrupt", {}) or not host.call("/queue")["queue_running"], 60)

    assert host.run(flow, fails=True, meanwhile=cancel).interrupted


@pytest.mark.parametrize("bad", ["../escape", "a/b", "C:\\x", "", "nul"])
def test_a_name_cannot_leave_the_output_folder(host, bad):
    flow = Flow()
    flow.add("AnimaSaveCheckpoint", model=g.ours(flow).model, name=bad)
    assert "cannot be a file name" in host.run(flow, fails=True).error
