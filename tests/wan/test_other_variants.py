"""A LoRA for Wan 2.1's image-to-video model, on models that lack its layers for the image."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from anima_core import read_run_file, train_run
from anima_core.base.errors import AnimaError
from anima_core.families import open_model
from anima_core.families.wan.family import WAN
from anima_core.methods.lora.files import fitted
from anima_core.methods.lora.keys import read_adapter
from anima_core.weights.lazy import Weights

Q = "blocks.0.self_attn.q"


def pair(layer, width=256):
    shapes = {"lora_A": (4, width), "lora_B": (width, 4)}
    return {f"diffusion_model.{layer}.{part}.weight": torch.full(shape, 0.1) for part, shape in shapes.items()}


IMAGE_LAYERS = pair("blocks.0.cross_attn.k_img") | pair("blocks.1.cross_attn.v_img") | pair("img_emb.proj.3")
DENSE = {
    "diffusion_model.blocks.0.cross_attn.norm_k_img.diff": torch.ones(256),
    "diffusion_model.blocks.0.cross_attn.k_img.diff_b": torch.ones(256),
    "diffusion_model.patch_embedding.diff": torch.ones(256, 36, 1, 2, 2),
}


@pytest.mark.parametrize(("kind", "changed"), [("i2v_low", {Q, "patch_embedding"}), ("t2v_low", {Q})])
def test_the_rest_is_merged(anima, wan_files, kind, changed):
    save_file(pair(Q) | IMAGE_LAYERS | DENSE, "i2v.safetensors")
    model = wan_files.model_22(kind)
    said = anima("lora", "merge", "i2v.safetensors", "--model", model, "--precision", "fp32", "--out", "m.safetensors")
    base = load_file(model)
    merged = load_file("m.safetensors")
    assert {key.removesuffix(".weight") for key in base if not torch.equal(base[key], merged[key])} == changed
    assert all(name in said.out + said.err for name in (".k_img", "v_img", "norm_k_img", "img_emb"))


def test_training_goes_on_from_the_rest(wan_run, observer, tmp_path):
    save_file(pair(Q) | IMAGE_LAYERS, start := tmp_path / "i2v.safetensors")
    run = read_run_file(wan_run(network_weights=start, dim_from_weights=True, max_train_steps=1), print)
    assert len(load_file(train_run(run, observer).path)) == 2 and "k_img" in observer.text


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        (IMAGE_LAYERS, "match no layer"),
        (IMAGE_LAYERS | pair(Q, 128), "another size"),
        (IMAGE_LAYERS | pair(Q) | pair("blocks.7.self_attn.q"), "has a block 7"),
    ],
)
def test_a_lora_for_another_model_is_refused(wan_files, tensors, cause):
    model = WAN.skeleton(open_model(wan_files.model_22("i2v_low"))[1])
    with pytest.raises(AnimaError, match=cause):
        fitted(read_adapter(Weights.of(tensors), WAN), WAN, model, pytest.fail)
