"""Two processes on loopback, with gloo."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time

import pytest
import torch
from safetensors.torch import load_file, save_file

from anima_core.base.toml_file import toml_lines
from anima_core.demo import miniature
from anima_core.interop.run_file import read_run_file
from anima_core.jobs.training import train_run
from anima_core.runs.folder import RunFolder

from ..conformance.kit import error
from ..evaluation.kit import quick, tiny_dinov2
from ..helpers import ROOT, draw_pictures, with_depth
from .kit import logged, same

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs gloo on the interface lo")
FULL = {"learning_rate": 1e-4, "llm_adapter_lr": 0, "mlp_lr": 2e-4, "optimizer_args": ["eps=1e-6"]}
RUNS = {
    "adapter": {
        "network_dim": 4,
        "network_args": ["dora_wd=True", "dropout=0.1", "rank_dropout=0.1", "module_dropout=0.2"],
        "optimizer_args": ["eps=1e-6"],
        "learning_rate": 1e-3,
        "gradient_accumulation_steps": 2,
        "blocks_to_checkpoint": 2,
        "blocks_to_swap": 4,
    },
    "full": FULL | {"gradient_checkpointing": True, "llm_adapter_lr": 1e-5, "gradient_accumulation_steps": 2},
    "full_bf16": FULL
    | {
        "full_bf16": True,
        "lean_activations": True,
        "optimizer_type": "Adafactor",
        "optimizer_args": ["relative_step=False", "scale_parameter=False"],
    },
}
needs_fsdp2 = pytest.mark.skipif(torch.__version__ < "2.6", reason="needs FSDP2")


def write_run(folder, name, **values):
    shared = {"pretrained_model_name_or_path": miniature.MODEL, "qwen3": miniature.TEXT_ENCODER, "vae": miniature.VAE}
    if "network_dim" not in values:  # sharding takes long for each block
        shared["pretrained_model_name_or_path"] = folder / "shallow.safetensors"
    shared |= {"train_data_dir": folder / "pictures", "resolution": 64, "output_dir": folder, "output_name": name}
    shared |= {"max_train_steps": 4, "ema_decay": 0.5, "max_grad_norm": 0.05, "caption_dropout_rate": 0.3}
    (folder / f"{name}.toml").write_text("\n".join(toml_lines(shared | values)))
    return folder / f"{name}.toml"


def launch(*arguments, machine=(), port=None, **options):
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--master-addr=127.0.0.1",
        f"--master-port={port or free_port()}",
    ]
    command += [*(machine or ["--nproc-per-node=2"]), "-m", *map(str, arguments)]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def finish(process):
    try:
        out, err = process.communicate(timeout=600)
    finally:
        process.terminate()
    return subprocess.CompletedProcess((), process.returncode, out, err)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Each run in two processes: once whole, and once with a stop, previews and checkpoints. Then in one process.

    Five images are trained, so the last batch of an epoch leaves a process without any.
    """
    folder, jobs = tmp_path_factory.mktemp("processes"), []
    draw_pictures(folder / "pictures", 8)
    (folder / "prompts.txt").write_text("a red star --s 2")
    save_file(with_depth(load_file(miniature.MODEL), 2), folder / "shallow.safetensors")
    encoder = tiny_dinov2(folder / "dinov2")
    for name, values in RUNS.items():
        values = values | {"validation_split": 3 / 8}
        busy = values | {"sample_prompts": folder / "prompts.txt", "sample_every_n_steps": 1, "save_every_n_steps": 3}
        busy |= quick(encoder) | {"evaluate_during_training": name != "full_bf16"}
        stopped = write_run(folder, f"{name}_parts", **busy)
        jobs += [write_run(folder, f"{name}_two", **values), f"{stopped}@2", stopped]
        train_run(read_run_file(write_run(folder, f"{name}_one", train_batch_size=2, **values), lambda note: None))
    done = finish(launch("tests.training.in_turn", *jobs))
    assert done.returncode == 0, done.stderr[-4000:]
    return folder, done.stdout


@needs_fsdp2
@pytest.mark.parametrize("name", ["adapter", "full"])
def test_two_processes_score_their_checkpoints(trained, name):
    report = RunFolder(trained[0] / f"{name}_parts.safetensors").report()
    assert [one.step for one in report.checkpoints] == [3, 4] and report.best.scores.likeness != report.base.likeness
    assert "was not scored" not in trained[1]


@needs_fsdp2
@pytest.mark.parametrize("name", RUNS)
def test_two_processes_match_one_at_twice_the_batch(trained, name):
    one, two = (trained[0] / f"{name}_{count}.safetensors" for count in ("one", "two"))
    stored = torch.bfloat16 if name == "full_bf16" else torch.float32
    start = {key: tensor.to(stored).float() for key, tensor in load_file(trained[0] / "shallow.safetensors").items()}
    left_out = r"lora_A|dora_scale" + "|llm_adapter" * (name == "full_bf16")
    changes = [
        torch.cat(
            [(t - start.get(k, 0)).flatten() for k, t in sorted(load_file(p).items()) if not re.search(left_out, k)]
        )
        for p in (two, one)
    ]
    tolerance = 2e-2 if name == "full_bf16" else 1e-3
    print(name, error(*changes))
    assert error(*changes) < tolerance
    for got, want in zip(logged(two), logged(one), strict=True):
        own, every = ([sample[:2] for sample in entry.pop("samples", ())] for entry in (got, want))
        assert got == pytest.approx(want, rel=tolerance) and all(sample in every for sample in own)


