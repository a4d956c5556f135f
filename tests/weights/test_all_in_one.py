"""Each slot takes its own part of a checkpoint that holds several models."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from anima_core.base.errors import AnimaError
from anima_core.demo import miniature
from anima_core.families import open_model
from anima_core.families.anima.text_encoder import Qwen3Encoder
from anima_core.families.wan.text_encoder import Umt5Encoder
from anima_core.pipeline.file_models import load_codec
from anima_core.weights.all_in_one import ANIMA_DIT, CLIP_VISION, QWEN3, UMT5, VAE, WAN_DIT, component_of
from anima_core.weights.lazy import Entry, Weights
from anima_core.weights.tensor_file import open_weights

from ..conformance.kit import layout
from ..helpers import qwen3_lora, random_lora
from ..wan.kit import CLIP_SIZES, CPU, UMT5_SIZES, clip_shapes, scaled_fp8, umt5_shapes
from .kit import SAVE_CHECKPOINT, all_in_one

KEYS = {
    ANIMA_DIT: list(layout("anima_small")),
    QWEN3: list(layout("qwen3_small")),
    VAE: list(layout("vae_small")),
    WAN_DIT: list(layout("wan_i2v_small")),
    UMT5: [*umt5_shapes(**UMT5_SIZES), "spiece_model"],
    CLIP_VISION: list(clip_shapes(**CLIP_SIZES)),
}


def named(kind, prefix):
    return {prefix + key.removeprefix("net.").removeprefix("model.") for key in KEYS[kind]}


def taken(keys, kind):
    stored = Weights("all.safetensors", dict.fromkeys(keys, Entry((1,), torch.float32)), pytest.fail)
    return set(component_of(stored, kind).entries)


@pytest.mark.parametrize("kinds", [(ANIMA_DIT, QWEN3, VAE), (WAN_DIT, UMT5, VAE, CLIP_VISION)], ids=["anima", "wan"])
@pytest.mark.parametrize(
    "prefixes",
    [
        (*SAVE_CHECKPOINT, "clip_vision."),
        ("net.", "text_encoders.any.transformer.model.", "vae.", "image_encoder."),
        ("a.", "b.c.", "b.d.", "e."),
        ("", "te.", "autoencoder.", "clip."),
        ("net.", "model.", "", "clip."),
        ("model.diffusion_model.", "model.", "model.vae.", "model.clip."),
        ("model.", "model.text.", "", ""),
        ("", "", "", ""),
    ],
)
def test_any_prefixes_separate_the_parts(kinds, prefixes):
    parts = {kind: named(kind, prefix) for kind, prefix in zip(kinds, prefixes, strict=False)}
    keys = {"cond_stage_model.qwen3_06b.logit_scale", "v_pred", "conditioner.unknown.weight"}.union(*parts.values())
    for kind, want in parts.items():
        assert taken(keys, kind) == want


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_an_unknown_key_of_the_model_itself_is_left_for_the_loader_to_refuse(prefix):
    own = named(WAN_DIT, prefix) | {f"{prefix}vace_blocks.0.weight"}
    assert taken(own | named(VAE, "vae.") | named(UMT5, "t5."), WAN_DIT) == own


def test_an_ema_copy_is_passed_over_and_two_models_of_a_kind_are_refused():
    own = named(ANIMA_DIT, "model.diffusion_model.")
    assert taken(own | named(ANIMA_DIT, "model_ema."), ANIMA_DIT) == own
    with pytest.raises(AnimaError, match=r"several models of one kind, under (high|low)\., (high|low)\."):
        taken(named(WAN_DIT, "high.") | named(WAN_DIT, "low."), WAN_DIT)


@pytest.fixture
def whole(tmp_path):
    def write(more=None, **metadata):
        tensors = all_in_one(miniature.MODEL, miniature.TEXT_ENCODER, miniature.VAE) | (more or {})
        save_file(tensors, tmp_path / "all.safetensors", {**open_weights(miniature.TEXT_ENCODER).metadata, **metadata})
        return tmp_path / "all.safetensors"

    return write


def test_one_file_gives_the_run_of_three(anima, run_file, whole, tmp_path):
    file, path = run_file(), whole()
    anima("train", file)
    text, before = file.read_text(encoding="utf-8"), sorted(tmp_path.rglob("*.safetensors"))
    for separate in (miniature.MODEL, miniature.TEXT_ENCODER, miniature.VAE):
        text = text.replace(str(separate), str(path))
    file.write_text(text, encoding="utf-8")
    anima("train", file)
    assert sorted(tmp_path.rglob("*.safetensors")) == before  # no new cache entry, and no second result


def test_merging_writes_each_part_as_a_file_of_its_own(anima, whole, tmp_path):
    save_file(random_lora(miniature.MODEL) | qwen3_lora(miniature.TEXT_ENCODER), "lora.safetensors")
    for name, model, encoder in (
        ("one", whole(), tmp_path / "all.safetensors"),
        ("two", miniature.MODEL, miniature.TEXT_ENCODER),
    ):
        text = ["--text-encoder", encoder, "--text-encoder-out", f"{name}_text.safetensors"]
        anima("lora", "merge", "lora.safetensors", "--model", model, "--out", f"{name}.safetensors", *text)
    for part in ("", "_text"):
        assert len({open_weights(tmp_path / f"{name}{part}.safetensors").digest() for name in ("one", "two")}) == 1


def test_another_parts_quantization_does_not_matter(whole, encoder, codec):
    path = whole(_quantization_metadata=json.dumps({"layers": {"blocks.1.mlp.layer1": {"format": "nvfp4"}}}))
    assert Qwen3Encoder.load(path).identity == encoder.identity and load_codec(path, CPU).identity == codec.identity
    with pytest.raises(AnimaError, match="quantised as nvfp4"):
        open_model(path)
    description = torch.tensor(list(b'{"format": "nvfp4"}'), dtype=torch.uint8)
    path = whole({f"{SAVE_CHECKPOINT[1]}layers.0.mlp.up_proj.comfy_quant": description})
    assert open_model(path, path)[1].digest() == open_model(miniature.MODEL)[1].digest()


def test_wans_parts_with_8_bit_scales_and_the_tokenizer(wan_files, tmp_path):
    dit, text = scaled_fp8(load_file(wan_files.model("t2v"))), load_file(wan_files.umt5)
    tensors = {
        "text_encoders.spiece_model": text.pop("spiece_model"),
        "text_encoders.umt5xxl.logit_scale": torch.ones(()),
    }
    for prefix, part in {"model.diffusion_model.": dit, "text_encoders.umt5xxl.transformer.": text}.items():
        tensors |= {prefix + key: tensor for key, tensor in part.items()}
    save_file(tensors, path := tmp_path / "all.safetensors")
    save_file(dit, tmp_path / "dit.safetensors")
    assert open_model(path)[1].digest() == open_model(tmp_path / "dit.safetensors")[1].digest()
    assert Umt5Encoder.load(path, CPU).identity == Umt5Encoder.load(wan_files.umt5, CPU).identity
    with pytest.raises(AnimaError, match=r"all\.safetensors is not a Wan 2\.1 or Qwen-Image VAE"):
        load_codec(path, CPU)


@pytest.mark.parametrize("name", ["vae.pth", "vae.PT"])
def test_a_pickled_vae_may_be_wrapped_as_lightning_saves_it(codec, tmp_path, name):
    torch.save({"state_dict": load_file(miniature.VAE), "epoch": 3}, tmp_path / name)
    assert load_codec(tmp_path / name, CPU).identity == codec.identity
