import json

import pytest

from ..helpers import put
from ..videos import moving_square, write_video


@pytest.fixture
def videos(tmp_path):
    for index, colour in enumerate(("red", "green", "blue")):
        frames = moving_square((12, 16 + 12 * index), (3, 0), 10, colour)
        write_video(tmp_path / f"videos/{colour}.mp4", frames, caption=f"a {colour} square moves" + " right" * index)
    put(tmp_path / "videos/still.png", caption="a cat")
    return tmp_path / "videos"


@pytest.fixture
def wan_run(tmp_path, wan_files, videos):
    """Writes a short LoRA run with musubi-tuner's keys. None leaves a key out."""

    def write(kind="t2v", **changes):
        values = {
            "dit": wan_files.model(kind),
            "t5": wan_files.umt5,
            "vae": wan_files.toy_vae,
            "clip": wan_files.clip if kind == "i2v" else None,
            "train_data_dir": videos,
            "resolution": 32,
            "target_frames": [5, 9],
            "network_module": "networks.lora_wan",
            "network_dim": 4,
            "learning_rate": 0.002,
            "max_train_steps": 3,
            "output_dir": tmp_path / "out",
            "output_name": "mine",
        }
        lines = (f"{k} = {json.dumps(v, default=str)}\n" for k, v in (values | changes).items() if v is not None)
        (tmp_path / "run.toml").write_text("".join(lines), encoding="utf-8")
        return tmp_path / "run.toml"

    return write
