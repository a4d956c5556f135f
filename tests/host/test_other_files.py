"""All-in-one checkpoints, pickled VAEs and other tools' LoRAs in the host."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from anima_core.demo import miniature
from anima_core.families import open_model
from anima_core.families.wan.family import WAN
from anima_core.families.wan.text_encoder import Umt5Encoder
from anima_core.methods.lora.applying import with_adapter
from anima_core.methods.lora.files import open_adapter
from anima_core.methods.lora.strengths import Strengths
from anima_core.pipeline.file_models import load_codec
from anima_core.weights.tensor_file import open_weights

from ..conformance.kit import error
from ..helpers import random_lora
from ..methods.kit import other_spellings
from ..wan.kit import CPU
from ..weights.kit import all_in_one
from . import graphs as g
from .server import Flow
from .test_wan import WanFlow

pytestmark = pytest.mark.host


def test_load_anima_takes_an_all_in_one_checkpoint_and_a_pickled_vae(host, name, tmp_path):
    tensors = all_in_one(miniature.MODEL, miniature.TEXT_ENCODER, miniature.VAE)
    save_file(tensors, tmp_path / f"{name}.safetensors", dict(open_weights(miniature.TEXT_ENCODER).metadata))
    torch.save(load_file(miniature.VAE), tmp_path / f"{name}.pth")
    whole = host.add_model("checkpoints", tmp_path / f"{name}.safetensors")
    pickled, flow = host.add_model("vae", tmp_path / f"{name}.pth"), Flow()
    for kind, files in {"three": {}, "one": dict.fromkeys(g.MINIATURE, whole), "pth": {"vae": pickled}}.items():
        models = g.ours(flow, **files)
        latent = g.euler(flow, models.model, g.prompts(flow, models), steps=1)
        flow.keep(**{kind: flow.add("WanVAEDecode", vae=models.vae, latent=latent)[0]})
    got = host.run(flow)
    assert torch.equal(got["one"], got["three"]) and torch.equal(got["pth"], got["three"])


def test_what_save_checkpoint_writes_is_read(host, wan, wan_files, name):
    flow = WanFlow(wan, "t2v")
    flow.add("CheckpointSave", model=flow.model, clip=flow.text_encoder, vae=flow.vae, filename_prefix=name)
    host.run(flow)
    (path,) = (host.base / "output").glob(f"{name}*")
    got, want = (open_model(file)[1].cast(torch.float32) for file in (path, wan_files.model("t2v")))
    assert got.digest() == want.digest()
    assert load_codec(path, CPU).identity == load_codec(wan_files.vae, CPU).identity
    assert Umt5Encoder.load(path, CPU).identity == Umt5Encoder.load(wan_files.umt5, CPU).identity


def test_the_rarer_keys_change_the_weights_as_the_stock_loader_does(host, wan, wan_files, name):
    base, path = open_model(wan_files.model("t2v"))[1], host.base / f"models/loras/{name}.safetensors"
    save_file(other_spellings(base), path)
    flow = Flow()
    model = flow.add("UNETLoader", unet_name=wan["t2v"])[0]
    patched = {
        "stock": flow.add("LoraLoaderModelOnly", model=model, lora_name=path.name, strength_model=0.5),
        "ours": flow.add("AnimaApplyLoRA", model=model, lora_name=path.name, strength=0.5),
    }
    for kind, node in patched.items():
        flow.add("AnimaSaveCheckpoint", model=node[0], name=f"{name}_{kind}", precision="fp32")
    assert "not loaded" not in host.run(flow).log.lower()
    want = with_adapter(WAN, base.cast(torch.float32), open_adapter(path, WAN), Strengths(0.5), pytest.fail).tensors()
    for kind in patched:
        torch.testing.assert_close(load_file(host.base / f"output/diffusion_models/{name}_{kind}.safetensors"), want)


def test_pefts_scale_is_applied_and_follows_its_settings(host, name):
    (folder := host.base / "models/loras" / name).mkdir()
    save_file(random_lora(miniature.MODEL, "comfyui"), folder / "adapter_model.safetensors")
    for alpha in (8, 2.0):
        (folder / "adapter_config.json").write_text(json.dumps({"r": 4, "lora_alpha": alpha}), encoding="utf-8")
        flow = Flow()
        models = g.ours(flow)
        inputs = {"model": models.model, "lora_name": f"{name}/adapter_model.safetensors"}
        stock, texts = flow.add("LoraLoaderModelOnly", strength_model=alpha / 4, **inputs), g.prompts(flow, models)
        flow.keep(want=g.euler(flow, stock[0], texts, steps=1))
        flow.keep(got=g.euler(flow, flow.add("AnimaApplyLoRA", **inputs)[0], texts, steps=1))
        got = host.run(flow)
        assert error(got["got"], got["want"]) < 1e-5
