"""A run that commit 8ea2f8b paused goes on with its own split, trigger, preserved prompts and rate.

    cd CHECKOUT && PYTHONPATH=. python path/to/test_earlier_defaults.py

records it again, from that commit only.
"""

import json
import random
import shutil
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest
from PIL import Image
from safetensors.torch import load_file

from anima_core import Callback, cache_run, read_run_file, train_run
from anima_core.base.errors import Cancelled
from anima_core.demo import miniature

RECORDING = Path(__file__).with_name("recorded") / "paused_at_8ea2f8b.zip"
RUN = """
train_data_dir = "pictures"
resolution = 32
device = "cpu"
network_dim = 1
network_train_unet_only = true
network_args = ["blocks=5"]
max_train_steps = 6
learning_rate = "auto"
train_batch_size = 4
preservation_weight = 1
preservation_ratio = 1
validation_split = 0.3
output_name = "mine"
"""


class Watch(Callback):
    def __init__(self, pause_at=None):
        self.pause_at = pause_at
        self.steps = []
        self.notes = []

    def note(self, message):
        self.notes.append(message)

    def on_log(self, step, values):
        if "loss" in values:
            self.steps.append(step)

    def should_stop(self):
        return self.pause_at in self.steps


def run_in(folder, **flags):
    (folder / "run.toml").write_text(RUN)
    files = {"pretrained_model_name_or_path": miniature.MODEL, "qwen3": miniature.TEXT_ENCODER, "vae": miniature.VAE}
    places = {key: str(path) for key, path in (files | {"output_dir": folder / "out"}).items()}
    return read_run_file(folder / "run.toml", print, flags=places | flags)


def choices(run):
    data = cache_run(run)
    held_out = sorted(item.path.name for item in data.dataset.items if item.held_out)
    return {"held out": held_out, "preserved": [path.name for path in data.preserved]}


def up_matrix(trained):
    return next(value for key, value in sorted(load_file(trained.path).items()) if "up" in key or "_B" in key)


@pytest.fixture
def paused(tmp_path):
    shutil.unpack_archive(RECORDING, tmp_path)
    return json.loads((tmp_path / "expected.json").read_bytes())


def test_it_resumes_as_it_was_started_also_after_another_pause(tmp_path, paused):
    assert choices(run_in(tmp_path)) == paused["choices"]
    with pytest.raises(Cancelled):
        train_run(run_in(tmp_path), callbacks=[first := Watch(pause_at=4)])
    trained = train_run(run_in(tmp_path), callbacks=[second := Watch()])
    assert first.steps + second.steps == [3, 4, 5, 6] and trained.path.name == "mine.safetensors"
    assert up_matrix(trained).flatten().tolist() == pytest.approx(paused["up"], abs=max(paused["up"]) / 200)
    train_run(run_in(tmp_path, max_train_steps=7))
    (tmp_path / "out/mine.state").unlink()
    assert choices(run_in(tmp_path, max_train_steps=8)) == paused["choices"]


@pytest.mark.parametrize("change", [{"output_name": "other"}, {"seed": 1}])
def test_a_new_run_beside_it_gets_the_present_defaults_and_leaves_it_alone(tmp_path, paused, change):
    new = choices(run_in(tmp_path, **change))
    assert new["preserved"] == [] and new["held out"] != paused["choices"]["held out"]
    cache_run(run_in(tmp_path, preservation_prompts=["a dog"], **change))
    assert choices(run_in(tmp_path)) == paused["choices"]


def test_without_its_cache_it_resumes_and_says_which_prompts_differ(tmp_path, paused):
    shutil.rmtree(tmp_path / "out/cache")
    train_run(run_in(tmp_path), watch := Watch(), callbacks=[watch])
    assert watch.steps == [3, 4, 5, 6] and "5 of the prompts that this run preserved" in " ".join(watch.notes)


def record(work):
    (work / "pictures").mkdir()
    for number in range(5):
        image = Image.frombytes("RGB", (8, 8), random.Random(number).randbytes(192))
        for name, side in ((f"{number}", 48), (f"{number} copy", 40)):
            image.resize((side, side)).save(work / f"pictures/{name}.png")
            (work / f"pictures/{name}.txt").write_text(f"1girl, solo, long hair, {'red blue'.split()[number % 2]} hat")
    with suppress(Cancelled):
        train_run(run_in(work), callbacks=[Watch(pause_at=2)])
    with zipfile.ZipFile(RECORDING, "w", zipfile.ZIP_DEFLATED) as archive:
        for path in sorted(work.rglob("*.*")):
            if path.suffix not in (".toml", ".lock") and path.parent.name != "index":  # those have absolute paths
                archive.write(path, path.relative_to(work))
        expected = {"choices": choices(run_in(work)), "up": up_matrix(train_run(run_in(work))).flatten().tolist()}
        archive.writestr("expected.json", json.dumps(expected))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        record(Path(folder))
