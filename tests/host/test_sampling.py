import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from anima_core.demo import miniature
from anima_core.families.wan_vae.latents import normalise
from anima_core.jobs.sampling import sample_files
from anima_core.sampling.euler import SampleSettings

from ..conformance.kit import error
from ..helpers import random_lora, with_depth
from . import graphs as g
from .server import Flow

pytestmark = pytest.mark.host


@pytest.fixture
def lora(host, name):
    save_file(random_lora(miniature.MODEL), host.base / f"models/loras/{name}.safetensors")
    return f"{name}.safetensors"


def test_our_sampler_equals_ksampler_and_the_command_line(host):
    flow = Flow()
    models = g.ours(flow)
    texts, latent = g.prompts(flow, models), g.empty(flow, batch_size=2)
    ours = g.euler(flow, models.model, texts, latent, steps=30)
    flow.keep(ours=ours, stock=g.ksampler(flow, models.model, texts, latent, steps=30))
    flow.keep(picture=flow.add("WanVAEDecode", vae=models.vae, latent=ours)[0])
    got = host.run(flow)
    assert error(got["ours"], got["stock"]) < 1e-5

    latents, pixels = sample_files(miniature.FILES, [g.PROMPT] * 2, g.NEGATIVE, (64, 64), SampleSettings(seed=7))
    assert error(latents, normalise(got["stock"])) < 1e-4
    assert error((pixels[:, :, 0].permute(0, 2, 3, 1) + 1) / 2, got["picture"]) < 1e-4


@pytest.mark.parametrize("settings", [{"denoise": 0.55, "steps": 7}, {"cfg": 1.0}, {"denoise": 0.0}])
def test_image_to_image_equals_ksampler_at_an_odd_size(host, settings):
    flow = Flow()
    models = g.ours(flow)
    image = flow.add("EmptyImage", width=72, height=59, color=0x3366CC)
    latent, texts = flow.add("WanVAEEncode", vae=models.vae, images=image[0])[0], g.prompts(flow, models)
    flow.keep(
        ours=g.euler(flow, models.model, texts, latent, **settings),
        stock=g.ksampler(flow, models.model, texts, latent, **settings),
    )
    got = host.run(flow)
    assert got["ours"].shape == (1, 16, 1, 7, 9)
    assert error(got["ours"], got["stock"]) < 1e-5


def test_shift_equals_the_stock_shift_node(host):
    flow = Flow()
    models = g.ours(flow)
    texts, shifted = g.prompts(flow, models), flow.add("ModelSamplingAuraFlow", model=models.model, shift=1.5)[0]
    flow.keep(ours=g.euler(flow, models.model, texts, shift=1.5), stock=g.ksampler(flow, shifted, texts))
    got = host.run(flow)
    assert error(got["ours"], got["stock"]) < 1e-5


def test_conditioning_gives_one_result_in_either_stage(host):
    flow = Flow()
    models = g.ours(flow)
    before = g.prompts(flow, models)
    after = {k: flow.add("AnimaLLMAdapter", model=models.model, conditioning=v)[0] for k, v in before.items()}
    twice = flow.add("AnimaLLMAdapter", model=models.model, conditioning=after["positive"])[0]
    flow.keep(before=g.ksampler(flow, models.model, before), after=g.ksampler(flow, models.model, after))
    flow.keep(mixed=g.euler(flow, models.model, before | {"positive": twice}), rows=after["positive"])
    got = host.run(flow)
    assert torch.equal(got["before"], got["after"])
    assert error(got["mixed"], got["before"]) < 1e-5
    assert {key: value.shape[1] for key, value in got["rows"].items()} == {"rows": 512}


def test_stock_lora_loader_and_ksampler_work_on_a_partly_loaded_model(host, lora):
    flow = Flow()
    models = g.ours(flow)
    texts, patched = g.prompts(flow, models), g.with_lora(flow, models.model, lora)
    flow.keep(base=g.ksampler(flow, models.model, texts), whole=g.ksampler(flow, patched, texts))
    full = host.run(flow)

    flow = Flow()
    models = g.ours(flow)
    cramped = flow.add("ProbeShortOfMemory", model=g.with_lora(flow, models.model, lora))[0]
    latent = g.ksampler(flow, cramped, g.prompts(flow, models))
    state = flow.add("ProbeLoadState", model=cramped, after=latent)
    flow.keep(partial=latent)
    got = host.run(flow)

    assert json.loads(got.text(state))["partial"] and json.loads(got.text(state))["late_patches"] > 0
    assert error(got["partial"], full["whole"]) < 1e-4 < 1e-2 < error(full["base"], full["whole"])


@pytest.mark.parametrize("precision", ["auto", "bf16", "fp16"])
def test_every_precision_samples_nearly_the_same(host, precision):
    flow = Flow()
    exact, other = g.ours(flow), g.ours(flow, precision=precision)
    texts = g.prompts(flow, exact)
    flow.keep(exact=g.euler(flow, exact.model, texts, cfg=1.0), other=g.euler(flow, other.model, texts, cfg=1.0))
    got = host.run(flow)
    assert error(got["other"], got["exact"]) < {"auto": 1e-5, "bf16": 0.1, "fp16": 0.02}[precision]


def test_patches_that_we_cannot_honour_are_refused(host):
    flow = Flow()
    models = g.ours(flow)
    flow.keep(x=g.ksampler(flow, flow.add("ProbeAttentionPatch", model=models.model)[0], g.prompts(flow, models)))
    assert "stock Load Diffusion Model" in host.run(flow, fails=True).error


def test_a_28_block_lora_is_refused_on_40_blocks(host, name, tmp_path):
    for depth, path in ((28, tmp_path / "shallow"), (40, host.base / f"models/diffusion_models/{name}.safetensors")):
        save_file(with_depth(load_file(miniature.MODEL), depth), path)
    save_file(random_lora(tmp_path / "shallow"), host.base / f"models/loras/{name}.safetensors")
    flow = Flow()
    models = g.ours(flow, model=f"{name}.safetensors")
    flow.keep(x=g.ksampler(flow, g.with_lora(flow, models.model, f"{name}.safetensors"), g.prompts(flow, models)))
    assert "28 blocks, and this one has 40" in host.run(flow, fails=True).error


def test_the_wrong_file_in_a_slot_is_named(host, name):
    (host.base / f"models/vae/{name}.safetensors").write_bytes(miniature.TEXT_ENCODER.read_bytes())
    flow = Flow()
    flow.keep(x=g.prompts(flow, g.ours(flow, vae=f"{name}.safetensors"))["positive"])
    message = host.run(flow, fails=True).error
    assert name in message and "seems to be a Qwen3 text encoder" in message


def test_vae_nodes_keep_every_picture_and_every_frame(host):
    flow = Flow()
    models = g.ours(flow)
    images = flow.add("EmptyImage", width=32, height=160, batch_size=6, color=0xDC2D2D)[0]
    for mode in ("images", "video"):
        latent = flow.add("WanVAEEncode", vae=models.vae, images=images, mode=mode, chunk_size=64)[0]
        flow.keep(**{mode: latent, f"{mode}_back": flow.add("WanVAEDecode", vae=models.vae, latent=latent)[0]})
    got = host.run(flow)
    assert (got["images"].shape, got["images_back"].shape) == ((6, 16, 1, 20, 4), (6, 160, 32, 3))
    assert (got["video"].shape, got["video_back"].shape) == ((1, 16, 3, 20, 4), (9, 160, 32, 3))
    assert got["images_back"].mean((0, 1, 2)).tolist() == pytest.approx([0.86, 0.18, 0.18], abs=0.08)
