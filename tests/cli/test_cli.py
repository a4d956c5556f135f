import argparse
import json
import subprocess
import sys

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from anima_core.base.errors import AnimaError
from anima_core.cli import commands
from anima_core.demo import miniature
from anima_core.families import open_model
from anima_core.interop.flags import parse_flags
from anima_core.methods.lora.keys import lora_tensors
from anima_core.methods.lora.settings import LoraSettings

from ..conformance.kit import error
from ..helpers import ROOT, qwen3_lora, random_adapter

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


@pytest.mark.parametrize("second", [LoraSettings(2, 8), LoraSettings(2, 2, kind="lokr")])
def test_several_loras_all_apply_each_at_its_strength(anima, second):
    family, weights = open_model(miniature.MODEL)
    for name, settings, more in (("a", LoraSettings(4, 2), qwen3_lora(miniature.TEXT_ENCODER)), ("b", second, {})):
        adapter = random_adapter(family.skeleton(weights), settings)
        save_file(lora_tensors(adapter, "kohya", torch.float32) | more, f"{name}.safetensors")

    def latents(*options, model=miniature.MODEL):
        anima("sample", "--model", model, *SAMPLE[3:], "--out", "x.png", "--save-latents", "x.safetensors", *options)
        return load_file("x.safetensors")["latents"].clone()

    a, b, strength = ("--lora", "a.safetensors"), ("--lora", "b.safetensors"), "--lora-strength"
    merging = "--model", miniature.MODEL, "--strength", 0.5, "--precision", "fp32", "--out", "with_b.safetensors"
    anima("lora", "merge", "b.safetensors", *merging)
    both = latents(*a, *b, strength, 0.5)
    assert error(both, latents(*a, model="with_b.safetensors")) < 1e-4
    assert error(both, latents(*a)) > 1e-2 and error(both, latents(*b, strength, 0.5)) > 1e-2
    assert error(both, latents(*b, strength, 0.5, *a)) < 1e-4
    assert torch.equal(both, latents(*a, *b, strength, 1, strength, 0.5))


def parsers_of(parser):
    yield parser
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for child in action.choices.values():
                yield from parsers_of(child)


def test_every_repeated_option_accumulates_or_is_refused_by_name():
    refused = 0
    for parser in parsers_of(commands._parser()):
        for action in (action for action in parser._actions if action.option_strings and action.nargs != 0):
            flag, (first, second) = action.option_strings[0], list(action.choices or ("71", "72"))[:2]
            parsed = argparse.Namespace()
            try:
                parser.parse_known_args([flag, first, flag, second], parsed)
            except AnimaError as refusal:
                if f"{flag} is given twice" in str(refusal):
                    refused += 1
                    continue
            assert first in repr(parsed) and second in repr(parsed), f"{parser.prog} {flag}"
    assert refused > 50


def test_repeated_lists_of_a_run_file_accumulate():
    words = (
        "--base_weights a --base_weights b --network_args x=1 --network_args y=2 --target_frames 5 --target_frames 9"
    )
    wanted = {"base_weights": ["a", "b"], "network_args": ["x=1", "y=2"], "target_frames": "5 9", "seed": "1"}
    assert parse_flags([*words.split(), "--seed=1", "--seed=1"])[1] == wanted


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
        ([*SAMPLE[:-6], "--out", "a.png", "--width", 100], "multiples of 16"),
        ([*SAMPLE, "--out", "a.png", "--steps", "many"], "--steps"),
        ([*SAMPLE, "--out", "a.png", "--lora", miniature.VAE], "not a LoRA"),
        (["sample", "--model", miniature.VAE, *SAMPLE[3:], "--out", "a.png"], "seems to be a Wan or Qwen-Image VAE"),
        ([*SAMPLE, "--out", "a.png", "--lora-strength", 1], "need --lora"),
        ([*SAMPLE, "--out", "a.png", "--lora", "a", *["--lora-strength", 1] * 2], "--lora-strength is given twice"),
        (["train", "--seed", 1, "--seed=2"], "--seed is given twice"),
        (["train", "--config_file", "a.toml", "--config-file", "b.toml"], "--config_file is given twice"),
        (["train", "--network_args", "algo=lokr", "--network_args", "algo=loha"], "has algo twice"),
        (["check", ".", "--frames", 5, "--target_frames", 9], "--frames and --target_frames"),
    ],
)
def test_a_users_error_is_one_line_and_status_2(anima, arguments, message):
    (line,) = anima(*arguments, status=2).err.splitlines()
    assert message in line


def test_the_module_runs_and_help_does_not_wait_for_pytorch():
    command = [sys.executable, "-X", "importtime", "-m", "anima_core", "--help"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert "download" in done.stdout and "torch" not in done.stderr
