from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from anima_core import AnimaError, Buckets, ClipSettings, Source, cache_run, families, read_run_file, scan
from anima_core.data.media.video_files import examine_video
from anima_core.demo import miniature
from anima_core.families.wan.family import WAN
from anima_core.training.checks import require_cached_for, require_trainable

from ..videos import moving_square, write_video
from .tiles import TILES, Network, Tiles

FILES = ["--text-encoder", "bytes.safetensors", "--vae", "vae.safetensors"]


@pytest.fixture
def run_file(tmp_path, monkeypatch):
    """Red images, of which one has a loss mask."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(families, "FAMILIES", list(families.FAMILIES))
    families.register(TILES)
    torch.manual_seed(0)
    save_file(Network(64, 1, 8).state_dict(), "model.safetensors")
    save_file({"table": torch.randn(256, 8)}, "bytes.safetensors")
    save_file({"gain": torch.full((48, 1, 1, 1), 2.0)}, "vae.safetensors")
    Path("data").mkdir()
    for index in range(8):
        Image.new("RGB", (64, 64), (220 + index, 30, 30)).save(f"data/{index}.png")
    Image.linear_gradient("L").resize((64, 64)).save("data/0-masklabel.png")

    def write(more="", vae="vae.safetensors"):
        Path("run.toml").write_text(
            f"dit = 'model.safetensors'\nt5 = 'bytes.safetensors'\nvae = '{vae}'\ntrain_data_dir = 'data'\n"
            f"masked_loss = true\noutput_dir = 'out'\n{more}"
        )
        return Path("run.toml")

    return write


def test_it_caches_trains_previews_and_samples_in_its_own_latent_space(anima, run_file):
    Path("prompts.txt").write_text("red")
    recipe = "max_train_steps = 100\nlearning_rate = 0.02\nlr_scheduler = 'cosine'\ntrain_batch_size = 8"
    anima("train", run_file(f"{recipe}\nsample_prompts = 'prompts.txt'\ntask = 'TILES-s'"))
    shapes = {
        kind: {load_file(f)[kind].shape for f in Path("out/cache", kind).iterdir()} for kind in ("latents", "mask")
    }
    assert shapes == {"latents": {(48, 1, 4, 4)}, "mask": {(1, 1, 4, 4)}}
    anima("sample", "--model", "out/last.safetensors", *FILES, "--prompt", "red", "--out", "x.png")
    for file in ("out/sample/last-step000100-01-seed0.png", "x.png"):
        assert np.array(Image.open(file)).mean((0, 1)) == pytest.approx((223, 30, 30), abs=25)


def test_clips_follow_its_scale_in_time(anima, run_file, observer):
    write_video(Path("data/a.mp4"), moving_square((12, 16), (1, 0), 24, "red"))
    Path("prompts.txt").write_text("red --f 13")
    lora = "network_module = 'networks.lora_tiles'\nmax_train_steps = 10\nsample_prompts = 'prompts.txt'"
    told = anima("train", run_file(f"{lora}\ntarget_frames = [13, 17]")).err
    assert "clips have 8n + 1 frames, so 13 became 9" in told and "13 frames will have 9" in told
    assert {load_file(file)["latents"].shape[1] for file in Path("out/cache/latents").iterdir()} == {1, 2, 3}
    assert examine_video(next(Path("out/sample").glob("*.mp4")), observer).frames == 9
    sample = ["sample", "--model", "model.safetensors", *FILES, "--prompt", "red", "--out", "x.mp4"]
    assert "such as 9 or 17, not 13" in anima(*sample, "--frames", 13, status=2).err
    with pytest.raises(AnimaError, match=r"8n \+ 1 frames, not 13"):
        require_trainable(TILES, scan([Source(Path("data"), Buckets((64, 64)), clips=ClipSettings((13,)))]))


def test_it_shares_no_mask_with_another_latent_space(run_file, cache_of):
    run = replace(read_run_file(run_file(), print), cache_folder=Path("cache").absolute())
    ours, animas = cache_run(run), cache_of(Path("data"), pictures=run.sources[0].pictures)
    assert [load_file(data.items[0].masks[0])["mask"].shape[-1] for data in (ours, animas)] == [4, 8]


def test_the_wrong_vae_or_task_is_named(anima, run_file):
    assert "a tile VAE" in anima("train", run_file(vae=miniature.VAE), status=2).err
    assert "one of: tiles-S" in anima("train", run_file("task = 't2v-14B'"), status=2).err


def test_without_the_model_its_task_names_it(run_file):
    Path("model.safetensors").unlink()
    assert cache_run(read_run_file(run_file("task = 'tiles-S'"), print)).family == "tiles"


def test_the_vae_tells_apart_families_with_one_text_encoder(run_file, monkeypatch):
    monkeypatch.setattr(Tiles, "comfyui_tokenizers", WAN.comfyui_tokenizers)
    assert [families.family_of_encoders(TILES, one.latent_space) for one in (TILES, WAN)] == [TILES, WAN]
    with pytest.raises(AnimaError, match="different model families"):
        families.family_of_encoders(families.DEFAULT_FAMILY, TILES.latent_space)
    with pytest.raises(AnimaError, match="cached with the tiles family's VAE"):
        require_cached_for(WAN, cache_run(read_run_file(run_file(), print)))
