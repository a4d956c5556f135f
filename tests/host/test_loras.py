"""Adapter files in the host: under the stock loader, and through our own nodes."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from anima_core.demo import miniature
from anima_core.families import open_model
from anima_core.families.anima.family import ANIMA
from anima_core.families.wan_vae.latents import normalise
from anima_core.methods.lora.editing import merged
from anima_core.methods.lora.keys import KEY_STYLES, lora_tensors
from anima_core.methods.lora.layers import attached
from anima_core.methods.lora.updates import DoRAWeights
from anima_core.runs.lora_file import LoraFile
from anima_core.weights.tensor_file import open_weights

from ..conformance.kit import error
from ..helpers import qwen3_lora, random_adapter, random_lora, with_depth
from ..training.kit import ADAPTERS
from . import graphs as g
from .server import Flow

pytestmark = pytest.mark.host


def save(host, name, tensors):
    save_file(tensors, host.base / f"models/loras/{name}.safetensors")
    return f"{name}.safetensors"


def test_the_stock_loaders_give_the_trainers_output_for_every_kind(host, stock_files, name):
    model = ANIMA.load(open_model(host.base / "models/diffusion_models" / stock_files["model"])[1])
    flow, adapters = Flow(), {kind: random_adapter(model, settings) for kind, settings in ADAPTERS.items()}
    stock = g.stock(flow, stock_files)
    texts = g.prompts(flow, stock)
    flow.keep(base=g.ksampler(flow, stock.model, texts, steps=1), **texts)
    for kind, adapter in adapters.items():
        for style in KEY_STYLES:
            file = save(host, f"{name}_{kind}_{style}", lora_tensors(adapter, style, torch.float32))
            flow.keep(**{f"{kind} {style}": g.ksampler(flow, g.with_lora(flow, stock.model, file), texts, steps=1)})
    got = host.run(flow)
    assert "not loaded" not in got.log.lower() and "ERROR" not in got.log
    for kind, adapter in adapters.items():
        with attached(model, adapter):
            want = g.core_latents(model, got, steps=1)
        errors = [error(normalise(got[f"{kind} {style}"]), want) for style in KEY_STYLES]
        print(kind, errors)
        assert max(errors) < 1e-4 < 1e-2 < error(normalise(got["base"]), want)


def test_applying_what_the_stock_loader_would_ignore_or_misjudge(host, name):
    weights = open_model(miniature.MODEL)[1]
    adapter = random_adapter(ANIMA.load(weights), ADAPTERS["lora"])
    for path, factors in adapter.items():
        adapter[path] = DoRAWeights(factors, weights.read(f"{path}.weight").float().norm(dim=1, keepdim=True) * 1.1)
    tensors = lora_tensors(adapter, "comfyui", torch.float32)
    file = save(host, name, {key.replace("diffusion_model.", "net."): t for key, t in tensors.items()})
    flow, strengths = Flow(), {"strength": 0.8, "block_strengths": "0-1=0.5, 4=0"}
    models = g.ours(flow)
    texts, applied = (
        g.prompts(flow, models),
        flow.add("AnimaApplyLoRA", model=models.model, lora_name=file, **strengths),
    )
    report = flow.add("AnimaInspectLoRA", lora_name=file)
    flow.add("AnimaMergeLoRA", model=models.model, lora_name=file, name=name, precision="fp32", **strengths)
    flow.keep(applied=g.ksampler(flow, applied[0], texts), **texts)
    got = host.run(flow)
    assert "ignores keys like these" in got.text(report) and "DoRA over rows" in got.text(report)

    def strength(path):
        return 0.8 * {0: 0.5, 1: 0.5, 4: 0}.get(ANIMA.block_of(path), 1)

    for result in (
        merged(weights, adapter, strength, torch.float32),
        open_model(host.base / f"output/diffusion_models/{file}")[1],
    ):
        assert error(normalise(got["applied"]), g.core_latents(ANIMA.load(result), got)) < 1e-4


def test_qwen3_layers_reach_either_text_encoder_and_leave_it_alone(host, stock_files, name):
    file, flow = save(host, name, qwen3_lora(host.base / "models/text_encoders" / stock_files["text_encoder"])), Flow()
    stock, ours = g.stock(flow, stock_files), g.ours(flow, stock_files)
    theirs = flow.add("LoraLoader", model=stock.model, clip=stock.text_encoder, lora_name=file, strength_clip=0.5)
    flow.keep(want=flow.add("CLIPTextEncode", clip=theirs[1], text=g.PROMPT)[0])
    for kind, models, encode in (("stock", stock, "clip"), ("ours", ours, "text_encoder")):
        applied = flow.add(
            "AnimaApplyLoRA", model=models.model, lora_name=file, strength=0.5, text_encoder=models.text_encoder
        )
        node = "CLIPTextEncode" if kind == "stock" else "Qwen3T5Encode"
        flow.keep(**{kind: flow.add(node, text=g.PROMPT, **{encode: applied[1]})[0]})
    got, flow = host.run(flow), Flow()
    flow.keep(plain=g.prompts(flow, g.ours(flow, stock_files))["positive"])
    want, plain = got["want"]["rows"], host.run(flow)["plain"]["rows"]
    assert error(got["stock"]["rows"], want) < 1e-6
    assert error(got["ours"]["rows"], want) < 1e-2 < 0.1 < error(plain, want)  # the host rounds its merged weights


def test_a_28_block_lora_on_40_blocks_is_remapped_by_our_nodes(host, name, tmp_path):
    for depth in (28, 40):
        save_file(with_depth(load_file(miniature.MODEL), depth), tmp_path / f"{name}_{depth}.safetensors")
    deep, flow = host.add_model("diffusion_models", tmp_path / f"{name}_40.safetensors"), Flow()
    file, models = save(host, name, random_lora(tmp_path / f"{name}_28.safetensors")), g.ours(flow, model=deep)
    applied = flow.add("AnimaApplyLoRA", model=models.model, lora_name=file, block_strengths="0-9=2")
    flow.add("AnimaRemapLoRA", lora_name=file, precision="fp32")
    flow.keep(got=g.euler(flow, applied[0], g.prompts(flow, models), steps=1))
    got, flow = host.run(flow), Flow()
    assert "remapped to this model's 40" in got.text(applied)

    models = g.ours(flow, model=deep)
    patched = g.with_lora(flow, models.model, f"{name}_40_blocks.safetensors")
    again = flow.add(
        "AnimaApplyLoRA", model=patched, lora_name=f"{name}_40_blocks.safetensors", block_strengths="10-39=0"
    )
    flow.keep(want=g.euler(flow, again[0], g.prompts(flow, models), steps=1))
    assert error(got["got"], host.run(flow)["want"]) < 1e-4


def test_converted_resized_and_extracted_files_work_in_the_stock_nodes(host, name):
    tensors = {
        f"net.{key.removeprefix('diffusion_model.')}": t for key, t in random_lora(miniature.MODEL, "comfyui").items()
    }
    tensors |= {
        "net.llm_adapter.out_proj.diff_b": torch.ones(64),
        "net.blocks.0.cross_attn.q_norm.diff": torch.ones(32),
    }
    file, flow = save(host, name, tensors), Flow()
    models = g.ours(flow)
    texts, tuned = g.prompts(flow, models), flow.add("AnimaApplyLoRA", model=models.model, lora_name=file)[0]
    made = {
        "converted": flow.add("AnimaConvertLoRA", lora_name=file, key_style="kohya", precision="fp32"),
        "resized": flow.add("AnimaResizeLoRA", lora_name=file, rank=4, precision="fp32"),
        "extracted": flow.add(
            "AnimaExtractLoRA", base=models.model, tuned=tuned, rank=4, name=f"{name}_x", precision="fp32"
        ),
    }
    for kind, node in made.items():
        flow.keep(
            **{
                kind: g.euler(
                    flow, flow.add("LoraModelLoader", model=models.model, lora=node[0], strength_model=1.0)[0], texts
                )
            }
        )
    flow.keep(want=g.euler(flow, tuned, texts), base=g.euler(flow, models.model, texts))
    got = host.run(flow)
    assert "not loaded" not in got.log.lower() and "100.0%" in got.text(made["extracted"])
    assert max(error(got[kind], got["want"]) for kind in made) < 1e-3 < 1e-2 < error(got["base"], got["want"])

    (converted := host.base / f"output/loras/{name}_kohya.safetensors").unlink()
    assert host.run(flow).ran(made["converted"]) and converted.exists()


def test_a_tools_result_is_the_file_that_loads_and_is_made_once(host, name):
    file = save(host, name, random_lora(miniature.MODEL, "comfyui"))
    save(host, f"{name}_kohya", {key: tensor * 3 for key, tensor in random_lora(miniature.MODEL).items()})
    for attempt in range(2):
        flow = Flow()
        models = g.ours(flow)
        texts, again = g.prompts(flow, models), {"name": ".safetensors" * attempt, "precision": "fp32"}
        converted = flow.add("AnimaConvertLoRA", lora_name=file, key_style="kohya", **again)
        resized = flow.add("AnimaResizeLoRA", lora_name=converted[2], rank=64, **again)
        merge = flow.add("AnimaMergeLoRA", model=models.model, lora_name=resized[2], **again)
        flow.keep(
            want=g.euler(flow, g.with_lora(flow, models.model, file), texts, steps=1),
            got=g.euler(flow, g.with_lora(flow, models.model, resized[2]), texts, steps=1),
        )
        got = host.run(flow)
        assert got.ran(converted) and got.ran(merge) and error(got["got"], got["want"]) < 1e-3
    made = sorted(path.stem.removeprefix(name) for path in (host.base / "output").glob(f"*/{name}*"))
    assert made == ["_kohya_2", "_kohya_2_rank4", "_kohya_2_rank4_merged"]


def test_a_trainers_file_name_links_to_a_loader_and_a_second_remap_is_the_first(host, folder, name):
    flow = Flow()
    models = g.ours(flow)
    cache = g.cached(flow, models, name, resolution=32, trigger_word="zork")
    trained = g.trained(flow, models.model, cache, name, steps=1)
    tuned = g.with_lora(flow, models.model, trained[3])
    flow.add("AnimaExtractLoRA", base=models.model, tuned=tuned, rank=2, name=f"{name} extracted")
    flow.add("AnimaTrainLLLite", model=models.model, cache=cache[0], name=name, steps=1)
    host.run(flow)
    extracted = LoraFile(host.base / f"output/loras/{name} extracted.safetensors")
    assert (extracted.usage.triggers, extracted.size) == (("zork",), (32, 32))

    stored = open_weights(host.base / f"output/model_patches/{name}.safetensors")
    save_file(stored.tensors(), host.base / f"output/model_patches/{name}_28.safetensors")
    for given in ("", f"{name}_28_40_blocks"):
        flow = Flow()
        flow.add("AnimaRemapLLLite", patch_name=f"{name}_28.safetensors", made_for=28, name=given)
        host.run(flow)
    assert len(list(host.base.glob(f"output/model_patches/{name}_28_40*"))) == 1
