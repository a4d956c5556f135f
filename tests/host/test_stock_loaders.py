"""Our nodes on the stock loaders' MODEL, CLIP and VAE, and the stock loaders on our files."""

import json
import random
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from anima_core.families import open_model
from anima_core.families.anima.tokenizers import find_tokenizers
from anima_core.families.wan_vae.latents import normalise
from anima_core.methods.lora.keys import read_lora
from anima_core.methods.lora.layers import attached
from anima_core.weights.tensor_file import open_weights

from ..conformance.kit import error
from ..helpers import random_lora, with_depth
from . import graphs as g
from .server import Flow

pytestmark = pytest.mark.host


def test_both_loaders_give_the_same_text_latents_and_pictures(host, stock_files):
    flow = Flow()
    ours, stock = g.ours(flow, stock_files), g.stock(flow, stock_files)
    our_texts = g.prompts(flow, ours)
    stock_texts = {
        name: flow.add("CLIPTextEncode", clip=stock.text_encoder, text=text)[0]
        for name, text in (("positive", g.PROMPT), ("negative", g.NEGATIVE))
    }
    reference = g.ksampler(flow, stock.model, stock_texts, steps=30)
    picture = flow.add("VAEDecode", vae=stock.vae, samples=reference)[0]
    adapted = {k: flow.add("AnimaLLMAdapter", model=stock.model, conditioning=v)[0] for k, v in our_texts.items()}
    flow.keep(
        reference=reference,
        all_ours=g.euler(flow, ours.model, our_texts, steps=30),
        ours_on_stock=g.euler(flow, stock.model, g.prompts(flow, stock), steps=30),
        adapted_on_stock=g.euler(flow, stock.model, adapted, steps=30),
        picture=picture,
        decoded=flow.add("WanVAEDecode", vae=stock.vae, latent=reference)[0],
        stock_encoded=flow.add("VAEEncode", vae=stock.vae, pixels=picture)[0],
        encoded=flow.add("WanVAEEncode", vae=stock.vae, images=picture)[0],
    )
    got = host.run(flow)
    for name in ("all_ours", "ours_on_stock", "adapted_on_stock"):
        assert error(got[name], got["reference"]) < 1e-4, name
    assert error(got["decoded"], got["picture"]) < 1e-4
    assert error(got["encoded"], got["stock_encoded"]) < 1e-4


def core_sample(host, files, outcome, lora=None):
    family, weights = open_model(host.base / "models/diffusion_models" / files["model"])
    model = family.load(weights)
    with attached(model, read_lora(open_weights(lora), family, model) if lora else {}):
        return g.core_latents(model, outcome)


@pytest.mark.slow
def test_a_prompt_over_512_tokens_gives_the_hosts_result(host, stock_files):
    flow = Flow()
    stock = g.stock(flow, stock_files)
    texts = g.prompts(flow, stock)
    texts["positive"] = flow.add("CLIPTextEncode", clip=stock.text_encoder, text="red scarf, snow, " * 110)[0]
    flow.keep(latent=g.ksampler(flow, stock.model, texts), **texts)
    got = host.run(flow)
    assert len(got["positive"]["t5xxl_ids"]) > 512
    assert error(core_sample(host, stock_files, got), normalise(got["latent"])) < 1e-4


@pytest.mark.parametrize("style", ["comfyui", "kohya"])
def test_the_stock_loader_applies_our_lora_as_the_trainer_did(host, stock_files, folder, name, style):
    flow = Flow()
    stock = g.stock(flow, stock_files)
    adapter = flow.add("AnimaAdapterSettings", alpha=2.0, key_style=style)[0]
    texts, training = (
        g.prompts(flow, stock),
        g.trained(flow, stock.model, g.cached(flow, stock, name), name, adapter=adapter),
    )
    flow.keep(from_node=g.ksampler(flow, training[0], texts))
    first = host.run(flow)

    flow = Flow()
    stock = g.stock(flow, stock_files)
    texts, patched = g.prompts(flow, stock), g.with_lora(flow, stock.model, f"{name}.safetensors")
    flow.keep(base=g.ksampler(flow, stock.model, texts), loaded=g.ksampler(flow, patched, texts), **texts)
    got = host.run(flow)

    assert "not loaded" not in (first.log + got.log).lower()
    file = host.base / f"output/loras/{name}.safetensors"
    want = core_sample(host, stock_files, got, file)
    assert error(normalise(got["loaded"]), want) < 1e-4 < 1e-2 < error(normalise(got["base"]), want)
    assert error(first["from_node"], got["loaded"]) < 1e-6


