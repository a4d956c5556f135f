import json
import os
import signal
import subprocess
import sys

import pytest

from anima_core.cli.signals import stopping_on_signals
from anima_core.training.trainer import Trainer

from ..helpers import ROOT
from .kit import logged, same

pytestmark = pytest.mark.skipif(os.name == "nt", reason="needs fork and POSIX signals")
BUSY = """gradient_accumulation_steps = 2
ema_decay = 0.9
lr_scheduler = 'cosine'
network_args = ['dropout=0.1', 'rank_dropout=0.1', 'module_dropout=0.1', 'blocks=0-1']
"""


@pytest.mark.slow
def test_a_run_killed_at_20_seeded_points_always_resumes_to_the_same_weights(run_file, tmp_path):
    file = run_file(f"{BUSY}save_every_n_steps = 2\nsave_last_n_checkpoints = 1\nvalidation_split = 0.25\n")
    file.write_text(file.read_text().replace("max_train_steps = 3", "max_train_steps = 7"))
    command = [sys.executable, "-m", "tests.training.killing", file, "20"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    trials, whole = json.loads(done.stdout), tmp_path / "out/whole"
    assert all(trial["killed"] for trial in trials) and sum(trial["torn"] for trial in trials) >= 5
    assert sum("Resuming mine" in trial["notes"] for trial in trials) >= 10
    files = sorted(path.name for path in whole.glob("*.safetensors"))
    for folder in (tmp_path / "out" / str(number) for number in range(20)):
        assert sorted(path.name for path in folder.glob("*.safetensors")) == files and len(files) == 3
        assert all(same(folder / name, whole / name) for name in files)
        assert logged(folder / "mine.safetensors") == logged(whole / "mine.safetensors")


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_in_the_middle_of_an_update_saves_first(anima, run_file, tmp_path, monkeypatch, name):
    number, backward = getattr(signal, name), Trainer.backward
    earlier = signal.signal(number, signal.default_int_handler)

    def signalling(trainer, batches):
        loss = backward(trainer, batches)
        if trainer.step == 1:
            signal.raise_signal(number)
        return loss

    try:
        with monkeypatch.context() as patch:
            patch.setattr(Trainer, "backward", signalling)
            assert "resume it from step 2" in anima("train", run_file(BUSY), status=128 + number).err
        assert signal.getsignal(number) is signal.default_int_handler
    finally:
        signal.signal(number, earlier)
    assert "Resuming mine from step 2 of 3" in anima("train", "run.toml").err
    (tmp_path / "out").rename(tmp_path / "parts")
    anima("train", "run.toml")
    assert same(tmp_path / "parts/mine.safetensors", tmp_path / "out/mine.safetensors")


def test_a_second_ctrl_c_does_not_wait():
    earlier, asked = signal.signal(signal.SIGINT, signal.default_int_handler), []
    try:
        with stopping_on_signals(asked.append):
            signal.raise_signal(signal.SIGINT)
            with pytest.raises(KeyboardInterrupt):
                signal.raise_signal(signal.SIGINT)
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert asked == [signal.SIGINT]
