"""Adapters whose scale is in PEFT's settings."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from anima_core.base.errors import AnimaError
from anima_core.demo import miniature
from anima_core.families import open_model
from anima_core.families.anima.family import ANIMA
from anima_core.methods.lora.files import adapter_digest, adapter_paths, open_any_adapter
from anima_core.methods.lora.initial import initial_adapter
from anima_core.methods.lora.keys import KEY_STYLES
from anima_core.methods.lora.settings import LoraSettings
from anima_core.weights.tensor_file import open_weights

from ..conformance.kit import error
from ..helpers import random_lora

Q, V, DEEP = "blocks.0.self_attn.q_proj", "blocks.0.self_attn.v_proj", "blocks.10.self_attn.q_proj"
CONFIG = {"peft_type": "LORA", "r": 4, "lora_alpha": 16}
PEFTS_NAME = "adapter_model.safetensors"


def pairs(*names, rank=4, prefix="base_model.model."):
    shapes = {"lora_A.weight": (rank, 3), "lora_B.weight": (5, rank)}
    return {f"{prefix}{name}.{part}": torch.ones(shape) for name in names for part, shape in shapes.items()}


@pytest.fixture
def saved(tmp_path):
    def save(tensors, beside=None, inside=None, name=PEFTS_NAME):
        if beside is not None:
            text = beside if isinstance(beside, str) else json.dumps(beside)
            (tmp_path / "adapter_config.json").write_text(text, encoding="utf-8")
        save_file(tensors, tmp_path / name, inside and {"lora_adapter_metadata": json.dumps(inside)})
        return tmp_path / name

    return save


def scales(path):
    file = open_any_adapter(path)[0]
    return {name: getattr(u, "inner", u).scale for name, u in {**file.layers, **file.text_layers}.items()}


@pytest.mark.parametrize(
    ("more", "want"),
    [
        ({}, (4, 2, 4)),
        ({"use_rslora": True}, (8, 16 / 8**0.5, 8)),
        ({"alpha_pattern": {"q_proj": 2}}, (0.5, 2, 0.5)),
        ({"alpha_pattern": {"proj": 2, "0.self_attn.q_proj": 8, "^self_attn.v_proj": 1}}, (2, 2, 4)),
        ({"alpha_pattern": {r"^blocks\.1\d\..*": 12, ".*_proj": 8}}, (2, 1, 3)),
        ({"alpha_pattern": None, "lora_alpha": 0}, (0, 0, 0)),
    ],
)
def test_pefts_rule(saved, more, want):
    config, want = CONFIG | {"rank_pattern": {"v_proj": 8}} | more, dict(zip((Q, V, DEEP), want, strict=True))
    for prefix, settings in (
        ("base_model.model.", {"beside": config}),
        ("diffusion_model.", {"beside": config}),
        ("", {"inside": config, "beside": {"r": 1}}),
        ("transformer.", {"inside": {f"transformer.{key}": value for key, value in config.items()}}),
    ):
        path = saved(pairs(Q, DEEP, prefix=prefix) | pairs(V, rank=8, prefix=prefix), **settings)
        assert scales(path) == pytest.approx(want) and not open_any_adapter(path)[0].notes


def test_each_component_has_its_own_settings_and_diffusers_names(saved):
    adapter, text = "blocks.0.cross_attn.o_proj", "layers.0.mlp.up_proj"
    inside = {"transformer.r": 4, "transformer.lora_alpha": 16, "transformer.alpha_pattern": {"to_v": 12}}
    ours = pairs(Q, V, f"llm_adapter.{adapter}", prefix="diffusion_model.") | pairs(text, prefix="text_encoder.")
    names = (f"transformer.transformer_blocks.0.attn1.to_{x}" for x in "qv")
    theirs = pairs(*names, f"text_conditioner.{adapter}", f"text_encoder.{text}", prefix="")
    more = {"text_conditioner.r": 4, "text_conditioner.lora_alpha": 2, "text_encoder.r": 4}
    for tensors in (ours, theirs):
        assert scales(saved(tensors, inside=inside)) == {Q: 4, V: 3, f"llm_adapter.{adapter}": 1, text: 1}
        assert scales(saved(tensors, inside=inside | more)) == {Q: 4, V: 3, f"llm_adapter.{adapter}": 0.5, text: 2}


def test_other_kinds_and_biases_take_the_scale_and_a_layers_own_alpha_wins(saved):
    lokr = {f"base_model.model.{Q}.lokr_w{n}": torch.ones(2, 2) for n in (1, 2)}
    assert scales(saved(lokr, {"peft_type": "LOKR", "r": 4, "alpha": 2})) == {Q: 0.5}
    extras = {f"{Q}.alpha": torch.tensor(2), f"{V}.lora_magnitude_vector": torch.ones(5)}
    assert scales(saved(pairs(Q, V, prefix="") | extras, CONFIG)) == {Q: 0.5, V: 4}
    assert scales(saved(pairs(Q, prefix="") | {f"{Q}.alpha": torch.tensor(2)}, "damaged")) == {Q: 0.5}
    file = open_any_adapter(saved(pairs(Q) | {f"base_model.model.{Q}.lora_B.bias": torch.ones(5)}, CONFIG))[0]
    assert file.layers[f"{Q}.bias"].values.tolist() == [4] * 5


@pytest.mark.parametrize(
    ("name", "tensors", "scale", "note"),
    [
        ("renamed.safetensors", pairs(Q), 4, "may be another's"),
        ("renamed.safetensors", pairs(Q, rank=2), 1, "has rank 2, not 4"),
        (PEFTS_NAME, pairs(Q, rank=2), 4, "has rank 2, not 4"),
        ("other.safetensors", pairs(Q, prefix="transformer."), 1, f"name it {PEFTS_NAME}"),
        ("other.safetensors", pairs(Q, prefix="diffusion_model."), 1, None),
    ],
)
def test_settings_in_a_shared_folder(anima, saved, name, tensors, scale, note):
    report = anima("lora", "inspect", saved(tensors, CONFIG, name=name)).out
    assert f"Scale: {scale}." in report and (note in report if note else "Warning" not in report)


def test_the_report_says_what_comfyui_would_get_wrong(anima, saved):
    path = saved(pairs(Q, prefix="diffusion_model."), CONFIG | {"init_lora_weights": "pissa_niter_4"})
    report = anima("lora", "inspect", path).out
    assert "ignores its scale, so convert" in report and "adapter_config.json beside" in report and "residual" in report
    assert "loader applies it" in anima("lora", "inspect", saved(load_file(path), CONFIG | {"lora_alpha": 4})).out


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_settings_as_windows_saves_them(saved, tmp_path, encoding):
    (tmp_path / "Adapter_Config.JSON").write_bytes('{\r\n"R": 4,\r\n"Lora_Alpha": "16"}\r\n'.encode(encoding))
    assert scales(saved(pairs(Q), name="Adapter_Model.safetensors")) == {Q: 4}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("{'r': 4}", "not JSON"),
        ("[4]", "not a JSON object"),
        ({"r": 0, "lora_alpha": "high"}, "r is 0 .*; lora_alpha is 'high'"),
        ('{"r": 4, "lora_alpha": NaN}', "lora_alpha is nan"),
        (CONFIG | {"alpha_pattern": {"*q": 1}}, "not a regular expression"),
    ],
)
def test_damaged_settings_are_named(saved, config, message):
    with pytest.raises(AnimaError, match=rf"{PEFTS_NAME} is in the adapter_config\.json beside it.*{message}"):
        scales(saved(pairs(Q), config))


@pytest.mark.parametrize("style", KEY_STYLES)
@pytest.mark.parametrize("tool", [["convert"], ["resize", "--rank", 4], ["remap"]], ids=lambda tool: tool[0])
def test_a_file_that_we_write_is_not_scaled_again(anima, saved, tmp_path, tool, style):
    source = saved(pairs(Q), beside=CONFIG, inside=CONFIG, name="source.safetensors")
    anima("lora", *tool, source, "--style", style, "--out", PEFTS_NAME)
    file = open_any_adapter(tmp_path / PEFTS_NAME)[0]
    assert error(file.layers[Q].delta(), torch.full((5, 3), 16.0)) < 1e-5
    assert "lora_adapter_metadata" not in file.metadata


def test_merging_and_training_on_see_the_scale(anima, saved, tmp_path):
    plain = {key: t for key, t in random_lora(miniature.MODEL, "comfyui").items() if "blocks.0." in key}
    path = saved({key.replace("diffusion_model.", "base_model.model."): t for key, t in plain.items()}, CONFIG)
    same = saved({key: t * 4 if "lora_B" in key else t for key, t in plain.items()}, name="same.safetensors")
    for lora in (path, same):
        anima("lora", "merge", lora, "--model", miniature.MODEL, "--out", f"merged_{lora.name}")
    assert len({open_weights(file).digest() for file in tmp_path.glob("merged_*")}) == 1
    model, want = ANIMA.skeleton(open_model(miniature.MODEL)[1]), open_any_adapter(same)[0].layers[Q].delta()
    for from_file in (False, True):
        start = initial_adapter(ANIMA, model, LoraSettings(4, 1, start=path, shape_from_start=from_file), 0, print)
        assert error(start.layers[Q].delta(), want) < 1e-6


def test_the_digest_changes_only_with_the_scale(saved, tmp_path):
    path = saved(pairs(Q))
    digests = [adapter_digest(path), *(adapter_digest(saved(pairs(Q), CONFIG | {"lora_alpha": a})) for a in (4, 8, 16))]
    assert digests[0] == digests[1] == open_weights(path).digest() and len(set(digests)) == 3
    assert adapter_paths(path) == [path, tmp_path / "adapter_config.json"]