def test_a_saved_checkpoint_loads_in_the_stock_loader_with_its_lora_once(host, stock_files, name):
    source = host.base / "models/diffusion_models" / stock_files["model"]
    save_file(random_lora(source), host.base / f"models/loras/{name}.safetensors")

    def merged(flow):
        models = g.ours(flow, stock_files)
        return models, g.with_lora(flow, models.model, f"{name}.safetensors")

    flow = Flow()
    models, patched = merged(flow)
    flow.keep(want=g.ksampler(flow, patched, g.prompts(flow, models)))
    want = host.run(flow)["want"]

    flow = Flow()  # the host now holds this model with the LoRA already added in
    models, patched = merged(flow)
    flow.add("AnimaSaveCheckpoint", model=patched, name=name, precision="fp32")
    flow.add("AnimaSaveCheckpoint", model=models.model, name=f"{name}_base")
    host.run(flow)
    saved, original = load_file(host.base / f"output/diffusion_models/{name}_base.safetensors"), load_file(source)
    assert saved.keys() == original.keys() and all(torch.equal(saved[key], original[key]) for key in saved)

    flow = Flow()
    model = flow.add("UNETLoader", unet_name=f"{name}.safetensors")[0]
    flow.keep(got=g.ksampler(flow, model, g.prompts(flow, g.ours(flow, stock_files))))
    got = host.run(flow)
    assert error(got["got"], want) < 1e-4
    assert "unet missing" not in got.log and "unet unexpected" not in got.log


@pytest.mark.parametrize("fault", ["deeper", "incomplete"])
def test_a_model_that_the_stock_loader_mangled_is_refused(host, stock_files, name, fault):
    tensors = load_file(host.base / "models/diffusion_models" / stock_files["model"])
    if fault == "deeper":
        tensors = with_depth(tensors, 12)
    else:
        del tensors["net.blocks.3.mlp.layer2.weight"]
    save_file(tensors, host.base / f"models/diffusion_models/{name}.safetensors")
    flow = Flow()
    flow.add("AnimaSaveCheckpoint", model=flow.add("UNETLoader", unet_name=f"{name}.safetensors")[0], name=f"{name}b")
    if fault == "deeper" and not host.is_oldest:  # later hosts count the blocks, and mangle nothing
        host.run(flow)
        assert load_file(host.base / f"output/diffusion_models/{name}b.safetensors").keys() == tensors.keys()
        return
    message = host.run(flow, fails=True).error
    assert {"deeper": "has 12 blocks, but the stock loader built 10", "incomplete": "lacks blocks.3.mlp"}[
        fault
    ] in message


def test_random_prompts_tokenize_as_in_the_host(host, stock_files, tokenizer_folders):
    rng = random.Random(0)
    parts = [
        *"((())):: ,\n\\",
        "\\(",
        "\\)",
        ":1.3",
        ":-.5",
        "cat",
        " red hair",
        "初音",
        "é",
        "🌸",
        "1",
        "_",
        "  ",
        "\t",
    ]
    texts = ["".join(rng.choices(parts, k=rng.randrange(14))) for _ in range(1500)]
    flow = Flow()
    probe = flow.add("ProbeTokenize", clip=g.stock(flow, stock_files).text_encoder, texts=json.dumps(texts))
    tokenizers = find_tokenizers(Path("qwen3.safetensors"), {}, 151936, tokenizer_folders, {})
    for text, want in zip(texts, json.loads(host.run(flow).text(probe)), strict=True):
        got = tokenizers(text, literal=False)
        assert got.qwen3 == [token for token, _ in want["qwen3_06b"][0]], text
        assert [list(pair) for pair in zip(got.t5, got.t5_weights, strict=True)] == want["t5xxl"][0], text
