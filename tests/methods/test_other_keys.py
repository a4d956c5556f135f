"""Norms, modulation and the rarer spellings. `tests/host/test_other_files.py` compares them with ComfyUI's loader."""

import pytest
import torch
from safetensors.torch import save_file

from anima_core.base.errors import AnimaError
from anima_core.demo import miniature
from anima_core.families import open_model
from anima_core.families.anima.family import ANIMA
from anima_core.families.wan.family import WAN
from anima_core.methods.lora.applying import text_with_adapter, with_adapter
from anima_core.methods.lora.files import open_any_adapter
from anima_core.methods.lora.keys import KEY_STYLES, read_adapter
from anima_core.methods.lora.strengths import Strengths
from anima_core.weights.lazy import Weights
from anima_core.weights.tensor_file import open_weights

from .kit import other_spellings


@pytest.fixture(scope="module")
def base(wan_files):
    return open_model(wan_files.model("t2v"))[1].cast(torch.float32)


def changes(base, file, strength=1.0):
    result = with_adapter(WAN, base, file, Strengths(strength), pytest.fail)
    return {key: change for key in base.entries if (change := result.read(key) - base.read(key)).any()}


def test_each_key_reaches_its_parameter_also_after_converting(anima, base, tmp_path):
    modulation = {
        "diffusion_model.blocks.0.diff_m": torch.rand(1, 6, 256),
        "lora_unet_head.diff_m": torch.rand(1, 2, 256),
    }
    save_file(tensors := other_spellings(base) | modulation, path := tmp_path / "theirs.safetensors")
    got = changes(base, open_any_adapter(path)[0], 0.5)
    for parameter, key in {
        "blocks.0.modulation": "diffusion_model.blocks.0.diff_m",
        "head.modulation": "lora_unet_head.diff_m",
        "blocks.0.norm3.weight": "lora_unet_blocks_0_norm3.w_norm",
        "blocks.0.norm3.bias": "lora_unet_blocks_0_norm3.b_norm",
    }.items():
        assert torch.allclose(got[parameter], tensors[key] / 2, atol=1e-6)
    assert len(got) == 13
    report = anima("lora", "inspect", path).out
    assert "loader applies it" in report and "samples without the changes to blocks.0.modulation and 1 more" in report
    for style in KEY_STYLES:
        anima("lora", "resize", path, "--rank", 2, "--style", style, "--out", f"{style}.safetensors")
        again = changes(base, open_any_adapter(tmp_path / f"{style}.safetensors")[0], 0.5)
        torch.testing.assert_close(again, got)


def test_wan_funs_prefix_is_read_where_comfyui_would_ignore_it(base):
    tensors = {key: tensor for key, tensor in other_spellings(base).items() if "norm_q" in key}
    file = read_adapter(Weights.of(tensors), WAN)
    assert list(file.layers) == ["blocks.0.self_attn.norm_q"] and file.styles == ("the prefix lora_unet__",)


def test_animas_and_qwen3s_norms():
    model, text = open_model(miniature.MODEL)[1], open_weights(miniature.TEXT_ENCODER)
    names = {
        "lora_unet_blocks_0_self_attn_q_norm": (model, "blocks.0.self_attn.q_norm.weight"),
        "lora_te_layers_0_input_layernorm": (text, "model.layers.0.input_layernorm.weight"),
        "text_encoders.transformer.model.norm": (text, "model.norm.weight"),
    }
    tensors = {f"{name}.w_norm": torch.ones(weights.shape(key, 1)) for name, (weights, key) in names.items()}
    file = read_adapter(Weights.of(tensors), ANIMA)
    result = with_adapter(ANIMA, model, file, Strengths(), pytest.fail, torch.float32)
    result = result.joined(text_with_adapter(text, file, Strengths(), torch.float32))
    assert all(torch.equal(result.read(key), weights.read(key).float() + 1) for weights, key in names.values())


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("diffusion_model.blocks.0.diff_m", "blocks.0.modulation is 256, and this model's is 1x6x256"),
        (
            "diffusion_model.blocks.0.self_attn.norm_q.b_norm",
            "match no layer of this model: blocks.0.self_attn.norm_q.bias",
        ),
        ("diffusion_model.blocks.0.self_attn.q.lora_B.bias", "without the LoRA"),
    ],
)
def test_a_change_that_does_not_fit_is_named(base, key, message):
    with pytest.raises(AnimaError, match=message):
        changes(base, read_adapter(Weights.of({key: torch.ones(256)}), WAN))
