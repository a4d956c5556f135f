import inspect
import os
import random
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from safetensors.torch import load_file, save_file

from anima_core import families
from anima_core.base.errors import AnimaError
from anima_core.demo import miniature
from anima_core.families.contract import Family

from ..helpers import ROOT
from ..training.kit import logged
from . import colouring
from .colouring import COLOURING, Colouring, Network


def disc(centre, colour):
    picture = Image.new("RGB", (64, 64), "white")
    ImageDraw.Draw(picture).ellipse([value + reach for reach in (-13, 13) for value in centre], colour)
    return picture


@pytest.fixture
def run_file(tmp_path, monkeypatch):
    """Red discs, each with a black one as its control image."""
    monkeypatch.setattr(families, "FAMILIES", list(families.FAMILIES))
    families.register(COLOURING)
    torch.manual_seed(0)
    save_file(Network(96, 2, 8).state_dict(), tmp_path / "model.safetensors")
    save_file({"table": torch.randn(256, 8)}, tmp_path / "bytes.safetensors")
    rng = random.Random(0)
    for index, centre in enumerate((rng.randint(14, 50), rng.randint(14, 50)) for _ in range(24)):
        for folder, colour in (("discs", "red"), ("discs/outlines", "black")):
            (tmp_path / folder).mkdir(exist_ok=True)
            disc(centre, colour).save(tmp_path / folder / f"{index}.png")

    def write(more):
        (tmp_path / "run.toml").write_text(
            f"pretrained_model_name_or_path = 'model.safetensors'\ntext_encoder = 'bytes.safetensors'\n"
            f"vae = '{miniature.VAE}'\ntrain_data_dir = 'discs'\ncontrol_directory = 'discs/outlines'\n"
            f"resolution = 64\nflip_aug = true\nvalidation_split = 0.1\ntrain_batch_size = 8\n"
            f"output_dir = 'out'\n{more}"
        )
        return "run.toml"

    return write


def red_centre(path):
    pixels = np.array(Image.open(path), int)
    rows, columns = np.nonzero(pixels[..., 0] - pixels[..., 1] > 100)
    return columns.mean(), rows.mean()


def test_the_real_loop_teaches_it_to_follow_its_control_image(anima, run_file, tmp_path):
    centres = {"a": (18, 44), "b": (45, 20)}
    for name, centre in centres.items():
        disc(centre, "black").save(tmp_path / f"{name}.png")
    (tmp_path / "prompts.txt").write_text("a disc --i a.png")
    recipe = "max_train_steps = 300\nlearning_rate = 0.004\nlr_scheduler = 'cosine'\nvalidate_every_n_steps = 300"
    told = anima("train", run_file(f"{recipe}\nsample_prompts = 'prompts.txt'")).err
    before, after = (e["validation_loss"] for e in logged(tmp_path / "out/last.safetensors") if "validation_loss" in e)
    assert after < before / 5 and "cannot be counted" not in told
    files = ["--model", "out/last.safetensors", "--text-encoder", "bytes.safetensors", "--vae", miniature.VAE]
    anima("sample", *files, "--prompt", "a disc", "--image", "b.png", "--out", "x.png")
    assert red_centre(tmp_path / "out/sample/last-step000300-01-seed0.png") == pytest.approx(centres["a"], abs=4)
    assert red_centre(tmp_path / "x.png") == pytest.approx(centres["b"], abs=4)


def test_its_lora_trains_under_a_memory_plan_and_its_run_file_runs_again(anima, run_file, tmp_path):
    (tmp_path / "discs/outlines/3.png").unlink()
    lora = "network_module = 'networks.lora_colouring'\nmax_train_steps = 2\nblocks_to_checkpoint = 1"
    told = anima("train", run_file(f"{lora}\nlean_activations = true")).err
    assert "1 of 2 blocks checkpointed" in told and "no control image of its name (3.png)" in told
    assert all(tensor.abs().max() > 0 for tensor in load_file(tmp_path / "out/last.safetensors").values())
    assert "finished" in anima("train", "out/last.run.toml").err


def test_without_control_images_it_says_where_they_go(anima, run_file, tmp_path):
    file = tmp_path / run_file("")
    file.write_text(re.sub("control_directory.*", "", file.read_text()))
    assert "Name their folder as control_directory" in anima("train", file, status=2).err


def test_a_name_is_registered_once(run_file):
    families.register(COLOURING)
    with pytest.raises(AnimaError, match="a family called colouring already"):
        families.register(Colouring())


def test_an_installed_package_registers_itself_also_inside_comfyuis_copy(run_file, tmp_path):
    """There the library has another name, under which it must still be the one that the package imports."""
    shutil.copy(colouring.__file__, tmp_path)
    (tmp_path / "colouring-1.dist-info").mkdir()
    (tmp_path / "colouring-1.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: colouring\nVersion: 1\n")
    points = "[anima_core.families]\nbroken = absent:FAMILY\ncolouring = colouring:COLOURING\n"
    (tmp_path / "colouring-1.dist-info/entry_points.txt").write_text(points)
    shutil.copytree(ROOT / "anima_core", tmp_path / "pack/anima_core")
    script = (
        "from pathlib import Path\nfrom pack.anima_core.families import open_model\n"
        "print(open_model(Path('model.safetensors'))[0].name)\nopen_model(Path('bytes.safetensors'))"
    )
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.stdout == "colouring\n" and "(colouring, anima, wan, wan5b; broken failed to load" in done.stderr


def test_the_guide_names_all_of_the_contract():
    guide = (ROOT / "docs/adding-a-model.md").read_text(encoding="utf-8")
    names = [name for name in (*vars(Family), *inspect.get_annotations(Family)) if not name.startswith("_")]
    assert [name for name in names if not re.search(rf"`{name}\b", guide)] == []
