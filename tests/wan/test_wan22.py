"""Wan 2.2: TI2V-5B with its VAE, and the two experts. The host's tests compare them with ComfyUI's."""

import shutil
from dataclasses import replace

import pytest
import torch

from anima_core import read_run_file, train_run
from anima_core.base.errors import AnimaError, Cancelled
from anima_core.cli import rented
from anima_core.data.batches import Batch
from anima_core.families import open_model
from anima_core.families.wan.family import WAN_5B
from anima_core.families.wan_vae.wan22 import WAN22_VAE
from anima_core.interop.run_file import write_run
from anima_core.jobs.publishing.publishing import publish_lora
from anima_core.jobs.sweeps.running import sweep_run_file
from anima_core.pipeline.file_models import FileModels, load_codec
from anima_core.pipeline.model_files import VaeOptions
from anima_core.pipeline.pipeline import Pipeline
from anima_core.pipeline.prompts import Prompt
from anima_core.runs.record import RunRecord
from anima_core.sampling.flow import NoiseSettings
from anima_core.training.objectives.experts import OneExpertLoss
from anima_core.training.objectives.start_frame import StartFrameLoss
from anima_core.weights.tensor_file import open_weights

from ..conformance.kit import error
from ..devices.kit import process_state
from ..evaluation.kit import quick, tiny_dinov2
from ..helpers import Recorder
from ..jobs.test_export import export, paused, unpacked
from ..training.kit import same
from .kit import CPU

PREVIEW = {"sample_prompts": ["a red square --s 3 --f 5 --w 32 --h 32"], "sample_at_first": False}


@pytest.fixture
def train(wan_run, observer):
    return lambda observer=observer, **changes: train_run(read_run_file(wan_run(**changes), observer.note), observer)


def test_strips_and_a_clips_start_give_the_whole_result(wan_files):
    whole, strips = (load_codec(wan_files.vae_22(), CPU, VaeOptions(size), space=WAN22_VAE) for size in (0, 64))
    pixels = torch.rand(1, 3, 5, 320, 32, generator=torch.Generator().manual_seed(0)) * 2 - 1
    latents = whole.encode(pixels)
    assert latents.shape == (1, 48, 2, 20, 2) and error(whole.encode(pixels[:, :, :1]), latents[:, :, :1]) < 1e-5
    assert error(strips.encode(pixels), latents) < 1e-5 and error(strips.decode(latents), whole.decode(latents)) < 1e-5


def test_the_5b_trains_with_its_own_vae_only(train, wan_files, tmp_path):
    files = {"dit": wan_files.model_22("5b"), "task": "ti2v-5B"}
    trained = train(**files, vae=wan_files.vae_22(), **PREVIEW)
    assert open_model(files["dit"])[0] is WAN_5B and len(list(tmp_path.glob("out/sample/*.mp4"))) == 1
    assert open_weights(trained.path).metadata["modelspec.architecture"] == "wan2.2-ti2v-5b/lora"
    with pytest.raises(AnimaError, match="16 latent channels, not 48"):
        train(**files)


def test_videos_are_resampled_to_the_models_own_rate_unless_the_run_began_otherwise(wan_run, wan_files, tmp_path):
    def rate(file):
        return read_run_file(file, print).sources[0].clips.rate

    files = {"dit": wan_files.model_22("5b"), "vae": wan_files.vae_22()}
    (tmp_path / "data.toml").write_text("[[datasets]]\n[[datasets.subsets]]\nimage_dir = 'videos'")
    assert rate(wan_run()) == 16
    assert rate(wan_run(**files)) == rate(wan_run(**files, dataset_config="data.toml")) == 24
    for stated in (16, 24):
        run = read_run_file(wan_run(**files, target_fps=stated), print)
        assert rate(write_run(tmp_path / "written.safetensors", run)) == stated
    RunRecord(tmp_path / "out/mine.safetensors", "id", "mine", "identity", revision=1).save()
    assert rate(wan_run(**files)) == 16


def test_the_5b_learns_from_a_start_frame_under_any_plan(train, wan_files, tmp_path):
    files = {"dit": wan_files.model_22("5b"), "vae": wan_files.vae_22(), "train_batch_size": 2}
    trained = train(**files, image_to_video=True, **PREVIEW)
    assert len(list(tmp_path.glob("out/sample/*.mp4"))) == 1 and not same(trained, train(**files, output_name="b"))
    for name in ("gradient_checkpointing", "lean_activations"):
        assert same(trained, train(**files, image_to_video=True, output_name=name, **{name: True}))
    with pytest.raises(AnimaError, match="image_to_video is for a model"):
        train(image_to_video=True)


def test_a_given_frame_is_not_in_the_loss():
    clip = torch.zeros(1, 48, 3, 2, 2)
    (batch,) = StartFrameLoss().batches_from(None, Batch(clip, [], clip, torch.ones(1)))
    assert batch.loss_weights.flatten().tolist() == [0, 1.5, 1.5]


