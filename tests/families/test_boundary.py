"""Only `families/` knows Anima, Wan and their VAE. Everything else asks the family."""

import ast
import subprocess
import sys

import pytest

from anima_core import read_run_file
from anima_core.base.sizes import FRAME_STEP
from anima_core.demo import miniature
from anima_core.families.contract import DEFAULT_SPACE

from ..helpers import ROOT

PACKAGES, NAMES = {"anima", "wan", "wan_vae"}, {"ANIMA", "WAN"}
FOR_ONE_FAMILY = {
    "anima_core/families": "the families themselves",
    "anima_core/demo": "the toy model is an Anima",
    "anima_core/doctor": "so are its synthetic models",
    "anima_core/interop/sd_scripts": "these cache files are Anima's, and a family opts in with has_sd_scripts_cache",
    "anima_core/interop/importers": "other trainers' names for the models, and their defaults for each",
    "nodes/importing": "a dropped config gets its family's own nodes",
    "nodes/models/loader.py": "Load Anima",
    "nodes/models/sampling.py": "Anima Euler Sampler and Wan UniPC Sampler",
    "nodes/models/text.py": "Encode Anima Prompt",
    "nodes/models/vae.py": "Wan VAE Encode and Decode",
    "nodes/models/video_prompt.py": "Wan Video Prompt",
    "nodes/host/anima.py": "the checks of Anima's nodes",
    "nodes/host/wan.py": "the checks of Wan's nodes",
    "nodes/host/model.py": "Load Anima's MODEL",
    "nodes/host/encoders.py": "Load Anima's text encoder",
    "nodes/host/weights.py": "ComfyUI's own Anima loader drops blocks without an error",
    "nodes/host/doctor.py": "Anima Doctor",
}


def mentions(node):
    """Imports from a family's package, and comparisons with a family's name."""
    if isinstance(node, ast.ImportFrom) and "families" in (parts := (node.module or "").split(".")):
        yield from {*parts, *(alias.name for alias in node.names)} & (PACKAGES | NAMES)
    if isinstance(node, ast.Attribute) and node.attr in NAMES:
        yield node.attr
    if isinstance(node, ast.Compare | ast.MatchValue):
        yield from (part.value for part in ast.walk(node) if isinstance(part, ast.Constant) and part.value in PACKAGES)


def test_nothing_else_names_a_family():
    files = [path for folder in ("anima_core", "nodes") for path in (ROOT / folder).rglob("*.py")]
    naming = {path for path in files for node in ast.walk(ast.parse(path.read_bytes())) if any(mentions(node))}
    assert ROOT / "nodes/models/vae.py" in naming
    assert not {path for path in naming if not any(path.is_relative_to(ROOT / place) for place in FOR_ONE_FAMILY)}


def test_a_dataset_is_checked_without_torch_and_suits_the_default_vae():
    program = "import sys, anima_core.data.sources.scan; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).strip() == "False"
    assert DEFAULT_SPACE.time_factor == FRAME_STEP


@pytest.mark.parametrize(
    ("model", "keys", "family"),
    [
        ("anima", "t5 = 'x'", ""),
        ("anima", "qwen3 = 'x'\nnetwork_module = 'networks.lora_wan'", ""),
        ("wan", "t5 = 'x'", "wan"),
        ("missing", "t5 = 'x'", "wan"),
        ("missing", "text_encoder = 'x'\ntask = 't2v-14b'", "wan"),
        ("missing", "text_encoder = 'x'\nnetwork_module = 'musubi_tuner.networks.lora_wan'", "wan"),
        ("missing", "t5 = 'x'\nnetwork_module = 'networks.lora_anima'", ""),
        ("missing", "text_encoder = 'x'", ""),
    ],
)
def test_the_models_file_decides_a_runs_defaults(wan_files, tmp_path, model, keys, family):
    file = {"anima": miniature.MODEL, "wan": wan_files.model("t2v")}.get(model, model)
    (tmp_path / "run.toml").write_text(f"dit = '{file}'\nvae = 'x'\ntrain_data_dir = '.'\n{keys}")
    run = read_run_file(tmp_path / "run.toml", print)
    defaults = run.settings.noise.timestep_sampling == "sigma", run.sources[0].clips.takes_videos
    assert (run.family, defaults) == (family, (family == "wan",) * 2)
