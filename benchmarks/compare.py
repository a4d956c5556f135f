"""The LoRA step, sampling, the VAE and text caching, in turns with other libraries, at the real width.

    python benchmarks/compare.py [--sd-scripts DIR] [--comfyui DIR] [--blocks N] [--pixels N] [--tasks step ...]

diffusers and PEFT take part if they are installed. A checkout runs in its own `venv` or `.venv`, if it has one.
Weights are made up, so nothing is downloaded. On a GPU it ends within 8 minutes, with fewer rounds if need be.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import math
import sys
import threading
import time
from dataclasses import asdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.rig.contest import Row, Worker, table, task_rows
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
    workers = {who: Worker(_MODULES[who], setup, path, args.verbose) for who, path in checkouts.items()}

    def stop() -> None:
        for worker in workers.values():
            worker.process.kill()

    limit = _CARD_MINUTES * 60 if setup.backend.is_gpu else threading.TIMEOUT_MAX
    timer, end, rows = threading.Timer(limit, stop), time.monotonic() + limit, list[Row]()
    timer.start()
    try:
        machine, waiting = (
            workers["ours"].ask(task="rate"),
            {t: share for t, share in _SHARES.items() if t in args.tasks},
        )
        for task in list(waiting):
            until = time.monotonic() + (end - time.monotonic()) * waiting[task] / sum(waiting.values())
            rows[:0] = task_rows(task, WAYS[task], workers, flops(setup, task), max(args.rounds, 1), until)
            del waiting[task]
    finally:
        timer.cancel()
        stop()
    if args.json:
        print(json.dumps({**asdict(setup), **machine, "rows": rows}))
    else:
        print(f"{setup.blocks} blocks, {setup.pixels} px, {setup.precision}. {machine.get('hardware')}.", end=" ")
        print(f"Matmuls run at {machine.get('rate', math.nan) / 1e9:.0f} GFLOP/s.\n", *table(rows), sep="\n")


if __name__ == "__main__":
    main()
