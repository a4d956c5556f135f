import json
import math
from pathlib import Path

import pytest
import torch
import yaml

from anima_core import AnimaError
from anima_core.interop.importers import import_config
from anima_core.interop.run_file import read_run_file
from anima_core.jobs.importing import import_to_file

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


def wan_22(folder, arch, **parts):
    """Import it, and check that the written run file says the same."""
    imported = import_to_file(edited(toolkit(folder, **parts), ("arch: anima", f"arch: {arch}")), folder / "run.toml")
    assert read_run_file(folder / "run.toml", print) == imported.run and not says(imported.no_counterpart, "Unknown")
    return imported


def test_both_experts_get_half_of_the_batches(tmp_path):
    imported = wan_22(tmp_path, "wan22_14b:t2v", train="switch_boundary_every: 10, timestep_type: linear")
    files = imported.run.files
    assert files.task == "t2v-A14B" and "t2v_low" in files.model.name and "t2v_high" in files.high_noise_model.name
    assert density_gap(imported.run, torch.cat([UNIFORM * 0.875, 0.875 + UNIFORM / 8])) < 0.08
    assert says(imported.differs, "switch_boundary_every = 10") and says(imported.differs, "a LoRA for each expert")


@pytest.mark.parametrize(("off", "expert", "limits"), [("low", "high", (875, 1000)), ("high", "low", (0, 875))])
def test_one_expert_trains_its_own_timesteps(tmp_path, off, expert, limits):
    parts = {"train": "timestep_type: shift, max_denoising_steps: 500", "sample": "ctrl_img: a.png"}
    run = wan_22(tmp_path, "wan22_14b_i2v", model=f"model_kwargs: {{train_{off}_noise: false}}", **parts).run
    noise = run.settings.noise
    assert f"i2v_{expert}" in run.files.model.name and not (run.files.high_noise_model or run.files.image_encoder)
    assert (noise.min_timestep, noise.max_timestep) == limits and noise.discrete_flow_shift == 5
    assert run.settings.previews.prompts[0].image_path.endswith("a.png")


@pytest.mark.parametrize("from_image", [False, True])
def test_the_5b(tmp_path, from_image):
    run = wan_22(tmp_path, "wan22_5b", data=f"num_frames: 41, do_i2v: {from_image}").run
    assert (run.family, run.files.vae.stem, run.settings.start_frame.is_given) == ("wan5b", "wan2.2_vae", from_image)
    assert (run.sources[0].clips.rate, run.sources[0].buckets.step) == (24, 32)


@pytest.mark.parametrize(
    ("trigger", "data", "train", "text"),
    [
        ("f0x", "trigger_word: other, caption_dropout_rate: 0.5", "", "f0x"),
        ("", "", "", ""),
        ("f0x", "is_reg: true", "", ""),
        ("f0x", "cache_text_embeddings: true", "", "f0x, a fox, snow"),
        ("f0x", "", "cache_text_embeddings: true", "f0x, a fox, snow"),
    ],
)
def test_an_unloaded_text_encoder_trains_no_captions(tmp_path, trigger, data, train, text):
    path = toolkit(tmp_path, data=data, train=f"unload_text_encoder: true, {train}")
    imported = import_config(edited(path, ("trigger_word: f0x", f"trigger_word: '{trigger}'")))
    source = imported.run.sources[0]
    assert set(source.wording.texts("a fox, snow")) == {text} and not source.caption_dropout
    assert says(imported.differs, "unload_text_encoder") == ("fox" not in text)


def test_keys_that_change_the_result_are_not_called_idle(tmp_path):
    train = "min_snr_gamma: 5, start_step: 100, single_item_batching: true, batch_size: 4, unet_lr: 1"
    imported = import_config(toolkit(tmp_path, train=train, data="shuffle_tokens: true, cache_text_embeddings: true"))
    assert all(says(imported.no_counterpart, key, "is left out") for key in ("min_snr_gamma", "start_step"))
    assert says(imported.differs, "single_item_batching", "4 times")
    assert (imported.run.settings.optimizer.learning_rate, imported.run.sources[0].captions.variants) == (2e-4, 1)


@pytest.mark.parametrize(("is_old", "scale"), [(True, 0.25), (False, 1)])
def test_wans_older_lokr_keeps_its_alpha(tmp_path, is_old, scale):
    path = toolkit(tmp_path, network=f"lokr_full_rank: false, old_lokr_format: {is_old}")
    assert scale_of(run_of(edited(path, ("arch: anima", "arch: wan21"), ("type: lora", "type: lokr")))) == scale


@pytest.mark.parametrize(
    ("edit", "name"),
    [
        (("arch: anima", "arch: ltx2"), "trains ltx2"),
        (("arch: anima", "low_vram: true"), "needs model.arch"),
        (("anima-diffusers, arch: anima", "Wan2.2-TI2V-5B, arch: wan21"), "names Wan 2.2"),
        (("arch: anima", "arch: wan22_14b, model_kwargs: {train_high_noise: no, train_low_noise: no}"), "both off"),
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
