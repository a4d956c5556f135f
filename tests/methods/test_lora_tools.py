"""Reading every style, and the `anima lora` commands."""

import hashlib
import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from anima_core.base.errors import AnimaError
from anima_core.demo import miniature
from anima_core.families import open_model
from anima_core.families.anima.family import ANIMA
from anima_core.methods.lora.editing import Budget, extracted, reduced
from anima_core.methods.lora.files import open_adapter
from anima_core.methods.lora.keys import KEY_STYLES, lora_tensors, read_adapter
from anima_core.methods.lora.settings import LoraSettings
from anima_core.methods.lora.strengths import Strengths
from anima_core.methods.lora.updates import LoRAWeights, updated
from anima_core.runs.lora_file import LoraFile
from anima_core.weights.lazy import Weights
from anima_core.weights.tensor_file import open_weights

from ..conformance.kit import error
from ..helpers import qwen3_lora, random_adapter, random_lora, with_depth
from ..jobs.publishing_kit import give_scores
from ..training.kit import ADAPTERS

LAYER = "blocks.0.self_attn.output_proj"
SAMPLE = ["sample", "--vae", miniature.VAE, "--prompt", "a red star", "--width", 32, "--height", 32, "--steps", 2]


@pytest.fixture(scope="module")
def model():
    return ANIMA.load(open_model(miniature.MODEL)[1])


@pytest.fixture
def latents(anima):
    def sample(*options, model=miniature.MODEL, encoder=miniature.TEXT_ENCODER):
        anima(
            *SAMPLE, "--model", model, "--text-encoder", encoder, *options, "--out", "x.png", "--save-latents", "x.st"
        )
        return load_file("x.st")["latents"].clone()

    return sample


def read(tensors):
    return read_adapter(Weights.of(tensors, "theirs.safetensors"), ANIMA)


def named(name, down="lora_A.weight", up="lora_B.weight"):
    return {f"{name}.{down}": torch.ones(2, 3), f"{name}.{up}": torch.ones(4, 2)}


@pytest.mark.parametrize(
    ("name", "path"),
    [
        *((prefix + LAYER, LAYER) for prefix in ("diffusion_model.", "net.", "", "base_model.model.", "transformer.")),
        ("lora_unet_blocks_0_self_attn_output_proj", LAYER),
        ("lycoris_blocks_0_self_attn_output_proj", LAYER),
        ("lora_unet_blocks_39_adaln_modulation_cross_attn_2", "blocks.39.adaln_modulation_cross_attn.2"),
        ("lora_unet_llm_adapter_blocks_5_mlp_0", "llm_adapter.blocks.5.mlp.0"),
        ("lora_unet_t_embedder_1_linear_2", "t_embedder.1.linear_2"),
        ("transformer.transformer_blocks.0.attn1.to_out.0", LAYER),
        ("transformer.transformer_blocks.7.attn2.to_k", "blocks.7.cross_attn.k_proj"),
        ("lora_transformer_transformer_blocks_3_ff_net_0_proj", "blocks.3.mlp.layer1"),
        ("base_model.model.transformer_blocks.3.norm3.linear_1", "blocks.3.adaln_modulation_mlp.1"),
        ("transformer.proj_out", "final_layer.linear"),
        ("text_conditioner.blocks.1.cross_attn.o_proj", "llm_adapter.blocks.1.cross_attn.o_proj"),
        ("lora_te_layers_27_mlp_gate_proj", "layers.27.mlp.gate_proj"),
        ("text_encoders.qwen3_06b.transformer.model.layers.2.self_attn.q_proj", "layers.2.self_attn.q_proj"),
    ],
)
def test_every_style_of_name_is_read(name, path):
    for ends in (
        ("lora_A.weight", "lora_B.weight"),
        ("lora_down.weight", "lora_up.weight"),
        ("lora_A.default.weight", "lora_B.default.weight"),
    ):
        file = read(named(name, *ends))
        assert list(file.text_layers if path.startswith("layers") else file.layers) == [path]
    assert (set(file.styles) <= set(KEY_STYLES)) == name.startswith(
        ("diffusion_model.", "lora_unet", "lora_te", "text_encoders")
    )


def test_lokr_takes_alpha_only_where_a_factor_is_split():
    a, b, full = torch.randn(2, 3), torch.randn(3, 2), torch.randn(4, 5)
    for parts, want in (
        ({"lokr_w1": a @ b, "lokr_w2": full}, torch.kron(a @ b, full)),
        ({"lokr_w1_a": a, "lokr_w1_b": b, "lokr_w2": full}, torch.kron(a @ b, full) * 2),
        ({"lokr_w1": full, "lokr_w2_a": a, "lokr_w2_b": b}, torch.kron(full, a @ b) * 2),
    ):
        layers = read({f"net.{LAYER}.{key}": t for key, t in (parts | {"alpha": torch.tensor(6)}).items()}).layers
        for style in KEY_STYLES:
            assert error(read(lora_tensors(layers, style, torch.float32)).layers[LAYER].delta(), want) < 1e-6


