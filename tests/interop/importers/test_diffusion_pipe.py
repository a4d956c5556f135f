import math
from pathlib import Path

import pytest
import torch

from anima_core import AnimaError
from anima_core.interop.importers import import_config

from .configs import (
    density_gap,
    draws,
    edited,
    layers_of,
    pipe,
    rates_of,
    run_of,
    says,
    scale_of,
    shift,
    steps_of,
    written,
)

UNIFORM, NORMAL = draws()
WAN = (
    ("'anima'", "'wan'"),
    ("transformer_path = 'dit.safetensors'", "ckpt_path = '/m/Wan2.1-I2V-14B-480P'"),
    ("vae_path = 'vae.safetensors'\nllm_path = 'llm.safetensors'", ""),
)


def test_rate_scale_timesteps_and_steps_are_the_tools(tmp_path):
    run = run_of(pipe(tmp_path, top="lr_scheduler = 'cosine'", data="cache_shuffle_num = 2"))
    assert scale_of(run) == 1 and run.settings.lora.rank == 24
    assert steps_of(run, 10) == 6 * (10 * 3 * 2) // (2 * 2)
    assert rates_of(run, 90) == pytest.approx([1e-6 + 39e-6 * math.cos(math.pi * n / 180) ** 2 for n in range(90)])
    assert density_gap(run, torch.sigmoid(NORMAL)) < 0.02
    optimizer = run.settings.optimizer
    assert (optimizer.kind, optimizer.betas, optimizer.eps) == ("adamw", (0.9, 0.99), 1e-6)


@pytest.mark.parametrize(
    ("keys", "sigmas"),
    [
        ("shift = 3\nsigmoid_scale = 1.4", shift(torch.sigmoid(1.4 * NORMAL), 3)),
        ("timestep_sample_method = 'uniform'\nshift = 2", shift(UNIFORM, 2)),
        ("flux_shift = true", shift(torch.sigmoid(NORMAL), math.exp(0.63))),
        ("timestep_sample_method = 'uniform'\nflux_shift = true", shift(UNIFORM, math.exp(0.63))),
        ("flux_shift = true\nshift = 0.5", shift(torch.sigmoid(NORMAL), 0.5)),
    ],
)
def test_timesteps(tmp_path, keys, sigmas):
    assert density_gap(run_of(pipe(tmp_path, model=keys)), sigmas) < 0.02


def test_an_adapter_has_the_modulation_and_the_llm_adapter_unless_their_rates_are_0(tmp_path):
    usual = layers_of(run_of(pipe(tmp_path)))
    assert {"blocks.2.adaln_modulation_mlp.1", "llm_adapter.blocks.0.self_attn.q_proj"} <= usual
    run = run_of(pipe(tmp_path, model="llm_adapter_lr = 0\nmlp_lr = 1e-5", adapter="exclude_modules = ['k_proj']"))
    assert layers_of(run) == {path for path in usual if path.startswith("blocks") and not path.endswith("k_proj")}
    assert run.settings.lora.targets.rates == ((r"blocks\.\d+\.mlp\..*", 1e-5),)


def test_a_config_without_an_adapter_is_a_fine_tune(tmp_path):
    path = pipe(tmp_path, model="llm_adapter_lr = 0", folder="mask_path = 'masks'")
    run = run_of(edited(path, ("[adapter]\ntype = 'lora'\nrank = 24", "")))
    assert run.settings.lora is None and run.settings.fine_tune.llm_adapter == 0
    assert run.sources[0].pictures.mask_folder == Path("masks")


def test_folders_inherit_and_get_the_batch_size_of_each_resolution(tmp_path):
    more = "[[directory]]\npath = 'owls'\nresolutions = [[1216, 832]]\nnum_repeats = 1.5\nenable_ar_bucket = false"
    path = pipe(tmp_path, data="enable_ar_bucket = true\ncaption_prefix = 'f0x, '\nshuffle_tags = true", folder=more)
    run = run_of(edited(path, ("gpu = 2", "gpu = [[512, 4], [1024, 1]]")))
    foxes, owls = run.sources
    assert (foxes.buckets.enabled, foxes.batch_size, foxes.subfolders, run.settings.batch_size) == (
        True,
        None,
        False,
        4,
    )
    assert (owls.buckets.enabled, owls.buckets.resolution, owls.batch_size) == (False, (1008, 1008), 1)
    assert [source.repeats * run.settings.epochs for source in run.sources] == [3 * 6, 1.5 * 6]
    assert all(text.startswith("f0x, ") for text in owls.captions.texts("a, b, c, d"))


def test_validation_sets_are_held_out_unless_they_are_trained(tmp_path):
    written(tmp_path / "eval.toml", "resolutions = [512]\n[[directory]]\npath = 'held'\n[[directory]]\npath = 'foxes'")
    run = run_of(pipe(tmp_path, top="eval_datasets = [{name = 'x', config = 'eval.toml'}]\neval_every_n_examples = 40"))
    assert [(s.folder.name, s.validation_split) for s in run.sources] == [("foxes", 0), ("held", 1)]
    assert run.settings.validation.every_steps == 10


