"""The time from the start of `anima train` to its first step, with an empty cache and then with a full one.

    python benchmarks/first_step.py RUN.toml

Each is a new process, with a temporary cache and output folder. Previews are left out.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

STARTED = time.perf_counter()
sys.path.insert(0, str(Path(__file__).parents[1]))

from anima_core import read_run_file, train_run  # noqa: E402
from anima_core.base.errors import Cancelled  # noqa: E402
from anima_core.training.callbacks.base import Callback  # noqa: E402
from anima_core.training.settings import PreviewSettings  # noqa: E402
from anima_core.training.trainer import Trainer  # noqa: E402


class Stages(Callback):
    """The time since the last report counts for the stage that reports next."""

    def __init__(self) -> None:
        self.seconds, self._last = defaultdict[str, float](float), STARTED

    def progress(self, stage: str, done: int = 0, total: int = 0, detail: str = "") -> None:
        now = time.perf_counter()
        self.seconds[f"{stage} {detail}" if stage == "Loading" else stage] += now - self._last
        self._last = now

    def on_plan(self, description: str) -> None:
        self.progress("Identifying the run, and planning its memory")

    def on_train_begin(self, trainer: Trainer) -> None:
        self.progress("Setting up the trainer")
        for stage, seconds in {**self.seconds, "In all": self._last - STARTED}.items():
            print(f"{seconds:7.1f} s  {stage}")
        raise Cancelled


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run_file", type=Path)
    parser.add_argument("--work", type=Path, help="measure once, with this folder for the cache and the output")
    args = parser.parse_args()
    if args.work:
        stages, run = Stages(), read_run_file(args.run_file, lambda note: None)
        stages.progress("Importing")
        output = replace(run.settings.output, folder=args.work / str(os.getpid()))
        settings = replace(run.settings, output=output, previews=PreviewSettings())
        with suppress(Cancelled):
            train_run(replace(run, settings=settings, cache_folder=args.work / "cache"), stages, callbacks=[stages])
        return
    with tempfile.TemporaryDirectory() as work:
        for title in ("Cold", "Cached"):
            print(title, flush=True)
            subprocess.run([sys.executable, __file__, args.run_file, "--work", work], check=True)


if __name__ == "__main__":
    main()
