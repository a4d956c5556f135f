"""The benchmarks run and report. Their times are not judged."""

import json
import subprocess
import sys

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from anima_core.methods.lora.settings import LoraSettings
from anima_core.training.settings import TrainSettings
from benchmarks.rig import floors, ours
from benchmarks.rig.setup import PADDED_TOKENS, Setup

from .conformance.kit import plan
from .helpers import ROOT


def benchmark(name, *arguments):
    command = [sys.executable, ROOT / "benchmarks" / name, "--blocks", "1", "--device", "cpu", "--json", *arguments]
    return json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)


def test_the_step_benchmark():
    figures = benchmark("step.py", "--pixels", "64", "--rounds", "1")
    assert min(figures[name] for name in ("step_s", "floor_s", "saved_kib_per_token_block", "peak_gb")) > 0
    assert figures["python_ms_per_step"] > 0 and figures["estimated_rtx_4090_step_s"] > 0.25
    assert 100 < figures["kernels_per_block"] <= 145 and 700 < figures["other_kib_per_token_block"] < 830


@pytest.mark.slow
def test_the_comparison():
    rows = benchmark("compare.py", "--pixels", "32", "--rounds", "2", "--tasks", "encode")["rows"]
    assert [len(row["times"]) for row in rows if row["who"] == "ours"] == [2]


def test_the_floor_counts_the_matmuls_that_a_step_makes(monkeypatch):
    setup = Setup(2, 1024, "meta")
    model, batch = ours.dit(setup), ours.batch(setup)
    settings = TrainSettings(lora=LoraSettings(32, 32), memory=plan("lean", 2))
    monkeypatch.setattr(floors, "_KEYS", PADDED_TOKENS)
    attention = 2 * 3.5 * 4 * setup.tokens * (setup.tokens + PADDED_TOKENS) * 2048
    in_place = {torch.ops.aten.addmm_: lambda total, a, b, **rest: 2 * a[0] * a[1] * b[1]}
    with (
        ours.training(model, batch, settings, setup.where, setup.dtype) as (_, trainer),
        FlopCounterMode(display=False, custom_mapping=in_place) as counter,
    ):
        trainer.losses(batch).sum().backward()
    assert counter.get_total_flops() + attention == pytest.approx(floors.flops(setup, "step"), rel=0.01)


@pytest.mark.slow
def test_the_video_benchmark(wan_files):
    options = ["--model", wan_files.model("t2v"), "--pixels", "32", "--frames", "5", "--rounds", "1", "--json"]
    command = [sys.executable, ROOT / "benchmarks/video.py", "--device", "cpu", *options]
    rows = json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)["rows"]
    assert len(rows) == 3 and all(row["seconds"] > 0 and row["peak_gb"] > 0 for row in rows)
