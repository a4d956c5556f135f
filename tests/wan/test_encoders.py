import json
import pickle
import re

import pytest
import torch
from safetensors.torch import save_file

from anima_core.base.errors import AnimaError
from anima_core.demo import miniature
from anima_core.families.wan.clip_vision import ClipVision
from anima_core.families.wan.text_encoder import HIDDEN, Umt5Encoder
from anima_core.pipeline.file_models import load_codec

from ..conformance.kit import error, tensors_of
from .kit import CLIP_SIZES, CPU, UMT5_SIZES, clip_tensors, scaled_fp8, spiece_model, umt5_tensors

TEXTS = ["a red square moves to the left", "cat", ""]
PIXELS = torch.rand(3, 48, 80, generator=torch.Generator().manual_seed(0)) * 2 - 1


def states(encoder, texts=TEXTS, literal=True):
    return torch.cat([text[HIDDEN] for text in encoder.encode(texts, literal=literal)])


@pytest.fixture(scope="module")
def umt5(wan_files):
    return Umt5Encoder.load(wan_files.umt5, CPU)


@pytest.fixture(scope="module")
def clip(wan_files):
    return ClipVision.load(wan_files.clip, CPU)


def test_a_batch_gives_what_the_unchanged_library_gives_for_each_text(umt5):
    from transformers import UMT5Config, UMT5EncoderModel

    model = UMT5EncoderModel(UMT5Config(d_model=4096, **UMT5_SIZES)).eval()
    tensors = umt5_tensors()
    model.load_state_dict(tensors | {"encoder.embed_tokens.weight": tensors["shared.weight"]}, strict=False)
    with torch.no_grad():
        alone = [model(torch.tensor([umt5.tokenizer(text, literal=True)[0]]))[0][0] for text in TEXTS]
    assert error(states(umt5), torch.cat(alone)) < 1e-5 and len(alone[-1]) == 1


def test_a_caption_is_literal_and_a_prompt_has_weights(umt5):
    plain, weighted = (states(umt5, [f"a (cat:{weight})"], literal=False) for weight in (1, 2))
    assert torch.equal(weighted[0], plain[0]) and torch.equal(weighted[-2], 2 * plain[-2])
    assert len(states(umt5, ["a (cat:1)"])) > len(plain)


def test_a_hugging_face_folder_and_wans_own_file_hold_the_same_umt5(umt5, tmp_path):
    tensors = umt5_tensors()
    for folder in ("repository/tokenizer", "google/umt5-xxl", "repository/text_encoder"):
        (tmp_path / folder).mkdir(parents=True)
        if "text_encoder" not in folder:
            (tmp_path / folder / "spiece.model").write_bytes(spiece_model())
    del tensors["spiece_model"]
    for number in (0, 1):
        shard = dict(list(tensors.items())[number::2])
        save_file(shard, tmp_path / f"repository/text_encoder/model-0000{number + 1}-of-00002.safetensors")
    names = {
        "shared": "token_embedding",
        "encoder.final_layer_norm": "norm",
        "encoder.block": "blocks",
        "layer.0.layer_norm": "norm1",
        "layer.1.layer_norm": "norm2",
        "layer.0.SelfAttention.relative_attention_bias": "pos_embedding.embedding",
        "layer.0.SelfAttention": "attn",
        **{f"layer.1.DenseReluDense.{a}": f"ffn.{b}" for a, b in (("wi_0", "gate.0"), ("wi_1", "fc1"), ("wo", "fc2"))},
    }
    torch.save({re.sub("|".join(names), lambda m: names[m[0]], k): t for k, t in tensors.items()}, tmp_path / "t5.pth")
    for path in ("repository", "repository/text_encoder", "t5.pth"):
        other = Umt5Encoder.load(tmp_path / path, CPU)
        assert other.identity == umt5.identity and torch.equal(states(other), states(umt5))


@pytest.mark.parametrize("kind", ["fp8", "int8", "file"])
def test_umt5_in_8_bits_is_close_and_has_its_own_cache_entries(umt5, tmp_path, kind, observer):
    save_file(scaled_fp8(umt5_tensors(), lambda key: "block" in key and "bias" not in key), tmp_path / "8.safetensors")
    small = Umt5Encoder.load(tmp_path / "8.safetensors", CPU) if kind == "file" else umt5.quantized(kind, CPU, observer)
    assert 1e-4 < error(states(small), states(umt5)) < 0.15 and small.identity != umt5.identity
    assert small.stack.block[1].layer[1].DenseReluDense.wo.weight.element_size() == 1