@pytest.mark.parametrize("kind", ["t2v", "i2v"])
def test_each_expert_trains_its_own_noise_levels(train, wan_files, kind):
    low, high = (wan_files.model_22(f"{kind}_{noise}") for noise in ("low", "high"))
    for name, alone, levels in (("a", low, {"max_timestep": 800}), ("b", high, {"min_timestep": 950})):
        settings = {"task": f"{kind}-A14B", "max_train_steps": 1, **levels}
        both = train(dit=low, dit_high_noise=high, output_name=name, **settings)
        assert same(both, train(dit=alone, output_name=f"{name} alone", **settings))


def test_both_experts_preview_and_resume_under_another_plan(train, wan_files, tmp_path):
    low, high = (wan_files.model_22(f"t2v_{noise}") for noise in ("low", "high"))
    both = {"dit": low, "dit_high_noise": high, "timestep_boundary": 500, "max_train_steps": 6}
    straight = train(**both, **PREVIEW, sample_every_n_steps=3)
    with pytest.raises(Cancelled):
        train(Recorder(("Training", 2)), **both, output_name="b")
    assert same(straight, train(**both, output_name="b", blocks_to_swap=2, gradient_checkpointing=True))
    assert len(list(tmp_path.glob("out/sample/*.mp4"))) == 2
    assert read_run_file(straight.path.with_suffix(".run.toml"), print).files.high_noise_model == high
    publish_lora(straight.path, tmp_path / "page")
    card = (tmp_path / "page/README.md").read_text()
    assert "A LoRA for Wan 2.2 A14B." in card and "It is for both experts" in card
    with pytest.raises(AnimaError, match="the same model"):
        train(dit=low, dit_high_noise=low)


def test_two_experts_are_drawn_scored_swept_and_exported(wan_run, wan_files, tmp_path, monkeypatch):
    low, high = (wan_files.model_22(f"t2v_{noise}") for noise in ("low", "high"))
    scoring = quick(tiny_dinov2(tmp_path / "dinov2"))
    file = wan_run(dit=low, dit_high_noise=high, max_train_steps=2, **PREVIEW, **scoring)
    table = sweep_run_file(file, ["seed=1,2"], Recorder())
    assert table.grid and not table.notes and all(row.overall is not None for row in table.runs)

    run = read_run_file(file, print)
    prompt = Prompt("a red square", width=32, height=32, sample_steps=3)
    both, alone = (
        Pipeline(FileModels(files)).with_result(table.runs[0].path).sample([prompt], observer := Recorder())[0]
        for files in (run.files, replace(run.files, high_noise_model=None))
    )
    assert error(both, alone) > 0.01 and "trained on two experts" in observer.text

    paused(run, 1)
    monkeypatch.chdir(there := unpacked(export(run, tmp_path).archive, tmp_path / "rented"))
    exported = read_run_file(there / "mine.run.toml", print).files
    for name in ("model", "high_noise_model", "text_encoder", "vae"):
        (there / getattr(exported, name)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(getattr(run.files, name), there / getattr(exported, name))
    assert rented.main([]) == 0 and same(there / "output/mine.safetensors", train_run(run))


@pytest.mark.parametrize("kind", ["experts", "5b"])
def test_a_gpu_that_swaps_blocks_gives_the_cpus_losses(train, wan_files, observer, simulate, kind):
    if kind == "5b":
        files = {"dit": wan_files.model_22("5b"), "vae": wan_files.vae_22(), "image_to_video": True}
    else:
        low, high = (wan_files.model_22(f"t2v_{noise}") for noise in ("low", "high"))
        files = {"dit": low, "dit_high_noise": high, "timestep_boundary": 500, "max_train_steps": 4}
    want, simulation = train(**files), simulate("RTX 3060")
    before = process_state(simulation)
    got = train(**files, **PREVIEW, output_name="b", blocks_to_swap=1)
    assert got.losses == pytest.approx(want.losses, rel=0.02) and process_state(simulation) == before
    assert "in bf16" in observer.text and list(got.path.parent.glob("sample/*.mp4"))


@pytest.mark.parametrize("first", [0.1, 0.95])
def test_a_batch_stays_on_the_side_of_its_first_sample(first):
    latents, sigma = torch.zeros(4, 16, 1, 4, 4), torch.tensor([first, 0.2, 0.9, 0.99])
    (batch,) = OneExpertLoss(NoiseSettings(), 0.875).batches_from(None, Batch(latents, [], latents, sigma, seeds=(1,)))
    kept = (sigma >= 0.875) == (first >= 0.875)
    assert ((batch.sigma >= 0.875) == (first >= 0.875)).all() and torch.equal(batch.sigma[kept], sigma[kept])