@needs_fsdp2
@pytest.mark.parametrize("name", RUNS)
def test_two_processes_resume_exactly_and_one_writes(trained, name):
    folder, said = trained
    assert said.count(f"Resuming {name}_parts from step 2 of 4") == 1
    assert same(folder / f"{name}_parts.safetensors", folder / f"{name}_two.safetensors")
    assert len(list(folder.glob(f"sample/{name}_parts-*.png"))) == 5
    assert sorted(path.stem.removeprefix(f"{name}_parts") for path in folder.glob(f"{name}_parts*.safetensors")) == [
        *("", "-best", "-step000002", "-step000003")
    ]


@needs_fsdp2
def test_one_process_extends_what_two_have_trained(trained, observer):
    folder, values = trained[0], RUNS["full"] | {"validation_split": 3 / 8, "train_batch_size": 2, "max_train_steps": 5}
    two, one = (
        train_run(read_run_file(write_run(folder, f"full_{n}", **values), print), observer) for n in ("two", "one")
    )
    assert "Extending full_two.safetensors from step 4" in observer.text
    assert two.losses == pytest.approx(one.losses, rel=1e-3) and len(two.losses) == 5


@pytest.mark.slow
def test_two_machines_with_disks_of_their_own_stop_on_sigterm_and_resume(tmp_path):
    def start(steps):
        port, processes = free_port(), []
        for rank, disk in enumerate(disks):
            places = {"train_data_dir": "pictures", "output_dir": "out", "max_train_steps": steps}
            machine = ["--nnodes=2", f"--node-rank={rank}", "--nproc-per-node=1"]
            file = write_run(disk, "mine", **RUNS["adapter"], **places)
            processes.append(launch("anima_core", "train", file, machine=machine, port=port, cwd=disk))
        return processes

    disks = [tmp_path / "first", tmp_path / "second"]
    shutil.copytree(draw_pictures(disks[0] / "pictures", 4), disks[1] / "pictures")
    processes, result = start(1_000_000), disks[0] / "out/mine.safetensors"
    deadline = time.monotonic() + 300
    while len(logged(result)) < 2 and time.monotonic() < deadline and all(p.poll() is None for p in processes):
        time.sleep(0.05)
    processes[1].send_signal(signal.SIGTERM)
    stopped, _ = map(finish, processes)
    steps = len(logged(result))
    assert f"resume it from step {steps}" in stopped.stderr, stopped.stderr

    first, second = map(finish, start(steps + 2))
    assert first.returncode == second.returncode == 0 and f"Resuming mine from step {steps}" in first.stderr
    assert (first.stdout.strip(), second.stdout) == ("out/mine.safetensors", "")
    assert [entry["step"] for entry in logged(result)] == list(range(1, steps + 3))
    assert [path.name for path in (disks[1] / "out").iterdir()] == ["cache"]


@pytest.mark.slow
def test_a_failed_process_ends_the_run_with_its_error(tmp_path):
    draw_pictures(tmp_path / "pictures", 4)
    (tmp_path / "failing.py").write_text(
        "import os, sys, torch\nfrom anima_core.cli import main\nfrom anima_core.training.trainer import Trainer\n"
        "def gradients(self, batches, usual=Trainer.backward):\n"
        "    if self.step == 2 and self.distributed.rank == 1:\n        raise torch.OutOfMemoryError\n"
        "    return usual(self, batches)\n"
        "Trainer.backward = gradients\nsys.exit(main())\n"
    )
    done = finish(launch("failing", "train", write_run(tmp_path, "mine", **RUNS["adapter"]), cwd=tmp_path))
    assert done.returncode != 0 and "anima: Process 2 of 2: The device cpu ran out of memory" in done.stderr, (
        done.stderr
    )
    assert "ran out of memory" in done.stderr.partition("Root Cause")[2]
    assert (tmp_path / "mine.state").exists() and not (tmp_path / "mine.safetensors").exists()


@pytest.mark.slow
def test_two_processes_find_the_rate_that_one_does_and_resume_with_preservation(tmp_path):
    draw_pictures(tmp_path / "pictures", 5)
    values = {"network_dim": 4, "network_args": ["blocks=5"], "learning_rate": "auto", "preservation_weight": 1}
    whole, parts = (write_run(tmp_path, name, preservation_ratio=0.5, **values) for name in ("whole", "parts"))
    done = finish(launch("tests.training.in_turn", whole, f"{parts}@2", parts))
    assert done.returncode == 0, done.stderr[-4000:]
    assert same(tmp_path / "whole.safetensors", tmp_path / "parts.safetensors")
    one = train_run(read_run_file(write_run(tmp_path, "one", train_batch_size=2, **values), print))
    assert logged(one)[0]["learning_rate"] == logged(tmp_path / "whole.safetensors")[0]["learning_rate"]