def test_clip_gives_the_librarys_state_before_its_last_layer(clip):
    from transformers import CLIPVisionConfig, CLIPVisionModel

    config = CLIPVisionConfig(hidden_size=1280, num_attention_heads=16, patch_size=14, hidden_act="gelu", **CLIP_SIZES)
    model, seen = CLIPVisionModel(config).eval(), []
    tensors = {key.removeprefix("vision_model."): tensor for key, tensor in clip_tensors().items()}
    assert not getattr(model, "vision_model", model).load_state_dict(tensors, strict=False).missing_keys
    with clip.tower.embeddings.register_forward_pre_hook(lambda module, args: seen.append(args[0])), torch.no_grad():
        got = clip.encode(PIXELS)
        assert error(got, model(seen[0], output_hidden_states=True).hidden_states[-2][0]) < 1e-5
    assert got.shape == (257, 1280)


def test_a_hugging_face_folder_and_wans_own_file_hold_the_same_clip(clip, tmp_path):
    tensors = clip_tensors()
    (tmp_path / "image_encoder").mkdir()
    save_file(tensors, tmp_path / "image_encoder/model.safetensors")
    (tmp_path / "image_encoder/config.json").write_text(json.dumps({"num_attention_heads": 16}))
    ours = {key.removeprefix("vision_model."): tensor for key, tensor in tensors.items()}
    theirs = {
        "cls_embedding": ours["embeddings.class_embedding"][None, None],
        "pos_embedding": ours["embeddings.position_embedding.weight"][None],
        "patch_embedding.weight": ours["embeddings.patch_embedding.weight"],
        "head": torch.zeros(2, 2),
    }
    names = {"layer_norm1": "norm1", "layer_norm2": "norm2", "self_attn.out_proj": "attn.proj"}
    for part in ("weight", "bias"):
        theirs |= {
            f"pre_norm.{part}": ours[f"pre_layrnorm.{part}"],
            f"post_norm.{part}": ours[f"post_layernorm.{part}"],
        }
        for n in range(CLIP_SIZES["num_hidden_layers"]):
            for a, b in (names | {"mlp.fc1": "mlp.0", "mlp.fc2": "mlp.2"}).items():
                theirs[f"transformer.{n}.{b}.{part}"] = ours[f"encoder.layers.{n}.{a}.{part}"]
            fused = [ours[f"encoder.layers.{n}.self_attn.{x}_proj.{part}"] for x in "qkv"]
            theirs[f"transformer.{n}.attn.to_qkv.{part}"] = torch.cat(fused)
    torch.save({f"visual.{key}": t for key, t in theirs.items()} | {"log_scale": torch.ones(())}, tmp_path / "clip.pth")
    for path in (tmp_path, tmp_path / "clip.pth"):
        other = ClipVision.load(path, CPU)
        assert other.identity == clip.identity and torch.equal(other.encode(PIXELS), clip.encode(PIXELS))


def test_the_wrong_file_is_named(wan_files, tmp_path):
    tensors = umt5_tensors()
    save_file({k: t for k, t in tensors.items() if "bias" not in k or ".block.0." in k}, tmp_path / "t5xxl.safetensors")
    (tmp_path / "code.pth").write_bytes(pickle.dumps(print))
    (tmp_path / "spiece.model").write_bytes(spiece_model(290))
    for load, path, message in (
        (Umt5Encoder.load, miniature.TEXT_ENCODER, "not a UMT5 text encoder: it seems to be a Qwen3"),
        (Umt5Encoder.load, wan_files.clip, "seems to be a CLIP vision encoder"),
        (Umt5Encoder.load, tmp_path / "t5xxl.safetensors", "is a T5 encoder, such as FLUX's"),
        (Umt5Encoder.load, tmp_path / "code.pth", "holds more than tensors"),
        (ClipVision.load, wan_files.umt5, "not a CLIP vision encoder: it seems to be a UMT5"),
        (lambda *args: Umt5Encoder.load(*args, tmp_path), wan_files.umt5, "has 290 tokens, for an embedding table"),
        (lambda *args: Umt5Encoder.load(*args, tmp_path / "no"), wan_files.umt5, "not a tokenizer's folder"),
    ):
        with pytest.raises(AnimaError, match=message):
            load(path, CPU)


def test_wans_own_vae_file_is_read(wan_files, tmp_path):
    torch.save(tensors_of("vae_small"), tmp_path / "vae.pth")
    assert load_codec(tmp_path / "vae.pth", CPU).identity == load_codec(wan_files.vae, CPU).identity
