"""8-bit frozen weights, and checkpoints that come in 8 bits."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from anima_core.base.errors import AnimaError
from anima_core.demo import miniature
from anima_core.families import open_model
from anima_core.families.anima.context import HIDDEN
from anima_core.families.anima.family import ANIMA
from anima_core.families.anima.text_encoder import Qwen3Encoder, hidden_states, load_qwen3
from anima_core.runtime.counting import ByteCounter
from anima_core.runtime.matmul import dense, matmul
from anima_core.runtime.quantizing import FORMATS, quantized
from anima_core.weights.lazy import Weights
from anima_core.weights.tensor_file import open_weights

from ..conformance.kit import TOKENS, error, tensors_of
from ..helpers import with_depth

FP8, KEY = torch.float8_e4m3fn, "net.blocks.1.mlp.layer2.weight"
ERRORS = {"int8": 0.01, "fp8": 0.03}


def weight(seed=0):
    return torch.randn(64, 256, generator=torch.Generator().manual_seed(seed)) * torch.logspace(-3, 0, 64)[:, None]


@pytest.mark.parametrize("kind", FORMATS)
def test_each_row_keeps_its_precision_whatever_its_size(kind):
    want = torch.cat([weight(), weight() * 1e-5, torch.zeros(1, 256)])
    got = dense(*quantized(want, kind), torch.float32)
    assert max(map(error, got[:-1], want[:-1])) < 1.2 * ERRORS[kind] and not got[-1].any()


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("is_scaled", [False, True])
def test_weights_from_an_fp8_file_are_not_rounded_again(seed, is_scaled):
    scale = weight(seed).abs().max() / 448 if is_scaled else 1
    read = ((weight(seed) / scale).to(FP8).float() * scale).bfloat16()
    assert error(dense(*quantized(read, "fp8"), torch.float32), read) < 4e-3


@pytest.mark.parametrize("kind", FORMATS)
def test_the_backward_pass_is_right_and_keeps_no_wide_weight(kind):
    stored, x = quantized(weight(), kind), torch.randn(2, 256, requires_grad=True)
    with ByteCounter() as counter:
        y = matmul(x, *stored)
    assert counter.live == y.nbytes
    assert error(torch.autograd.grad(y.sum(), x)[0], dense(*stored, torch.float32).sum(0).expand(2, -1)) < 1e-6


@pytest.mark.parametrize("kind", FORMATS)
def test_a_model_keeps_its_sensitive_layers_and_reports_its_error(small, observer, kind):
    weights = ANIMA.own_weights(Weights.of(with_depth(tensors_of("anima_small"), 4)))
    model = ANIMA.load_quantized(weights, kind, observer=observer)
    narrow = [name for name, parameter in model.named_parameters() if parameter.dtype == FORMATS[kind]]
    assert len(narrow) == 20 and {name.split(".")[1] for name in narrow} == {"1", "2"}
    assert {name.split(".")[2] for name in narrow} == {"self_attn", "cross_attn", "mlp"}
    errors = {
        n: error(dense(model.get_parameter(n), model.get_parameter(f"{n}_scale"), torch.float32), weights.read(n))
        for n in narrow
    }
    assert (
        f"20 layers are held in {kind}" in observer.text and f"at most by {max(errors.values()):.2%}" in observer.text
    )
    assert 0 < error(small.velocity(model), small.velocity(ANIMA.load(weights))) < 3 * ERRORS[kind]


@pytest.fixture
def deep_encoder(tmp_path):
    stored = open_weights(miniature.TEXT_ENCODER)
    tensors, depth = stored.tensors(), stored.depth(f"{stored.prefix_of('layers.0.mlp.up_proj.weight')}layers.")
    tensors |= {k.replace("layers.0.", f"layers.{depth}."): t.clone() for k, t in tensors.items() if "layers.0." in k}
    save_file(tensors, tmp_path / "deep.safetensors", dict(stored.metadata))
    return tmp_path / "deep.safetensors"


@pytest.mark.parametrize("kind", FORMATS)
def test_a_text_encoder_is_another_one_in_8_bits_and_still_takes_changes(deep_encoder, observer, kind):
    plain = Qwen3Encoder.load(deep_encoder)
    identity, narrow = plain.identity, plain.quantized(kind, "cpu", observer)
    again = narrow.changed(lambda weights: weights)
    want, got, kept = (one.encode(["a red star"], literal=True)[0][HIDDEN] for one in (plain, narrow, again))
    assert 0 < error(got, want) < 3 * ERRORS[kind] and error(kept, got) < 0.01 and "The text encoder: " in observer.text
    assert narrow.identity != identity == Qwen3Encoder(plain.model, plain.tokenizers).identity
    assert FORMATS[kind] in {parameter.dtype for parameter in again.model.parameters()}


@pytest.mark.parametrize("kind", FORMATS)
def test_a_quantized_run_is_another_run_that_learns_alike(anima, run_file, tmp_path, deep_encoder, kind):
    def train(more):
        file = run_file(f"network_args = ['dora_wd=True']\n{more}")
        file.write_text(file.read_text().replace(str(miniature.TEXT_ENCODER), str(deep_encoder)))
        return anima("train", file).err

    train("")
    told = train(f"quantize = '{kind}'\nquantize_text_encoder = '{kind}'\nblocks_to_swap = 6\n")
    assert f"quantization was not set and is now {kind}" in told and told.count(f"held in {kind}") == 2
    plain, narrow = (
        [json.loads(line)["loss"] for line in (tmp_path / f"out/{name}.log.jsonl").read_text().splitlines()]
        for name in ("mine", "mine_2")
    )
    assert narrow != plain and narrow == pytest.approx(plain, rel=0.1)
    assert "finished" in anima("train", tmp_path / "out/mine_2.run.toml").err


def test_sampling_takes_8_bits_and_a_kernel(anima, tmp_path):
    files = ["--model", miniature.MODEL, "--text-encoder", miniature.TEXT_ENCODER, "--vae", miniature.VAE]
    rest = ["--prompt", "a red star", "--width", 64, "--height", 64, "--steps", 4, "--out", "x.png", "--save-latents"]
    anima("sample", *files, *rest, "a")
    told = anima("sample", *files, *rest, "b", "--quantize", "int8", "--attention", "cudnn").err
    assert "held in int8" in told and "in place of cudnn" in told
    assert 0 < error(*(load_file(tmp_path / name)["latents"] for name in "ba")) < 0.03


def described(**description):
    return torch.tensor(list(json.dumps(description).encode()), dtype=torch.uint8)


def in_8_bits(tensors, name, grid, dtype=FP8):
    """The file's tensors, and the values that they stand for."""
    stored, meant = dict(tensors), dict(tensors)
    for key in (key for key, tensor in tensors.items() if tensor.ndim == 2 and "proj" in key and "embed" not in key):
        rows, columns = grid(*tensors[key].shape)[:2] if name and len(grid(1, 1)) > 1 else (1, 1)
        tiles = tensors[key].float().view(rows, -1, columns, tensors[key].shape[1] // columns)
        scale = tiles.abs().amax((1, 3), keepdim=True) / 100 if name else torch.ones(())
        values = (tiles / scale).to(dtype)
        stored[key], meant[key] = values.view(tensors[key].shape), (values.float() * scale).view(tensors[key].shape)
        if name:
            stored[key.removesuffix("weight") + name] = scale.view(grid(*tensors[key].shape))
    return stored, meant


@pytest.mark.parametrize(
    ("name", "grid", "dtype", "more"),
    [
        ("", None, FP8, {}),
        ("", None, torch.float8_e5m2, {}),
        ("scale_weight", lambda r, c: (1,), FP8, {"net.scaled_fp8": torch.zeros(2, dtype=FP8)}),
        ("scale_weight", lambda r, c: (r, 2, 1), FP8, {"net.blocks.0.mlp.layer1.scale_input": torch.ones(())}),
        (
            "weight_scale",
            lambda r, c: (),
            FP8,
            {"net.blocks.0.mlp.layer1.comfy_quant": described(format="float8_e4m3fn")},
        ),
        ("weight_scale", lambda r, c: (r, 1), torch.int8, {}),
        ("weight_scale_inv", lambda r, c: (2, 2), FP8, {}),
    ],
    ids=["e4m3", "e5m2", "comfyui_old", "musubi_blocks", "comfyui", "int8_rows", "transformers_tiles"],
)
def test_an_8_bit_checkpoint_is_read(small, tmp_path, name, grid, dtype, more):
    stored, meant = in_8_bits(tensors_of("anima_small"), name, grid, dtype)
    save_file(stored | more, tmp_path / "model.safetensors")
    got, want = (
        ANIMA.load(w) for w in (open_model(tmp_path / "model.safetensors")[1], ANIMA.own_weights(Weights.of(meant)))
    )
    assert error(small.velocity(got), small.velocity(want)) < (5e-3 if name else 1e-6)


def test_an_fp8_text_encoder_is_read(small, tmp_path):
    save_file(in_8_bits(tensors_of("qwen3_small"), "weight_scale", lambda r, c: ())[0], tmp_path / "qwen.safetensors")
    (got,) = hidden_states(load_qwen3(tmp_path / "qwen.safetensors", "cpu")[0], [TOKENS[0]["prompt"]["qwen3"]])
    assert error(got, small.texts[0][HIDDEN]) < 0.1


@pytest.mark.parametrize(
    ("more", "metadata", "message"),
    [
        ({"net.blocks.1.mlp.layer2.comfy_quant": described(format="nvfp4")}, {}, "quantised as nvfp4"),
        ({"net.blocks.1.mlp.layer2.comfy_quant": described(format="int8_tensorwise", convrot=True)}, {}, "as convrot"),
        ({}, {"_quantization_metadata": '{"layers": {"a": {"format": "mxfp8"}}}'}, "quantised as mxfp8"),
        ({}, {"_quantization_metadata": "[1"}, "damaged description"),
        ({f"{KEY}_scale": torch.ones(7)}, {}, r"scales of shape \[7\] that do not fit net.blocks.1"),
    ],
)
def test_other_quantizations_are_refused_by_name(tmp_path, more, metadata, message):
    tensors = tensors_of("anima_small")
    save_file(tensors | {KEY: tensors[KEY].to(FP8)} | more, tmp_path / "model.safetensors", metadata)
    with pytest.raises(AnimaError, match=message):
        open_model(tmp_path / "model.safetensors")