@pytest.mark.parametrize("key", ["dora_scale", "lora_magnitude_vector"])
def test_a_dora_over_rows_is_applied_as_it_was_trained(key):
    magnitude = torch.tensor([1.0, 2, 3, 4])
    update = read(named(LAYER) | {f"{LAYER}.{key}": magnitude[:, None] if key == "dora_scale" else magnitude}).layers[
        LAYER
    ]
    assert torch.allclose(updated(torch.arange(12.0).view(4, 3), update).norm(dim=1), magnitude)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (named("lora_unet_double_blocks_0_img_attn_qkv"), "match no layer"),
        (named(LAYER) | {f"{LAYER}.oft_blocks": torch.ones(1)}, "oft_blocks"),
        (named(LAYER) | named(f"net.{LAYER}"), "twice"),
        (named(LAYER) | {f"{LAYER}.lokr_w1": torch.ones(2, 2), f"{LAYER}.lokr_w2": torch.ones(2, 2)}, "mixes kinds"),
        (named(LAYER) | {f"{LAYER}.lora_A.weight": torch.ones(1, 3)}, "different ranks"),
        (named(LAYER) | {f"{LAYER}.lora_A.weight": torch.full((2, 3), torch.nan)}, "NaN"),
        (named(LAYER) | {f"{LAYER}.lora_A.weight": torch.ones(2, 3, 1, 1)}, "impossible shape"),
        (named(LAYER) | {f"{LAYER}.alpha": torch.ones(2)}, "not one number"),
        ({f"{LAYER}.alpha": torch.ones(()), f"{LAYER}.hada_w1_a": torch.ones(2, 2)}, "lacks one"),
    ],
)
def test_a_broken_file_is_refused_by_name(tensors, message):
    with pytest.raises(AnimaError, match=rf"theirs\.safetensors.*{message}"):
        read(tensors)


@pytest.mark.parametrize("kind", ADAPTERS)
def test_converting_and_merging_keep_the_effect(anima, latents, model, kind):
    tensors = lora_tensors(random_adapter(model, ADAPTERS[kind]), "kohya", torch.float32)
    save_file(
        {key.replace("lora_unet_", "lycoris_"): t for key, t in tensors.items()},
        "theirs.safetensors",
        {"ss_steps": "7"},
    )
    anima("lora", "convert", "theirs.safetensors", "--out", "ours.safetensors")
    anima(
        "lora", "merge", "ours.safetensors", "--model", miniature.MODEL, "--precision", "fp32", "--out", "m.safetensors"
    )
    want = latents("--lora", "theirs.safetensors")
    assert error(latents(model="m.safetensors"), want) < 1e-5 < 1e-2 < error(latents(), want)
    assert all(
        key.startswith("diffusion_model.") and not key.endswith("alpha") for key in load_file("ours.safetensors")
    )


def test_inspecting(anima, tmp_path):
    tags = json.dumps({"a": {"red hair": 3, "smile": 9}})
    save_file(
        random_lora(miniature.MODEL), "a.safetensors", {"ss_tag_frequency": tags, "anima_blocks": "6", "anima_run": "x"}
    )
    report = anima("lora", "inspect", "a.safetensors").out
    for fact in (
        "LoRA.",
        "kohya. ComfyUI's stock loader applies it",
        "12 mlp",
        "Rank: 4. Scale: 0.5",
        "Blocks: 0-5",
        "smile, red hair",
    ):
        assert fact in report
    anima("lora", "convert", "a.safetensors", "--out", "b.safetensors", "--precision", "bf16")
    facts, content = (
        json.loads(anima("lora", "inspect", "b.safetensors", "--json").out),
        (tmp_path / "b.safetensors").read_bytes(),
    )
    assert (facts["styles"], facts["scales"], facts["made_for_blocks"]) == (["comfyui"], [1], 6)
    assert facts["metadata"]["ss_tag_frequency"] == tags and "anima_run" not in facts["metadata"]
    assert (
        facts["metadata"]["sshs_model_hash"]
        == hashlib.sha256(content[8 + int.from_bytes(content[:8], "little") :]).hexdigest()
    )
    save_file(named(f"net.{LAYER}"), "c.safetensors", {"ss_tag_frequency": "[broken"})
    assert "ignores keys like these" in anima("lora", "inspect", "c.safetensors").out


