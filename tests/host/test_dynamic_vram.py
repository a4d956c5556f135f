"""The real ComfyUI with DynamicVRAM on a simulated machine: lazy layers, mapped files and the dynamic patcher."""

import json

import pytest
import torch
from safetensors.torch import save_file

from ..conformance.kit import error
from ..helpers import draw_pictures, random_lora
from ..training.kit import same
from . import graphs as g
from .server import Flow

pytestmark = pytest.mark.host
BF16 = 3e-2


@pytest.fixture(scope="module")
def dynamic(new_host, host, stock_files):
    flags = "--enable-dynamic-vram", "--disable-pinned-memory", "--disable-async-offload"
    dynamic = new_host(flags=flags, machine="RTX 3060")
    assert "DynamicVRAM support detected and enabled" in dynamic.log()
    for kind, part in (("diffusion_models", "model"), ("text_encoders", "text_encoder"), ("vae", "vae")):
        dynamic.add_model(kind, host.base / "models" / kind / stock_files[part])
    yield dynamic
    dynamic.stop()


def state_of(outcome, probe):
    return json.loads(outcome.text(probe))


def test_our_loaders_model_samples_and_trains_as_on_the_cpu(dynamic, host, name):
    def run(host, seed):
        flow = Flow()
        models = g.ours(flow)
        texts = g.prompts(flow, models)
        previews = g.previews(flow, models, steps=1, at_start=False)
        trained = g.trained(flow, models.model, g.cached(flow, models, name), name, steps=2, previews=previews)
        base = g.euler(flow, models.model, texts, steps=2, seed=seed)
        flow.keep(base=base, trained=g.ksampler(flow, trained[0], texts, steps=2, seed=seed))
        state = flow.add("ProbeDynamicState", model=models.model, after=base)
        outcome = host.run(flow)
        return outcome, state_of(outcome, state)

    for one in (dynamic, host):
        draw_pictures(one.base / "input" / name, 2)
    got, state = run(dynamic, 1)
    want, _ = run(host, 1)
    assert state["has_lazy_layers"] or dynamic.is_oldest  # which has them only on Windows
    assert state["vram"] > 0
    assert error(got["base"], want["base"]) < BF16 and error(got["trained"], want["trained"]) < BF16
    assert not torch.equal(got["trained"], got["base"])


def test_stock_models_sample_and_train_under_a_lora_and_leave_the_gpu(dynamic, host, stock_files, name):
    lora = random_lora(host.base / "models/diffusion_models" / stock_files["model"])
    for one in (dynamic, host):
        save_file(lora, one.base / f"models/loras/{name}.safetensors")
    draw_pictures(dynamic.base / "input" / name, 1)
    flow = Flow()
    stock = g.stock(flow, stock_files)
    model = g.with_lora(flow, stock.model, f"{name}.safetensors")
    texts = g.prompts(flow, stock)
    latent = g.euler(flow, model, texts, steps=1, cfg=1.0)
    flow.keep(latent=latent, image=flow.add("WanVAEDecode", vae=stock.vae, latent=latent)[0])
    want = host.run(flow)

    probe = flow.add("ProbeDynamicState", model=model, after=latent)
    got = dynamic.run(flow)
    state = state_of(got, probe)
    assert state["is_dynamic"] and state["is_mapped"] and state["vram"] > 0
    assert error(got["latent"], want["latent"]) < BF16 and error(got["image"], want["image"]) < BF16

    cache = g.cached(flow, stock, name)
    ours = g.with_lora(flow, g.ours(flow, stock_files, "auto").model, f"{name}.safetensors")
    g.trained(flow, ours, cache, f"{name}_ours", steps=2)
    training = g.trained(flow, model, cache, f"{name}_stock", steps=2)
    probe = flow.add("ProbeDynamicState", model=model, after=training[0])
    assert state_of(dynamic.run(flow), probe)["vram"] == 0
    assert same(*(dynamic.base / f"output/loras/{name}_{loader}.safetensors" for loader in ("ours", "stock")))

    nudged = flow.add("LatentMultiply", samples=g.empty(flow), multiplier=2)[0]
    flow.keep(again=g.euler(flow, model, texts, nudged, steps=1, cfg=1.0))
    assert torch.equal(dynamic.run(flow)["again"], got["latent"])
