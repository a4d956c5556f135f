"""Model files as people have them: every prefix and depth, split up, misplaced or damaged."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from anima_core.base.errors import AnimaError
from anima_core.families import open_model
from anima_core.families.anima.family import ANIMA
from anima_core.families.anima.text_encoder import hidden_states, load_qwen3
from anima_core.families.wan_vae.loading import load_vae
from anima_core.weights.lazy import Entry, Weights
from anima_core.weights.tensor_file import open_weights

from ..conformance.kit import error, layout, tensors_of


@pytest.fixture
def bare():
    return {key.removeprefix("net."): tensor for key, tensor in tensors_of("anima_small").items()}


@pytest.fixture
def saved(tmp_path):
    def save(tensors, name="model.safetensors"):
        save_file(tensors, tmp_path / name)
        return tmp_path / name

    return save


def load(path, adapter=None):
    family, weights = open_model(path, adapter)
    return family.load(weights)


@pytest.mark.parametrize("prefix", ["", "net.", "diffusion_model.", "model.diffusion_model."])
def test_every_prefix_loads_and_position_buffers_are_ignored(small, bare, saved, prefix):
    bare |= {"pos_embedder.seq": torch.arange(77.0), "pos_embedder.dim_spatial_range": torch.zeros(3)}
    model = load(saved({prefix + key: tensor for key, tensor in bare.items()}))
    assert torch.equal(small.velocity(model), small.velocity())


@pytest.mark.parametrize("prefix", ["", "llm_adapter.", "net.llm_adapter."])
def test_a_separate_adapter_file(small, bare, saved, prefix):
    adapter = {prefix + key.removeprefix("llm_adapter."): t for key, t in bare.items() if "llm_adapter." in key}
    rest = saved({key: tensor for key, tensor in bare.items() if "llm_adapter." not in key})
    assert torch.equal(small.velocity(load(rest, saved(adapter, "adapter.safetensors"))), small.velocity())
    with pytest.raises(AnimaError, match="no LLM adapter"):
        load(rest)


def test_a_separate_adapter_replaces_the_models_own(bare, saved):
    other = {key: tensor * 2 for key, tensor in bare.items()}
    model = load(saved(bare), saved(other, "other.safetensors"))
    for key, tensor in model.state_dict().items():
        assert torch.equal(tensor, (other if key.startswith("llm_adapter.") else bare)[key])


def test_the_full_size_layout_fits_with_no_key_left_over_and_nothing_read():
    entries = {key: Entry(tuple(shape), torch.bfloat16) for key, shape in layout("anima_2b").items()}
    model = ANIMA.skeleton(ANIMA.own_weights(Weights("2b", entries, pytest.fail)))
    assert (model.config.depth, model.config.width, len(ANIMA.default_targets(model))) == (28, 2048, 280)
    assert all(parameter.is_meta for parameter in model.parameters())


def test_loading_makes_no_second_copy(bare):
    model = ANIMA.load(Weights.of(bare))
    assert all(parameter.data_ptr() == bare[key].data_ptr() for key, parameter in model.named_parameters())


@pytest.mark.parametrize(
    "key",
    ["blocks.1.mlp.layer2.weight", "x_embedder.proj.1.weight", "llm_adapter.norm.weight", "t_embedding_norm.weight"],
)
def test_a_missing_key_is_named(bare, saved, key):
    with pytest.raises(AnimaError, match=rf"model\.safetensors lacks {key}"):
        load(saved({f"net.{name}": tensor for name, tensor in bare.items() if name != key}))


def test_extra_keys_wrong_shapes_and_quantised_weights_are_named(bare, saved):
    key = "blocks.1.mlp.layer2.weight"
    for change, message in (
        ({"blocks.0.stray": torch.zeros(1)}, "unexpected blocks.0.stray"),
        ({key: torch.zeros(3, 3)}, f"wrong shape for {key}"),
        ({key: bare[key].to(torch.int8)}, "is quantised"),
    ):
        with pytest.raises(AnimaError, match=message):
            load(saved(bare | change))


LOADERS = {
    "anima_small": load,
    "qwen3_small": lambda path: load_qwen3(path, "cpu"),
    "vae_small": lambda path: load_vae(open_weights(path)),
}
KINDS = {
    "anima_small": "an Anima diffusion model",
    "qwen3_small": "a Qwen3 text encoder",
    "vae_small": "a Wan or Qwen-Image VAE",
    "anima_small_lora": "a LoRA",
}


@pytest.mark.parametrize(("slot", "file"), [(slot, file) for slot in LOADERS for file in KINDS if slot != file])
def test_the_wrong_file_in_a_slot(stand_in, slot, file):
    with pytest.raises(AnimaError, match=rf"{file}\.safetensors is not .* seems to be {KINDS[file]}"):
        LOADERS[slot](stand_in(file))


@pytest.mark.parametrize("slot", LOADERS)
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "cut off"),
        (lambda data: data[:100], "cut off"),
        (lambda data: data[:20] + b"\xff" + data[21:], "damaged header"),
        (lambda data: b"", "empty"),
        (lambda data: b"<!DOCTYPE html><html>", "a web page"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (lambda data: b"PK\x03\x04" + bytes(99), "pickled"),
    ],
)
def test_a_failed_download(stand_in, tmp_path, slot, damage, message):
    path = tmp_path / "download.safetensors"
    path.write_bytes(damage(stand_in(slot).read_bytes()))
    with pytest.raises(AnimaError, match=rf"download\.safetensors.*{message}"):
        LOADERS[slot](path)


def test_qwen3_from_a_sharded_hugging_face_folder_with_its_own_theta(stand_in, tmp_path):
    tensors, ids = load_file(stand_in("qwen3_small")), [list(range(40))]
    keys = sorted(tensors)
    save_file({key: tensors[key] for key in keys[:5]}, tmp_path / "model-00001-of-00002.safetensors")
    rest = {key: tensors[key] for key in keys[5:]} | {"lm_head.weight": torch.zeros(2, 2)}
    save_file(rest, tmp_path / "model-00002-of-00002.safetensors")
    (want,) = hidden_states(load_qwen3(stand_in("qwen3_small"), "cpu")[0], ids)
    for config, same in (
        ({"rope_theta": 1e6}, True),
        ({"rope_theta": 100}, False),
        ({"rope_parameters": {"rope_theta": 100}}, False),
    ):
        (tmp_path / "config.json").write_text(json.dumps(config))
        assert (error(hidden_states(load_qwen3(tmp_path, "cpu")[0], ids)[0], want) < 1e-6) == same


def diffusers_name(key):
    side, _, rest = key.partition(".")
    if side in ("conv1", "conv2"):
        return f"{'quant_conv' if side == 'conv1' else 'post_quant_conv'}.{rest}"
    if match := re.match(r"upsamples\.(\d+)\.(.*)", rest):
        block, place = divmod(int(match[1]), 4)
        rest = f"up_blocks.{block}.{'upsamplers.0' if place == 3 else f'resnets.{place}'}.{match[2]}"
    for old, new in {
        "conv1.": "conv_in.",
        "head.0.": "norm_out.",
        "head.2.": "conv_out.",
        "middle.0.": "mid_block.resnets.0.",
        "middle.1.": "mid_block.attentions.0.",
        "middle.2.": "mid_block.resnets.1.",
        "downsamples.": "down_blocks.",
        "residual.0.": "norm1.",
        "residual.2.": "conv1.",
        "residual.3.": "norm2.",
        "residual.6.": "conv2.",
        "shortcut.": "conv_shortcut.",
    }.items():
        rest = rest.replace(old, new)
    return f"{side}.{rest}"


def test_the_vae_under_diffusers_names(saved):
    tensors = tensors_of("vae_small")
    got = load_vae(open_weights(saved({diffusers_name(key): t for key, t in tensors.items()}))).state_dict()
    assert got.keys() == tensors.keys() and all(torch.equal(got[key], tensors[key].float()) for key in got)


@pytest.mark.parametrize("load", [Weights.tensors, lambda weights: weights.read("b")], ids=["in order", "in part"])
def test_the_digest_made_while_loading_is_the_plain_one(load):
    weights = Weights.of({key: torch.full([3], float(ord(key))) for key in "qwertyuiopasdfghjklzxcvbnm"})
    assert weights.with_digest(load)[1] == weights.digest()
