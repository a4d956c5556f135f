"""The LoRA step, sampling, the VAE and text caching, in turns with other libraries, at the real width.

    python benchmarks/compare.py [--sd-scripts DIR] [--comfyui DIR] [--blocks N] [--pixels N] [--tasks step ...]

diffusers and PEFT take part if they are installed. A checkout runs in its own `venv` or `.venv`, if it has one.
Weights are made up, so nothing is downloaded. On a card it ends within 8 minutes, with fewer rounds if need be.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import math
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.rig.floors import flops
from benchmarks.rig.setup import Setup

_PEER_STEPS = ("whole", "checkpointed")
WAYS: dict[str, dict[str, tuple[str, ...]]] = {
    "step": {
        "ours": ("whole", "lean", "checkpointed", "compiled"),
        "sd-scripts": _PEER_STEPS,
        "diffusers": _PEER_STEPS,
    },
    "sample": {"ours": ("",), "ComfyUI": ("stock", "our model"), "sd-scripts": ("",), "diffusers": ("",)},
    **{task: dict.fromkeys(("ours", "sd-scripts", "diffusers"), ("",)) for task in ("encode", "decode", "text")},
}
_MODULES = {"ours": "ours", "sd-scripts": "with_sd_scripts", "diffusers": "with_diffusers", "ComfyUI": "with_comfyui"}
_SHARES = {"text": 1, "encode": 1, "decode": 1, "sample": 3, "step": 9}
"""Of the time. The quick tasks go first, and leave what they do not need."""
_CARD_MINUTES = 7.5
Row = dict[str, Any]


class Worker:
    def __init__(self, name: str, setup: Setup, checkout: Path | None, verbose: bool) -> None:
        places = checkout.glob("*venv/[bS]*/python*") if checkout else ()
        python = next((str(path) for path in places if path.name in ("python", "python.exe")), sys.executable)
        script, more = Path(__file__).parent / "rig/worker.py", [str(checkout)] if checkout else []
        self.process = subprocess.Popen(
            [python, str(script), _MODULES[name], json.dumps(asdict(setup)), *more],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if verbose else subprocess.DEVNULL,
            text=True,
        )

    def ask(self, **request: Any) -> Row:
        assert self.process.stdin and self.process.stdout
        try:
            print(json.dumps(request), file=self.process.stdin, flush=True)
            return json.loads(self.process.stdout.readline())
        except (OSError, ValueError):
            return {"failure": "its process ended, or time ran out; see --verbose"}


def _task_rows(task: str, workers: dict[str, Worker], setup: Setup, rounds: int, until: float) -> Iterator[Row]:
    rows: dict[tuple[str, str], Row] = {(who, way): {"times": []} for who in workers for way in WAYS[task].get(who, ())}
    rates, last = [], 0.0
    for number in range(rounds):
        if number and time.monotonic() + last > until:
            break
        started = time.monotonic()
        rates.append(workers["ours"].ask(task="rate").get("rate", math.nan))
        for (who, way), row in sorted(rows.items(), key=lambda pair: pair[0][1] == "compiled"):
            if "failure" not in row:
                print(f"{task}, round {number + 1}: {who} {way}", file=sys.stderr)
                row |= workers[who].ask(task=task, way=way, with_memory=not number)
                row["times"] += [row.pop("seconds")] if "seconds" in row else []
        last = (time.monotonic() - started) / (1 if number else 2)  # the first round also compiles and counts
    for worker in workers.values():
        worker.ask(task="")
    floor = flops(setup, task) / max(rates)
    for (who, way), row in rows.items():
        middle = {"seconds": statistics.median(row["times"]), "floor_s": floor} if row["times"] else {}
        yield {"task": task, "who": who, "way": way, **middle, **row}


def _table(rows: list[Row]) -> Iterator[str]:
    yield "| Task | Who | Seconds | Spread | Times the floor | Peak GB | Saved KiB per token and block |"
    yield "|---|---|---|---|---|---|---|"
    for row in rows:
        cells = [row.get("failure", ""), "", "", "", ""]
        if times := row["times"]:
            saved = row.get("saved_kib_per_token_block")
            cells = [f"{row['seconds']:.3g}", f"{(max(times) - min(times)) / row['seconds']:.0%} in {len(times)}"]
            cells += [
                f"{row['seconds'] / row['floor_s']:.2f}",
                f"{row['peak_gb']:.2f}",
                f"{saved:.1f}" if saved else "",
            ]
        yield f"| {row['task']} | {', '.join(filter(None, (row['who'], row['way'])))} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    Setup.add_options(parser)
    parser.add_argument("--sd-scripts", type=Path, metavar="DIR")
    parser.add_argument("--comfyui", type=Path, metavar="DIR")
    parser.add_argument("--tasks", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--rounds", type=int, default=3, help="a time is their median")
    parser.add_argument("--verbose", action="store_true", help="show what the libraries print")
    args = parser.parse_args()
    setup, checkouts = Setup.of(parser, args), dict[str, Path | None](ours=None)
    for who, path, sign in (
        ("sd-scripts", args.sd_scripts, "library/anima_models.py"),
        ("ComfyUI", args.comfyui, "comfy"),
    ):
        if path and not (path / sign).exists():
            parser.error(f"{path} is no checkout of {who}: it lacks {sign}")
        checkouts |= {who: path.resolve()} if path else {}
    checkouts |= {"diffusers": None} if importlib.util.find_spec("diffusers") else {}
    workers = {who: Worker(who, setup, path, args.verbose) for who, path in checkouts.items()}

    def stop() -> None:
        for worker in workers.values():
            worker.process.kill()

    limit = _CARD_MINUTES * 60 if setup.where.type == "cuda" else threading.TIMEOUT_MAX
    timer, end, rows = threading.Timer(limit, stop), time.monotonic() + limit, list[Row]()
    timer.start()
    try:
        machine, waiting = (
            workers["ours"].ask(task="rate"),
            {t: share for t, share in _SHARES.items() if t in args.tasks},
        )
        for task in list(waiting):
            until = time.monotonic() + (end - time.monotonic()) * waiting[task] / sum(waiting.values())
            rows[:0] = _task_rows(task, workers, setup, max(args.rounds, 1), until)
            del waiting[task]
    finally:
        timer.cancel()
        stop()
    if args.json:
        print(json.dumps({**asdict(setup), **machine, "rows": rows}))
    else:
        print(f"{setup.blocks} blocks, {setup.pixels} px, {setup.precision}. {machine.get('hardware')}.", end=" ")
        print(f"Matmuls run at {machine.get('rate', math.nan) / 1e9:.0f} GFLOP/s.\n", *_table(rows), sep="\n")


if __name__ == "__main__":
    main()
