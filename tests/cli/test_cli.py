import json
import subprocess
import sys

import pytest
from PIL import Image
from safetensors.torch import load_file

from anima_core.demo import miniature

from ..conformance.kit import error
from ..helpers import ROOT

MODELS = ["--model", miniature.MODEL, "--text-encoder", miniature.TEXT_ENCODER, "--vae", miniature.VAE]
SAMPLE = ["sample", *MODELS, "--prompt", "a red star", "--width", 64, "--height", 48, "--steps", 3]


def test_cache_train_and_sample(anima, run_file):
    run_file()
    assert "4 images, 5 texts" in anima("cache", "run.toml").out
    assert anima("train", "run.toml").out.strip().endswith("mine.safetensors")
    assert "already finished" in anima("train", "out/mine.run.toml").err

    anima(*SAMPLE, "--out", "a.png", "--save-latents", "a.safetensors")
    anima(*SAMPLE, "--out", "new/b.png", "--save-latents", "b.safetensors", "--lora", "out/mine.safetensors")
    plain, adapted = (load_file(f"{name}.safetensors")["latents"] for name in "ab")
    assert plain.shape == (1, 16, 1, 6, 8) and error(adapted, plain) > 1e-3
    assert Image.open("new/b.png").size == (64, 48)


def test_check(anima, pictures):
    (pictures / "bad.png").write_bytes(b"")
    assert "4 images" in anima("check", f'"{pictures}"').out
    report = json.loads(anima("check", pictures, "--resolution", 128, "--json").out)
    assert report["items"][0] == {
        "path": str(pictures / "0.png"),
        "caption": (pictures / "0.txt").read_text(),
        "width": 64,
        "height": 64,
        "bucket": [128, 128],
        "repeats": 1,
    }
    assert [problem["path"] for problem in report["problems"]] == [str(pictures / "bad.png")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required"),
        (["check", "."], "no image"),
        (["check", "absent"], "absent"),
        (["check", ".", "--sheet", "a.png"], "would be trained"),
        (["check", ".", "--sheet", "a.jpg"], ".png"),
        (["check", ".", "--batch-size", 0], "at least 1"),
        (["prune", "."], "not a cache folder"),
        (["prune", ".", "--days", "nan"], "0 or more"),
        (["train", "absent.toml"], "absent.toml"),
        (["demo", "--comfyui", "."], "not a ComfyUI folder"),
        ([*SAMPLE, "--out", "a.jpg"], ".png"),
        ([*SAMPLE, "--out", "a.png", "--width", 100], "multiples of 16"),
        ([*SAMPLE, "--out", "a.png", "--steps", "many"], "--steps"),
        ([*SAMPLE, "--out", "a.png", "--lora", miniature.VAE], "not a LoRA"),
        ([*SAMPLE, "--out", "a.png", "--model", miniature.VAE], "seems to be a Wan or Qwen-Image VAE"),
    ],
)
def test_a_users_error_is_one_line_and_status_2(anima, arguments, message):
    (line,) = anima(*arguments, status=2).err.splitlines()
    assert message in line


def test_the_module_runs_and_help_does_not_wait_for_pytorch():
    command = [sys.executable, "-X", "importtime", "-m", "anima_core", "--help"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert "download" in done.stdout and "torch" not in done.stderr