def test_max_steps_wins_and_the_report_says_when_it_should_not(tmp_path):
    imported = import_config(pipe(tmp_path, top="max_steps = 300"))
    assert steps_of(imported.run, 10) == 300 and says(imported.differs, "fewer than 50 steps", "max_train_epochs = 6")


def test_wan(tmp_path):
    parts = {"model": "min_t = 0.2\nmax_t = 0.9\nshift = 3", "data": "frame_buckets = [1, 33]"}
    run = run_of(edited(pipe(tmp_path, top="image_micro_batch_size_per_gpu = 8", **parts), *WAN))
    assert (run.family, run.files.task, run.files.vae.name) == ("wan", "i2v-14B", "Wan2.1_VAE.pth")
    assert run.files.model.name.endswith("-00001-of-00007.safetensors") and run.files.image_encoder
    kinds = [(s.batch_size, s.clips.stills, s.clips.lengths) for s in run.sources]
    assert kinds == [(8, True, ()), (None, False, (33,))]
    sigmas = shift(torch.sigmoid(NORMAL), 3)
    assert density_gap(run, sigmas[(sigmas > 0.2) & (sigmas < 0.9)]) < 0.02


@pytest.mark.parametrize(
    ("folder", "keys", "task", "model"),
    [
        ("Wan2.2-T2V-A14B", "transformer_path = '/m/low_noise_model'", "t2v-A14B", "low_noise_model/diffusion_"),
        ("Wan2.2-I2V-A14B", "min_t = 0.9", "i2v-A14B", "high_noise_model/diffusion_"),
        ("wan", "transformer_path = 'wan2.2_i2v_low_noise_14B_fp16.safetensors'", "i2v-A14B", "i2v_low_noise_14B"),
        ("Wan2.2-TI2V-5B", "", "ti2v-5B", "5B/diffusion_pytorch_model-00001-of-00003"),
    ],
)
def test_wan_22(tmp_path, folder, keys, task, model):
    files = run_of(edited(pipe(tmp_path, model=keys), *WAN, ("Wan2.1-I2V-14B-480P", folder))).files
    assert files.task == task and model in files.model.as_posix() and not files.image_encoder
    assert files.vae.name == ("Wan2.2_VAE.pth" if "5B" in task else "Wan2.1_VAE.pth")


def test_the_5b_is_told_by_its_folder_and_gets_its_own_rate_and_sizes(tmp_path):
    written(tmp_path / "wan/Wan2.2_VAE.pth", "")
    path = pipe(tmp_path, folder="resolutions = [720]\nframe_buckets = [33]")
    run = run_of(edited(path, *WAN, ("/m/Wan2.1-I2V-14B-480P", "wan")))
    assert (run.family, run.sources[0].clips.rate, run.sources[0].buckets.resolution) == ("wan5b", 24, (704, 704))


def test_the_fork_with_caption_options(tmp_path):
    keys = "cache_text_embeddings = false\nshuffle_tags = true\ncaption_dropout_percent = 0.2\ncaption_mode = 'mixed'"
    imported = import_config(edited(pipe(tmp_path, model=keys), ("llm_path", "qwen_path")))
    source = imported.run.sources[0]
    assert source.captions.shuffle and source.caption_dropout == 0.2 and source.repeats == 3
    assert not imported.run.settings.lora.targets.llm_adapter and says(imported.no_counterpart, "caption_mode")


@pytest.mark.parametrize(
    ("name", "kind", "rate"),
    [("AdamW8bitKahan", "adamw8bit", 4e-6), ("SGD", "torch.optim.SGD", 4e-6), ("automagic", "adamw", 1e-4)],
)
def test_optimizers(tmp_path, name, kind, rate):
    imported = import_config(edited(pipe(tmp_path), ("adamw_optimi", name), ("4e-5", "4e-6")))
    assert (imported.run.settings.optimizer.kind, imported.run.settings.optimizer.learning_rate) == (kind, rate)
    assert says(imported.to_do, "Check learning_rate") == (name == "automagic")


@pytest.mark.parametrize(
    ("edits", "name"),
    [
        ([("'anima'", "'flux'")], "trains flux"),
        ([("'anima'", "'cosmos_predict2'"), ("llm_path", "t5_path")], "Cosmos-Predict2"),
        ([*WAN, ("Wan2.1-I2V-14B-480P", "Wan2.2-S2V-14B")], "Wan 2.2 S2V"),
    ],
)
def test_other_models_are_refused_by_name(tmp_path, edits, name):
    with pytest.raises(AnimaError, match=name):
        run_of(edited(pipe(tmp_path), *edits))


def test_edit_training_is_refused_by_name(tmp_path):
    with pytest.raises(AnimaError, match="control_path asks for training on control images"):
        run_of(pipe(tmp_path, folder="control_path = 'edges'"))
