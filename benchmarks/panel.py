"""What the live panel costs a run and a page, at 100,000 steps."""

from __future__ import annotations

import json
import random
import tempfile
import time
from pathlib import Path

from anima_core.runs.folder import RunFolder
from anima_core.runs.log import LOG_SUFFIX, StepRecord
from anima_core.training.callbacks.live import LiveRun
from anima_core.training.callbacks.log import step_log

STEPS, SNAPSHOTS = 100_000, 50


def main() -> None:
    rng = random.Random(0)
    records = [StepRecord(step, 1, rng.random(), 2e-5, 1.0) for step in range(1, STEPS + 1)]
    live, started = LiveRun(), time.perf_counter()
    for record in records:
        live.on_log(record.step, {"loss": record.loss or 0.0, "learning_rate": record.learning_rate})
        live.progress("Training", record.step, STEPS)
    print(f"Recording a step: {(time.perf_counter() - started) / STEPS * 1e6:.0f} microseconds")

    started = time.perf_counter()
    sizes = [len(json.dumps(live.snapshot())) for _ in range(SNAPSHOTS)]
    print(f"An update for a page: {(time.perf_counter() - started) / SNAPSHOTS * 1e3:.1f} ms, {sizes[0] / 1e3:.0f} KB")

    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder) / "run.safetensors"
        with step_log(result.with_suffix(LOG_SUFFIX), lambda step: 1, (), print) as log:
            for record in records:
                log.on_log(record.step, record._asdict())
        started = time.perf_counter()
        LiveRun().recall(RunFolder(result))
        print(f"Reading the run from its log: {time.perf_counter() - started:.2f} s")


if __name__ == "__main__":
    main()