def test_strengths_by_block_and_group(anima, latents):
    tensors = random_lora(miniature.MODEL, "comfyui")
    save_file(tensors, "a.safetensors")

    def factor(key):
        return (
            2
            * (0.5 if re.search(r"blocks\.[01]\.", key) else 1)
            * ("blocks.4" not in key)
            * (-1 if "mlp" in key else 1)
        )

    save_file({key: t * factor(key) if "lora_B" in key else t for key, t in tensors.items()}, "b.safetensors")
    rules, want = "0-1=0.5, 4:0; mlp = -1", latents("--lora", "b.safetensors")
    assert error(latents("--lora", "a.safetensors", "--lora-strength", 2, "--lora-blocks", rules), want) < 1e-5
    options = ["--strength", 2, "--blocks", rules, "--precision", "fp32"]
    anima("lora", "merge", "a.safetensors", "--model", miniature.MODEL, *options, "--out", "m.safetensors")
    assert error(latents(model="m.safetensors"), want) < 1e-4
    for rules, message in (("mpl=1", "groups are"), ("3", "not a strength"), ("6=1", "no block 6")):
        with pytest.raises(AnimaError, match=message):
            Strengths(1, rules).for_layers(ANIMA, 6)


def test_qwen3_layers_are_applied_and_merged(anima, latents):
    save_file(random_lora(miniature.MODEL) | qwen3_lora(miniature.TEXT_ENCODER), "a.safetensors")
    want = latents("--lora", "a.safetensors")
    assert error(latents("--lora", "a.safetensors", "--lora-blocks", "text_encoder=0"), want) > 1e-2
    merge = ["lora", "merge", "a.safetensors", "--model", miniature.MODEL, "--precision", "fp32"]
    assert "text encoder layers are no part of it" in anima(*merge, "--out", "alone.safetensors").out
    anima(
        *merge,
        "--out",
        "m.safetensors",
        "--text-encoder",
        miniature.TEXT_ENCODER,
        "--text-encoder-out",
        "t.safetensors",
    )
    assert error(latents(model="m.safetensors", encoder="t.safetensors"), want) < 2e-3


def test_a_28_block_lora_lands_on_the_same_layers_of_40_blocks(anima, latents, tmp_path):
    """The inserted blocks do nothing here, so both models give the same image."""
    shallow, deep = (with_depth(load_file(miniature.MODEL), depth) for depth in (28, 40))
    for key, tensor in deep.items():
        if re.match(r"net\.blocks\.(2|5|8|11|14|17|21|24|27|30|33|36)\..*(output_proj|layer2)", key):
            tensor.zero_()
    save_file(shallow, "28.safetensors"), save_file(deep, "40.safetensors")
    save_file(random_lora(tmp_path / "28.safetensors"), "a.safetensors")
    want = latents("--lora", "a.safetensors", model="28.safetensors")
    assert "Remapped from 28 blocks to 40" in anima("lora", "remap", "a.safetensors", "--out", "b.safetensors").out
    for lora in ("a.safetensors", "b.safetensors"):
        assert error(latents("--lora", lora, model="40.safetensors"), want) < 1e-4
    assert error(latents("--lora", "a.safetensors", "--lora-made-for", 40, model="40.safetensors"), want) > 1e-2
    merge = ["lora", "merge", "--out", "m.safetensors", "--model"]
    assert "wrong layers" in anima(*merge, "28.safetensors", "b.safetensors", status=2).err
    assert "was remapped to this model's 40" in anima(*merge, "40.safetensors", "a.safetensors").err
    assert "needs no remapping" in anima("lora", "remap", "b.safetensors", "--out", "c.safetensors", status=2).err
    assert (
        "cannot be remapped"
        in anima("lora", "remap", "a.safetensors", "--to-blocks", 50, "--out", "c.safetensors", status=2).err
    )


@pytest.mark.parametrize("kind", ["lora", "dora", "loha", "lokr"])
def test_resizing_gives_the_best_approximation_and_says_how_good(model, kind):
    (update,) = (adapter := random_adapter(model, ADAPTERS[kind], [LAYER])).values()
    result, dense = reduced(adapter, Budget(2)), getattr(update, "inner", update).delta()
    got, energy = result.adapter[LAYER], torch.linalg.svdvals(dense).square()
    assert getattr(got, "magnitude", None) is getattr(update, "magnitude", None)
    assert result.kept == pytest.approx(float(energy[:2].sum() / energy.sum()), rel=1e-3)
    assert 1 - error(getattr(got, "inner", got).delta(), dense) ** 2 == pytest.approx(result.kept, rel=1e-3)


