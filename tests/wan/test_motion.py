import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from anima_core.families.wan.config import WanConfig
from anima_core.families.wan.dit import WanDiT

from ..conformance import synth
from ..videos import read_video, write_video
from .kit import clip_shapes

SAMPLES, FRAMES, SIDE, PERIOD = 8, 9, 32, 16


def stripes(shift):
    pale = np.clip(128 + 400 * np.cos(2 * np.pi * (np.arange(SIDE) - shift) / PERIOD), 0, 255).astype(np.uint8)
    return Image.fromarray(np.stack([np.full_like(pale, 255), pale, pale], axis=-1)[None]).resize((SIDE, SIDE))


def film(folder, speed):
    """At 32 frames a second. `speed` is in pixels for each of the 16 that are trained."""
    for start in range(PERIOD):
        frames = [stripes(start + speed * time / 2) for time in range(2 * FRAMES)]
        write_video(folder / f"{start}.mp4", frames, 32, caption="stripes")
    return folder


def speed_of(path):
    """In pixels a frame to the right, from the stripes' phase in every fourth frame."""
    waves = np.fft.fft(np.array(read_video(path)[::4], float)[..., 1].mean(1))[:, SIDE // PERIOD]
    return -np.angle(waves[1:] / waves[:-1]).mean() / (2 * np.pi) * PERIOD / 4


@pytest.mark.slow
def test_a_lora_teaches_a_motion_from_mp4_files(anima, wan_run, wan_files, tmp_path, record_property):
    """A new model first learns that stripes stand still. Its LoRA then sees them move right, by half a pixel a frame.

    The previews before and after the LoRA start from stripes in places that no video starts with.
    """
    torch.manual_seed(0)
    save_file(WanDiT(WanConfig(128, 256, 2, image_width=80)).state_dict(), "new.safetensors")
    save_file({key: synth.tensor(key, shape) for key, shape in clip_shapes(8, 2, 80, 5).items()}, "clip.safetensors")
    for index in range(SAMPLES):
        stripes(2 * index + 0.5).save(f"{index}.png")
    (tmp_path / "prompts.txt").write_text("".join(f"stripes --i {n}.png --d {n} --s 8 --l 1\n" for n in range(SAMPLES)))

    recipe = {"clip": "clip.safetensors", "target_frames": FRAMES, "train_batch_size": 8, "lr_scheduler": "cosine"}
    recipe |= {"timestep_sampling": "shift", "discrete_flow_shift": 10, "lr_warmup_steps": 10}
    base = {"network_module": None, "network_dim": None, "output_name": "base", "learning_rate": 0.003}
    base |= {"dit": "new.safetensors", "train_data_dir": film(tmp_path / "still", 0), "max_train_steps": 150}
    anima("train", wan_run(**base, **recipe))
    lora = {"network_dim": 16, "network_alpha": 16, "learning_rate": 0.005, "sample_prompts": "prompts.txt"}
    lora |= {"dit": "out/base.safetensors", "train_data_dir": film(tmp_path / "moving", 0.5), "max_train_steps": 300}
    anima("train", wan_run(**lora, **recipe))

    speeds = np.array([speed_of(path) for path in sorted((tmp_path / "out/sample").iterdir())])
    before, after = speeds.reshape(2, SAMPLES)
    record_property("speeds", f"before {before.round(2)}, after {after.round(2)}")
    assert np.abs(before).max() < 0.1 and np.abs(after - 0.5).max() < 0.15
