import json
import math
from pathlib import Path

import pytest
import torch
import yaml

from anima_core import AnimaError
from anima_core.interop.importers import import_config

from .configs import (
    density_gap,
    draws,
    edited,
    layers_of,
    rates_of,
    run_of,
    says,
    scale_of,
    shift,
    steps_of,
    toolkit,
    written,
)

UNIFORM, NORMAL = draws()


def test_rate_scale_timesteps_and_steps_are_the_tools(tmp_path):
    imported = import_config(toolkit(tmp_path, train="lr_scheduler: cosine, gradient_accumulation: 3"))
    run = imported.run
    assert scale_of(run) == 1 and says(imported.differs, "ignores linear_alpha = 4")
    assert (steps_of(run, 10), run.settings.accumulation, run.settings.optimizer.eps) == (900, 3, 1e-6)
    assert rates_of(run, 900) == pytest.approx([2e-4 * math.cos(math.pi * n / 1800) ** 2 for n in range(900)])
    assert density_gap(run, torch.sigmoid(NORMAL)) < 0.02


def test_the_older_accumulation_key_counts_batches_as_steps(tmp_path):
    settings = run_of(
        toolkit(tmp_path, train="gradient_accumulation_steps: 4", process="save: {save_every: 200}")
    ).settings
    assert (settings.steps, settings.accumulation, settings.saving.every_steps) == (225, 4, 50)


@pytest.mark.parametrize(
    ("keys", "sigmas", "gap"),
    [
        ("timestep_type: shift", shift(UNIFORM, 3), 0.02),
        ("timestep_type: weighted", UNIFORM, 0.02),
        ("min_denoising_steps: 100, max_denoising_steps: 600", torch.sigmoid(NORMAL).sort().values[8000:18000], 0.02),
        ("timestep_type: linear, content_or_style: content", 1 - UNIFORM**3, 0.06),
    ],
)
def test_timesteps(tmp_path, keys, sigmas, gap):
    assert density_gap(run_of(toolkit(tmp_path, train=keys)), sigmas) < gap


def test_layers(tmp_path):
    usual = layers_of(run_of(toolkit(tmp_path)))
    assert len(usual) == 3 * 16 and "blocks.0.adaln_modulation_self_attn.2" in usual
    keys = "network_kwargs: {only_if_contains: [transformer_blocks.2.], ignore_if_contains: [norm]}"
    wanted = {path for path in usual if path.startswith("blocks.2.") and "adaln" not in path}
    assert layers_of(run_of(toolkit(tmp_path, network=keys))) == wanted


def test_lokr_has_a_full_matrix_by_default(tmp_path):
    lora = run_of(edited(toolkit(tmp_path, network="lokr_factor: 8"), ("type: lora", "type: lokr"))).settings.lora
    assert (lora.kind, lora.factor, lora.full_matrix) == ("lokr", 8, True)


def test_datasets_and_prompts(tmp_path):
    more = "flip_x: true, caption_ext: cap}\n        - {folder_path: '[name]_reg', is_reg: true"
    run = run_of(toolkit(tmp_path, data=more, train="reg_weight: 0.5"))
    small, large, reg = run.sources
    assert [s.buckets.resolution[0] for s in run.sources] == [512, 768, 512] and large.buckets.no_upscale
    assert (small.repeats, small.pictures.flip, small.caption_extension, small.wording.trigger) == (
        2,
        True,
        ".cap",
        "f0x",
    )
    assert (reg.folder, reg.loss_weight, reg.wording.trigger) == (Path("fox_reg"), 0.5, "")
    prompts = [(p.prompt, p.seed, p.width, p.negative_prompt) for p in run.settings.previews.prompts]
    assert prompts == [("f0x in snow", 7, 512, ""), ("fox at night", 8, 768, "blur")]


def test_samples_inherit_and_replace_prompts(tmp_path):
    run = run_of(toolkit(tmp_path, sample="height: 640, samples: [{prompt: a, seed: 1}, {prompt: b, height: 320}]"))
    assert [(p.prompt, p.seed, p.height) for p in run.settings.previews.prompts] == [("a", 1, 640), ("b", 8, 320)]
    assert not run_of(toolkit(tmp_path, train="disable_sampling: true")).settings.previews.prompts


def test_json_reads_as_yaml(tmp_path):
    path = toolkit(tmp_path)
    assert run_of(written(tmp_path / "job.json", json.dumps(yaml.safe_load(path.read_text())))) == run_of(path)


def test_wan(tmp_path):
    path = toolkit(tmp_path, data="num_frames: 41", sample="num_frames: 40", model="quantize: true")
    run = run_of(edited(path, ("anima-diffusers, arch: anima", "Wan2.1-I2V-14B-720P, arch: wan21_i2v")))
    assert (run.family, run.files.task, run.files.text_quantization) == ("wan", "i2v-14B", "fp8")
    assert "i2v_720p_14B" in run.files.model.name and run.sources[0].clips.lengths == (41,)
    assert run.settings.previews.prompts[0].frame_count == 37 and not run.settings.lora.targets.modulation


@pytest.mark.parametrize(
    ("edit", "name"),
    [
        (("arch: anima", "arch: wan22_14b"), "trains wan22_14b"),
        (("arch: anima", "is_flux: true"), "trains FLUX"),
        (("sd_trainer", "concept_slider"), "training a slider"),
        (("folder_path: foxes", "folder_path: foxes, network_weight: -1"), "training a slider"),
        (("folder_path: foxes", "folder_path: foxes, control_path: edges"), "control images"),
        (("trigger_word: f0x", "embedding: {trigger: f0x}"), "training an embedding"),
    ],
)
def test_refusals(tmp_path, edit, name):
    with pytest.raises(AnimaError, match=name):
        run_of(edited(toolkit(tmp_path), edit))


def test_yaml_runs_no_code_and_the_environment_is_not_read(tmp_path, monkeypatch):
    with pytest.raises(AnimaError, match="not valid YAML"):
        run_of(toolkit(tmp_path, process="device: !!python/object/apply:os.getcwd []"))
    monkeypatch.setenv("FOXES", "private")
    imported = import_config(edited(toolkit(tmp_path), ("folder_path: foxes", "folder_path: '${FOXES}'")))
    assert "private" not in imported.report() and says(imported.to_do, "folder_path", "${FOXES}")
