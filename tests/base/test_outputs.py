"""What commands write never replaces another kind of file, and reads back as it was meant."""

import ast
import math
from dataclasses import fields, is_dataclass, replace

import pytest
import torch

from anima_core.base.errors import AnimaError
from anima_core.base.marks import SAMPLE
from anima_core.data.media.video_output import write_sample
from anima_core.data.sources.scan import scan
from anima_core.demo import miniature
from anima_core.demo.dataset import draw_dataset
from anima_core.interop.bundle import write_bundle
from anima_core.interop.run_file import read_run_file, write_run

from ..helpers import ROOT, put

MODELS = "--model", miniature.MODEL, "--text-encoder", miniature.TEXT_ENCODER, "--vae", miniature.VAE
SAMPLING = "sample", *MODELS, "--prompt", "a star", "--steps", 1, "--width", 32, "--height", 32
PROOFS = {"atomic": "overwrite", "write_bytes": "overwrite", "write_weights": "overwrite", "write_sample": "mark"}


def test_every_write_states_what_it_may_replace():
    silent = []
    for path in (path for package in ("anima_core", "nodes") for path in (ROOT / package).rglob("*.py")):
        for call in (node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.Call)):
            name = getattr(call.func, "id", None)
            if name in PROOFS and PROOFS[name] not in {keyword.arg for keyword in call.keywords}:
                silent.append(f"{path.name}:{call.lineno}")
    assert not silent


def test_sampling_replaces_only_its_own_kind(anima, tmp_path, pictures):
    (lora := tmp_path / "lora.safetensors").write_bytes(miniature.VAE.read_bytes())
    photo = put(tmp_path / "photo.png")
    before = lora.read_bytes(), photo.read_bytes()
    for _ in range(2):
        anima(*SAMPLING, "--out", "a.png", "--save-latents", "a.safetensors")
        anima("check", pictures, "--sheet", "sheet.png")
    for command in (
        (*SAMPLING, "--out", "a.png", "--save-latents", lora),
        (*SAMPLING, "--out", "b.png", "--save-latents", "a.png"),
        (*SAMPLING, "--out", photo),
        ("check", pictures, "--sheet", photo),
        ("check", pictures, "--sheet", "a.png"),
    ):
        assert "this job did not write it" in anima(*command, status=2).err
    assert (lora.read_bytes(), photo.read_bytes()) == before


def test_a_video_keeps_its_mark_however_long(tmp_path):
    clip = torch.rand(3, 33, 64, 64) * 2 - 1
    for _ in range(2):
        write_sample(tmp_path / "a.mp4", clip, 16, SAMPLE)
    with pytest.raises(AnimaError, match="did not write it"):
        write_sample(tmp_path / "a.mp4", clip, 16, "another")


def test_the_demo_keeps_captions_that_were_edited(tmp_path):
    caption = next(draw_dataset(tmp_path).glob("*.txt"))
    caption.write_text("mine")
    assert draw_dataset(tmp_path) and caption.read_text() == "mine"


def test_a_bundle_holds_only_what_the_run_reads(run_file, pictures, tmp_path):
    wanted = {path.name for path in pictures.iterdir()}
    (pictures / "letters").mkdir()
    for name in ("taxes.pdf", "passwords.txt", "letters/to_mum.docx", "holiday.mp4"):
        (pictures / name).write_text("private")
    run = read_run_file(run_file(), print)
    write_bundle(tmp_path / "bundle", run, scan(run.sources))
    assert {path.name for path in (tmp_path / "bundle/data").rglob("*.*")} == wanted


def changed_floats(settings, value):
    """Each way of giving one number this value that the settings accept."""
    for field in fields(settings):
        old = getattr(settings, field.name)
        news = changed_floats(old, value) if is_dataclass(old) else [value] * field.type.startswith("float")
        for new in news:
            try:
                yield replace(settings, **{field.name: new})
            except AnimaError:
                continue


@pytest.mark.parametrize("value", [math.inf, math.nan, 1e-30, 1 / 3])
def test_every_written_run_file_reads_back_equal(run_file, tmp_path, value):
    run = read_run_file(run_file(), print)
    accepted = list(changed_floats(run.settings, value))
    assert math.isnan(value) or any(settings.optimizer.max_grad_norm == value for settings in accepted)
    for settings in accepted:
        file = write_run(tmp_path / "again.safetensors", replace(run, settings=settings))
        assert read_run_file(file, lambda note: None).settings == settings
