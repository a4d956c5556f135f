from dataclasses import replace

import pytest
import torch

from anima_core.base.errors import AnimaError
from anima_core.families.anima.family import ANIMA
from anima_core.methods.lora.keys import KEY_STYLES, lora_tensors, read_lora
from anima_core.methods.lora.layers import attached, fresh_lora
from anima_core.methods.lora.settings import LoraSettings
from anima_core.weights.lazy import Weights
from anima_core.weights.tensor_file import open_weights

from ..conformance.kit import error, layout, tensors_of
from ..helpers import with_depth


def of_depth(depth):
    return ANIMA.skeleton(ANIMA.own_weights(Weights.of(with_depth(tensors_of("anima_small"), depth))))


def lora_for(model, keep=lambda path: True, **metadata):
    lora = fresh_lora(model, filter(keep, ANIMA.default_targets(model)), LoraSettings(), 0)
    return replace(Weights.of(lora_tensors(lora, "kohya", torch.float32), "style.safetensors"), metadata=metadata)


@pytest.mark.parametrize("style", KEY_STYLES)
def test_both_styles_come_back_with_the_same_effect(small, stand_in, style):
    lora = read_lora(open_weights(stand_in("anima_small_lora")), ANIMA, small.model)
    assert all(factors.scale != 1 for factors in lora.values())
    tensors = lora_tensors(lora, style, torch.float32)
    with attached(small.model, read_lora(Weights.of(tensors), ANIMA, small.model)):
        assert error(small.velocity(), small.want["velocity_lora"]) < 1e-5
    assert error(small.velocity(), small.want["velocity"]) < 1e-5


def test_key_names(small):
    lora = fresh_lora(small.model, ANIMA.default_targets(small.model), LoraSettings(), 0)
    assert lora_tensors(lora, "kohya", torch.float32).keys() == layout("anima_small_lora").keys()
    names = lora_tensors(lora, "comfyui", torch.float32).keys()
    assert len(names) == 2 * len(lora) and "diffusion_model.blocks.0.self_attn.q_proj.lora_A.weight" in names


def test_mixed_ranks_keep_their_own_scales(small):
    first, second = ANIMA.default_targets(small.model)[:2]
    lora = {
        **fresh_lora(small.model, [first], LoraSettings(2, 1), 0),
        **fresh_lora(small.model, [second], LoraSettings(8, 16), 0),
    }
    got = read_lora(Weights.of(lora_tensors(lora, "kohya", torch.float32)), ANIMA, small.model)
    assert (got[first].scale, got[second].scale) == (0.5, 2)


def test_a_28_block_lora_is_refused_on_40_blocks_even_if_it_skips_some():
    shallow, deep = of_depth(28), of_depth(40)
    for lora in (lora_for(shallow), lora_for(shallow, lambda path: path.startswith("blocks.7."))):
        assert read_lora(lora, ANIMA, shallow)
        with pytest.raises(AnimaError, match=r"style\.safetensors is for a model of 28 blocks, and this one has 40"):
            read_lora(lora, ANIMA, deep)
    with pytest.raises(AnimaError, match="match no layer"):
        read_lora(lora_for(deep), ANIMA, shallow)


def test_metadata_settles_the_depth_of_a_lora_that_only_has_early_blocks():
    lora = lora_for(of_depth(40), lambda path: path.startswith("blocks.7."), anima_blocks="40")
    assert read_lora(lora, ANIMA, of_depth(40))
    with pytest.raises(AnimaError, match="40 blocks, and this one has 28"):
        read_lora(lora, ANIMA, of_depth(28))


def test_a_lora_is_never_half_applied(small):
    tensors, key = tensors_of("anima_small_lora"), "lora_unet_blocks_0_mlp_layer1.lora_up.weight"
    for changed, message in (
        (tensors | {key.replace("lora_up.weight", "dora_scale"): torch.ones(1)}, "dora_scale"),
        ({name: tensor for name, tensor in tensors.items() if name != key}, "lacks one of the two"),
        (tensors | {key: tensors[key][1:]}, "another size"),
        (tensors_of("vae_small"), "not a LoRA"),
    ):
        with pytest.raises(AnimaError, match=message):
            read_lora(Weights.of(changed), ANIMA, small.model)
