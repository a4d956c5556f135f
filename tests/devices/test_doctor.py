"""`anima doctor`, on a narrow model. `-m full_size` runs it as it is."""

import getpass
import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

from anima_core.base.errors import Cancelled
from anima_core.demo import miniature
from anima_core.doctor import file_checks, synthetic
from anima_core.doctor.report import anonymous
from anima_core.doctor.run import diagnose
from anima_core.families.anima.config import AdapterConfig, AnimaConfig
from anima_core.jobs.download import PUBLISHED
from anima_core.runtime.plans import Costs

from ..helpers import Recorder
from ..simulated.streams import Stream
from .kit import process_state

_ADAPTER = AdapterConfig(vocabulary=1000, source_width=32, width=32, head_width=16, mlp_width=64, depth=1)
_CONFIG = AnimaConfig(16, 64, 32, 128, 16, 32, 2, _ADAPTER)
QUICK = synthetic.Sizes(_CONFIG, 96, (48, 80), vae_width=8, sample_side=64, sample_steps=4)
FILES = "--model", miniature.MODEL, "--text-encoder", miniature.TEXT_ENCODER, "--vae", miniature.VAE


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(synthetic, "ON_A_CPU", QUICK)
    monkeypatch.setattr(synthetic, "ON_A_GPU", QUICK)


def failed(checks):
    return [check["name"] for check in checks if not check["ok"]]


@pytest.mark.full_size
def test_it_passes_at_the_real_width(anima):
    assert "checks passed" in anima("doctor").out


def test_it_checks_model_files_and_draws_an_image(anima, quick, tmp_path):
    (tmp_path / "anima_doctor.png").write_bytes(b"mine")
    report = json.loads(anima("doctor", "--json", "--device", "cpu", *FILES).out)
    assert all(check.keys() == {"name", "ok", "detail"} for check in report["checks"]) and report["ok"]
    names = [check["name"] for check in report["checks"]]
    assert {"attention", "VAE", "streamed blocks", "peak memory", "speed", "model file", "image"} <= set(names)
    assert {"pytorch", "dtype", "attention"} <= report["system"].keys() and report["step_s"] > 0
    assert Image.open(tmp_path / "anima_doctor_2.png").size == (64, 64) and "on the CPU" in report["verdict"]


def test_a_kernel_that_is_broken_on_purpose_gives_exit_status_1(anima, quick, monkeypatch):
    real = torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", lambda q, k, *v: real(q, k * 0, *v))
    text = anima("doctor", "--device", "cpu", status=1).out
    assert "[FAILED] attention: flash: it gives wrong results" in text and "[FAILED] lean activations" in text
    assert "checks failed: attention" in text.splitlines()[-1]


def test_damaged_and_misnamed_files_fail_without_showing_their_paths(anima, quick, tmp_path, monkeypatch):
    (folder := tmp_path / "Jane Doe").mkdir()
    misnamed = shutil.copy(miniature.VAE, folder / Path(PUBLISHED[2].path).name)
    (folder / "private name.safetensors").write_bytes(miniature.MODEL.read_bytes()[:-9])
    digest = file_checks.digest_of(miniature.TEXT_ENCODER, Recorder())
    monkeypatch.setattr(file_checks, "PUBLISHED", [PUBLISHED[1]._replace(sha256=digest), PUBLISHED[2]])
    options = "--model", folder / "private name.safetensors", *FILES[2:4], "--vae", misnamed
    text = anima("doctor", "--json", "--device", "cpu", *options, status=1).out
    assert failed(json.loads(text)["checks"]) == ["model file", "VAE file", "image"]
    assert "the model file is cut off" in text and "another SHA-256" in text and "the published qwen_3" in text
    assert not any(secret in text for secret in ("Jane", "private", str(tmp_path)))
    assert "does not exist" in anima("doctor", "--vae", "nothing", status=2).err


def test_a_device_that_does_not_work_is_a_failed_check(anima):
    assert failed(json.loads(anima("doctor", "--json", "--device", "cuda:99", status=1).out)["checks"]) == ["device"]


@pytest.mark.parametrize(
    "text",
    [
        r"Cannot read C:\Users\Jane Doe\secret plans\a.dll: denied.",
        r"[WinError 126] Error loading 'D:/Jane Doe/secret/a.dll' or its parts",
        r"no file \\server\Jane Doe\secret",
        "it failed (/home/jane/secret plans/lib.so: undefined symbol)",
        "jane may not",
    ],
)
def test_the_report_holds_no_path_and_no_user_name(monkeypatch, text):
    monkeypatch.setattr(getpass, "getuser", lambda: "Jane")
    assert not any(word in anonymous(text).lower() for word in ("jane", "doe", "secret", "plans"))
    assert anonymous("at 0.13 TFLOP/s, see https://pytorch.org/get/started").endswith(
        "/s, see https://pytorch.org/get/started"
    )


@pytest.mark.parametrize(
    ("machine", "kernel"),
    [("RTX 3060", "cudnn"), *(pytest.param(one, "math", marks=pytest.mark.slow) for one in ("RX 6800", "Mac"))],
)
def test_it_passes_on_a_sound_machine_and_leaves_it_as_it_was(quick, simulate, machine, kernel):
    simulation = simulate(machine)
    before, report = process_state(simulation), diagnose()
    assert report.ok and report.system["attention"] == kernel and "GPU is ready" in report.verdict, report.as_text()
    assert process_state(simulation) == before


def test_it_names_each_fault_of_a_gpu(quick, simulate, monkeypatch):
    simulation, peak = simulate("RTX 4090"), Costs.peak
    simulation.kernel_faults["flash"], simulation.attention_lag = lambda result, q, k: -result, 1
    monkeypatch.setattr(Stream, "run_until", lambda stream, position: stream.copies.clear())
    monkeypatch.setattr(Costs, "peak", lambda *args: peak(*args) - 10**9)
    monkeypatch.setattr(simulation.vram, "set_fraction", lambda fraction: None)
    monkeypatch.delattr(torch.cuda, "get_per_process_memory_fraction")
    faults = failed(diagnose().as_json()["checks"])
    assert {"memory cap", "copies", "attention", "peak memory", "speed"} <= set(faults) and "device" not in faults


def test_it_can_be_cancelled(quick):
    with pytest.raises(Cancelled):
        diagnose("cpu", Recorder(("Checking", 1)))