def test_resizing_by_the_share_to_keep(anima):
    update = LoRAWeights(torch.eye(4, 9), torch.eye(7, 4) * torch.tensor([10, 3, 1, 0.1]), 8)
    save_file(lora_tensors({LAYER: update}, "kohya", torch.float32), "a.safetensors")
    said = anima("lora", "resize", "a.safetensors", "--rank", 16, "--keep", 0.99, "--out", "b.safetensors").out
    assert "keeps 99.1% of the change's energy at rank 2" in said


def test_extracting_recovers_a_fine_tune(anima, latents, model, tmp_path):
    tensors = {key: t.float() for key, t in load_file(miniature.MODEL).items()}
    paths = ["blocks.1.mlp.layer1", "final_layer.linear", "llm_adapter.embed", "llm_adapter.out_proj"]
    for path, update in random_adapter(model, LoraSettings(4, 4), paths).items():
        tensors[f"net.{path}.weight"] += update.delta()
    tensors["net.llm_adapter.out_proj.bias"] += 0.3
    tensors["net.blocks.0.cross_attn.q_norm.weight"] *= 1.5
    save_file(tensors, "tuned.safetensors")
    said = anima(
        "lora", "extract", "tuned.safetensors", "--model", miniature.MODEL, "--rank", 4, "--out", "a.safetensors"
    )
    assert "6 layers" in said.out and "100.0%" in said.out and "2 norm weights and biases" in said.err
    assert error(latents("--lora", "a.safetensors"), latents(model="tuned.safetensors")) < 1e-4
    assert open_adapter(tmp_path / "a.safetensors", ANIMA).metadata["anima_blocks"] == "6"


def test_extraction_from_large_layers_is_near_the_exact_svd():
    generator = torch.Generator().manual_seed(0)
    change = torch.randn(300, 200, generator=generator) * torch.arange(1, 201) ** -0.5
    result = extracted(*(Weights.of({"a.weight": t}) for t in (torch.zeros(300, 200), change)), Budget(8))
    energy = torch.linalg.svdvals(change).square()
    assert result.kept == pytest.approx(float(energy[:8].sum() / energy.sum()), rel=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["inspect", miniature.VAE], "seems to be a Wan"),
        (["convert", "a.safetensors", "--out", "a.safetensors"], "exists already"),
        (["convert", "a.safetensors", "--out", "b.ckpt"], "must end in"),
        (["resize", "a.safetensors", "--out", "b.safetensors", "--rank", 0], "at least 1"),
        (
            [
                "merge",
                "a.safetensors",
                "--out",
                "b.safetensors",
                "--model",
                miniature.MODEL,
                "--strength",
                1e38,
                "--precision",
                "fp16",
            ],
            "too large",
        ),
        (
            ["extract", miniature.MODEL, "--model", miniature.MODEL, "--rank", 4, "--out", "b.safetensors"],
            "same weights",
        ),
        (
            ["extract", "deep.safetensors", "--model", miniature.MODEL, "--rank", 4, "--out", "b.safetensors"],
            "no fine-tune",
        ),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(anima, tmp_path, arguments, message):
    save_file(tensors := random_lora(miniature.MODEL), "a.safetensors")
    save_file(with_depth(load_file(miniature.MODEL), 2), "deep.safetensors")
    (line,) = anima("lora", *arguments, status=2).err.splitlines()
    assert message in line and len(list(tmp_path.iterdir())) == 2
    assert open_weights(tmp_path / "a.safetensors").entries.keys() == tensors.keys()


def test_a_resized_or_extracted_lora_keeps_its_trigger_size_dtype_and_verdict(anima, run_file, tmp_path):
    anima("train", run_file("trigger_word = 'zork'\nsave_precision = 'bf16'"))
    give_scores(trained := tmp_path / "out/mine.safetensors", 0.5)
    anima("lora", "resize", trained, "--rank", 2, "--out", "out/half.safetensors")
    half = tmp_path / "out/half.safetensors"
    assert half.stat().st_size < 0.65 * trained.stat().st_size and not LoraFile(half).verdict().has_learned

    tuning = run_file("trigger_word = 'zork'\nsave_precision = 'bf16'")
    tuning.write_text(tuning.read_text().replace("network_dim = 4", ""))
    tuned = anima("train", tuning, "--output_name", "tuned").out.strip()
    anima("lora", "extract", tuned, "--model", miniature.MODEL, "--rank", 2, "--out", "extracted.safetensors")
    for file in map(LoraFile, (half, tmp_path / "extracted.safetensors")):
        assert (file.usage.triggers, file.size) == (("zork",), (64, 64))
        assert {entry.dtype for entry in open_weights(file.path).entries.values()} == {torch.bfloat16}
