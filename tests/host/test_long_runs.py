"""Resuming, previews, fine-tuning and exporting, from nodes."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from anima_core.demo import miniature
from anima_core.interop.run_file import read_run_file
from anima_core.weights.tensor_file import open_weights

from ..conformance.kit import error
from ..helpers import ROOT, draw_pictures
from ..training.kit import flat, logged, same
from . import graphs as g
from .server import Flow, host_python

pytestmark = pytest.mark.host


def picture(flow, models, model):
    return flow.add("WanVAEDecode", vae=models.vae, latent=g.ksampler(flow, model, g.prompts(flow, models)))[0]


def levels_apart(path, image):
    return float(np.abs(np.asarray(Image.open(path), float) - image[0].numpy() * 255).max())


@pytest.mark.parametrize("cause", ["cancel", "memory"])
def test_five_stops_resume_to_the_uninterrupted_result_and_leave_the_base_alone(host, folder, name, cause):
    def flow_for(name, steps, failure=None):
        flow = Flow()
        models = g.ours(flow)
        options = {
            "adapter": flow.add("AnimaAdapterSettings", dropout=0.1, save_precision="fp32")[0],
            "optimizer": flow.add("AnimaOptimizerSettings", ema_decay=0.9)[0],
            "previews": g.previews(flow, models, every=4),
            "memory": flow.add("AnimaMemorySettings", retry_out_of_memory="off")[0],
        }
        model = flow.add("ProbeRunsOutOfMemory", model=models.model, nonce=failure)[0] if failure else models.model
        return flow, g.trained(flow, model, g.cached(flow, models, folder), name, steps=steps, **options)

    def cancel():
        reached = len(logged(result))
        host.wait_for(lambda: len(logged(result)) >= reached + 2)
        host.call("/interrupt", {})

    before, result = g.base_sample(host, 3), host.base / f"output/loras/{name}.safetensors"
    for stop in range(5):
        if cause == "cancel":
            assert (stopped := host.run(flow_for(name, 1_000_000)[0], fails=True, meanwhile=cancel)).interrupted
        else:
            assert "out of memory" in (stopped := host.run(flow_for(name, 1_000_000, stop + 1)[0], fails=True)).error
        assert (f"Resuming {name}" in stopped.log) == (stop > 0) and not result.exists()
    assert len(list(result.parent.glob(f"{name}-step*"))) == 5 and torch.equal(g.base_sample(host, 4), before)
    flow = Flow()
    counter = flow.add("ProbeTrainedTensors", nonce=name)
    assert host.run(flow).text(counter) == "0"

    steps = len(logged(result)) + 2
    flow, training = flow_for(name, steps)
    assert f"Resuming {name} from step" in host.run(flow).text(training)
    host.run(flow_for(f"{name}_whole", steps)[0])
    assert same(result, result.with_stem(f"{name}_whole"))
    flow, training = flow_for(name, steps + 1)
    assert f"Extending {name}.safetensors from step {steps}" in host.run(flow).text(training)


@pytest.mark.parametrize(
    "adapter",
    [
        {"kind": "lora"},
        {"dora": True, "key_style": "kohya"},
        {"kind": "lokr", "lokr_factor": 4, "key_style": "kohya"},
        {"kind": "lokr", "dora": True},
        {"kind": "loha", "lora_plus": 2.0},
    ],
)
def test_the_last_preview_is_ksamplers_picture_with_the_stock_loader(host, folder, name, adapter):
    flow = Flow()
    models = g.ours(flow)
    layers = flow.add("AnimaLayerSettings", modulation=True, llm_adapter=True, ranks=".*mlp.*=2, .*v_proj=64")[0]
    options = flow.add("AnimaAdapterSettings", alpha=3.0, save_precision="fp32", layers=layers, **adapter)[0]
    cache = g.cached(flow, models, name)
    training = g.trained(flow, models.model, cache, name, adapter=options, previews=g.previews(flow, models), steps=4)
    flow.keep(from_node=picture(flow, models, training[0]))
    first = host.run(flow)

    flow = Flow()
    models = g.ours(flow)
    patched = g.with_lora(flow, models.model, f"{name}.safetensors")
    flow.keep(base=picture(flow, models, models.model), loaded=picture(flow, models, patched))
    got = host.run(flow)
    start, end = (host.base / f"output/loras/sample/{name}-step00000{step}-01-seed7.png" for step in (0, 4))
    assert "not loaded" not in (first.log + got.log).lower() and torch.equal(first["from_node"], got["loaded"])
    assert (
        max(levels_apart(start, got["base"]), levels_apart(end, got["loaded"]))
        < 0.6
        < 10
        < levels_apart(end, got["base"])
    )
    (shown,) = first.history["outputs"][str(training.id)]["images"]
    assert host.base / "output" / shown["subfolder"] / shown["filename"] == end


def test_previews_with_the_stock_text_encoder_and_vae(host, stock_files, folder, name):
    flow = Flow()
    stock = g.stock(flow, stock_files)
    training = g.trained(
        flow, stock.model, g.cached(flow, stock, name), name, previews=g.previews(flow, stock), steps=1
    )
    flow.keep(
        trained=flow.add("VAEDecode", vae=stock.vae, samples=g.ksampler(flow, training[0], g.prompts(flow, stock)))[0]
    )
    got = host.run(flow)
    assert levels_apart(host.base / f"output/loras/sample/{name}-step000001-01-seed7.png", got["trained"]) < 2


def test_every_setting_reaches_the_run_and_an_export_repeats_it(host, name):
    draw_pictures(host.base / "input" / name, 4, seed=name)

    def flow_for(name_, **more):
        flow = Flow()
        models = g.ours(flow)
        layers = flow.add(
            "AnimaLayerSettings", preset="attention", blocks="1-2", exclude=".*k_proj", learning_rates=".*q_proj=0.001"
        )
        options = {
            "adapter": flow.add(
                "AnimaAdapterSettings", layers=layers[0], rank_dropout=0.1, max_norm=1.0, save_precision="fp32"
            ),
            "optimizer": flow.add(
                "AnimaOptimizerSettings",
                optimizer="Adafactor",
                arguments="clip_threshold=2",
                schedule="cosine_with_restarts",
                cycles=2,
            ),
            "noise": flow.add("AnimaNoiseSettings", loss_type="huber", max_timestep=900, ip_noise_gamma=0.05),
            "saving": flow.add(
                "AnimaSaveSettings", every=1, unit="epochs", keep_last=1, caption_words=False, author="me"
            ),
            "validation": flow.add("AnimaValidationSettings", every=4, unit="steps"),
            **{key: flow.add("AnimaExportRun", **value) for key, value in more.items()},
        }
        cache, options = (
            g.cached(flow, models, name, validation_split=0.25),
            {key: node[0] for key, node in options.items()},
        )
        training = g.trained(flow, models.model, cache, name_, epochs=3, previews=g.previews(flow, models), **options)
        flow.add("LossGraphNode", loss=training[2])
        return flow, training

    result = host.base / f"output/loras/{name}.safetensors"
    flow, training = flow_for(name, export={})
    assert "anima train" in host.run(flow).text(training) and not list(result.parent.glob(f"{name}*"))
    flow, training = flow_for(name)
    assert "validation loss was lowest" in host.run(flow).text(training)
    assert [entry["step"] for entry in logged(result) if "loss" not in entry] == [0, 3, 4, 6, 8, 9]
    assert [path.stem for path in result.parent.glob(f"{name}-step*")] == [f"{name}-step000006"]
    metadata = open_weights(result).metadata
    assert metadata["modelspec.author"] == "me" and "ss_tag_frequency" not in metadata and len(load_file(result)) == 24
    s = read_run_file(result.with_suffix(".run.toml"), pytest.fail).settings
    assert (s.optimizer.cycles, s.noise.max_timestep, s.lora.max_norm, s.previews.prompts[0].seed) == (2, 900, 1, 7)
    assert dict(s.optimizer.arguments) == {"clip_threshold": 2, "relative_step": False, "scale_parameter": False}

    bundle = host.base / "output/anima_runs" / name
    (bundle / "models").symlink_to(host.base / "models")
    env = {"PYTHONPATH": str(ROOT)}
    subprocess.run(
        [sys.executable, "-m", "anima_core", "train", f"{name}.run.toml"], cwd=bundle, env=os.environ | env, check=True
    )
    assert error(flat(bundle / f"output/{name}.safetensors"), flat(result)) < 1e-2


def test_training_goes_on_from_a_lora(host, folder, name):
    flow = Flow()
    models = g.ours(flow)
    g.trained(
        flow, models.model, g.cached(flow, models, name), name, adapter=flow.add("AnimaAdapterSettings", kind="loha")[0]
    )
    host.run(flow)
    flow = Flow()
    models, start = g.ours(flow), flow.add("AnimaAdapterSettings", start_from=f"{name}.safetensors")[0]
    training = g.trained(
        flow, models.model, g.cached(flow, models, name), f"{name}_on", adapter=start, rank=32, learning_rate=1e-6
    )
    assert "LoHa, up to rank 4" in host.run(flow).text(training)
    assert error(*(flat(host.base / f"output/loras/{n}.safetensors").float() for n in (f"{name}_on", name))) < 1e-2


def test_a_fine_tune_is_handed_on_and_leaves_its_input_alone(host, folder, name):
    before, flow = g.base_sample(host, 5), Flow()
    models = g.ours(flow)
    inputs = {
        "steps": 3,
        "learning_rate": 0.001,
        "mlp_lr": 0.0,
        "save_precision": "fp32",
        "previews": g.previews(flow, models),
    }
    tuning = flow.add(
        "AnimaFineTune", model=models.model, cache=g.cached(flow, models, name)[0], name=name, weights="fp32", **inputs
    )
    flow.add("LossGraphNode", loss=tuning[1])
    flow.keep(tuned=picture(flow, models, tuning[0]))
    got, folder = host.run(flow), host.base / "output/diffusion_models"
    assert levels_apart(folder / f"sample/{name}-step000003-01-seed7.png", got["tuned"]) < 0.6
    saved, base = load_file(folder / f"{name}.safetensors"), load_file(miniature.MODEL)
    for key, tensor in base.items():
        assert torch.equal(saved[key], tensor.float()) == ("llm_adapter" in key or ".mlp." in key), key
    assert torch.equal(g.base_sample(host, 6), before)


@pytest.mark.slow
def test_the_stock_loader_takes_a_bf16_fine_tune_of_its_own_model(host, stock_files, folder, name):
    flow = Flow()
    stock = g.stock(flow, stock_files)
    tuning = flow.add(
        "AnimaFineTune",
        model=stock.model,
        cache=g.cached(flow, stock, name)[0],
        name=name,
        steps=2,
        learning_rate=0.001,
    )
    flow.keep(
        tuned=g.ksampler(flow, tuning[0], g.prompts(flow, stock)),
        base=g.ksampler(flow, stock.model, g.prompts(flow, stock)),
    )
    first, flow = host.run(flow), Flow()
    stock = g.stock(flow, stock_files | {"model": f"{name}.safetensors"})
    flow.keep(loaded=g.ksampler(flow, stock.model, g.prompts(flow, stock)))
    got = host.run(flow)
    assert (
        error(got["loaded"], first["tuned"]) < 1e-4 < 1e-2 < error(first["base"], first["tuned"])
        and "unet missing" not in got.log
    )


@pytest.mark.parametrize(
    ("node", "socket", "inputs", "message"),
    [
        ("AnimaOptimizerSettings", "optimizer", {"optimizer": "Prodigy"}, "Set that to 1"),
        ("AnimaOptimizerSettings", "optimizer", {"arguments": "fused=os.system"}, "fused must be True or False"),
        ("AnimaOptimizerSettings", "optimizer", {"arguments": "eps=1e-45 weight_decay=1e38"}, "NaN"),
        ("AnimaNoiseSettings", "noise", {"min_timestep": 900, "max_timestep": 100}, "below max_timestep"),
    ],
)
def test_a_failure_is_shown_and_never_taken_for_success(host, folder, name, node, socket, inputs, message):
    flow = Flow()
    models = g.ours(flow)
    g.trained(flow, models.model, g.cached(flow, models, name), name, **{socket: flow.add(node, **inputs)[0]})
    for _ in range(2):
        assert message in host.run(flow, fails=True).error
    assert not (host.base / f"output/loras/{name}.safetensors").exists()


@pytest.mark.parametrize("package", ["tensorboard", "wandb", "prodigyopt"])
def test_another_package_is_used_or_asked_for(host, folder, name, package):
    is_there = subprocess.run([host_python(), "-c", f"import {package}"], capture_output=True).returncode == 0
    flow = Flow()
    models = g.ours(flow)
    if package == "prodigyopt":
        options = {"optimizer": flow.add("AnimaOptimizerSettings", optimizer="Prodigy")[0], "learning_rate": 1.0}
    else:
        options = {
            "tracking": flow.add("AnimaTrackerSettings", log_with=package)[0],
            "previews": g.previews(flow, models),
        }
    training = g.trained(flow, models.model, g.cached(flow, models, name), name, **options)
    got = host.run(flow, fails=not is_there)
    if is_there:
        made = {"tensorboard": f"logs/{name}/events.*", "wandb": "logs/wandb/offline-run-*/**/*.png"}
        assert any((host.base / "output/loras").glob(made.get(package, f"{name}.safetensors")))
        assert "has failed" not in got.text(training)
    else:
        assert f"pip install {package}" in got.error


def test_a_workflow_cannot_name_a_class(host):
    flow = Flow()
    flow.keep(x=flow.add("AnimaOptimizerSettings", optimizer="os.system")[0])
    assert "'os.system' not in" in host.run(flow, fails=True).error


def test_a_workflow_of_the_first_release_still_runs(host, folder, name):
    prompt = json.loads((ROOT / "tests/host/first_release.json").read_text().replace("NAME", name))
    host.run(prompt)
    run = read_run_file(host.base / f"output/loras/{name}.run.toml", pytest.fail)
    assert (run.settings.lora.alpha, run.settings.optimizer.schedule, run.settings.noise.timestep_sampling) == (
        2,
        "cosine",
        "shift",
    )
    for node in prompt.values():
        order = host.schemas[node["class_type"]]["input_order"]
        names = [*order["required"], *order.get("optional", ())]
        assert names[: len(node["inputs"])] == list(node["inputs"]), "saved workflows hold values by position"
