"""What is shipped: the wheel, the pack's metadata, and its scripts."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
from PIL import Image

import anima_core
from anima_core.base.toml_file import read_toml

from .helpers import ROOT

PROJECT = read_toml(ROOT / "pyproject.toml", pytest.fail)


def test_both_lists_of_requirements_agree_and_pin_nothing():
    listed = [line for line in (ROOT / "requirements.txt").read_text().splitlines() if not line.startswith("#")]
    assert listed == PROJECT["project"]["dependencies"] and PROJECT["project"]["version"] == anima_core.__version__
    assert all(re.fullmatch(r"[\w-]+>=[\d.]+", line.partition(";")[0]) for line in listed)


def test_the_pages_scripts_load_nothing_from_elsewhere_and_write_no_markup():
    files = [*ROOT.glob("nodes/web/**/*.js"), *ROOT.glob("nodes/web/**/*.css")]
    assert any(path.parent.name == "editor" for path in files)
    for path in files:
        text = path.read_text(encoding="utf-8").replace("http://www.w3.org/2000/svg", "")
        assert not re.search(r"https?:|@import|innerHTML|outerHTML|insertAdjacentHTML|eval\(", text), path.name


def test_the_wheel_holds_the_library_alone_and_works_outside_the_checkout(tmp_path):
    source, site, comfyui = tmp_path / "source", tmp_path / "site", tmp_path / "comfyui"
    for name in ("anima_core", "nodes", "tools"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("__init__.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)

    def python(*arguments):
        env = os.environ | {"PYTHONPATH": str(site)}
        done = subprocess.run(
            [sys.executable, *map(str, arguments)], cwd=tmp_path, env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    python("-m", "pip", "--isolated", "wheel", "--no-deps", "--no-build-isolation", "--no-index", source)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
        own = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert own == {path.relative_to(source).as_posix() for path in source.glob("anima_core/**/*") if path.is_file()}
    assert "anima = anima_core.cli:main" in next(site.glob("*.dist-info/entry_points.txt")).read_text()
    assert python("-c", "import anima_core; print(anima_core.__file__)").startswith(str(site))

    (comfyui / "models").mkdir(parents=True)
    python("-m", "anima_core", "demo", "--comfyui", comfyui)
    folders = {"--model": "diffusion_models", "--text-encoder": "text_encoders", "--vae": "vae"}
    files = [part for flag, kind in folders.items() for part in (flag, next((comfyui / "models" / kind).iterdir()))]
    small = "--width 64 --height 64 --steps 2 --out star.png".split()
    python("-m", "anima_core", "sample", *files, "--prompt", "a star", *small)
    assert Image.open(tmp_path / "star.png").size == (64, 64)
