"""Our eager LoRA step alone, with lean activations, at the real width and rank 32.

    python benchmarks/step.py [--blocks 2] [--pixels 512] [--plan lean] [--sd-scripts DIR] [--json]

Beside the timings, it counts a block's kernels and bytes at 1024 px as CUDA would dispatch them, which needs no GPU.
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.rig import meters, ours
from benchmarks.rig.contest import Worker
from benchmarks.rig.counts import counts
from benchmarks.rig.floors import flops
from benchmarks.rig.setup import Setup


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    Setup.add_options(parser)
    parser.add_argument("--plan", choices=ours.PLANS, default="lean")
    parser.add_argument("--rounds", type=int, default=3, help="the time is their median")
    parser.add_argument("--sd-scripts", type=Path, metavar="DIR", help="a checkout, whose step is counted too")
    args = parser.parse_args()
    setup = Setup.of(parser, args)
    with ours.step(setup, args.plan) as job:
        meters.seconds(job.run, setup)
        memory = meters.memory(job, setup)
        rounds = [(meters.seconds(job.run, setup), meters.matmul_rate(setup)) for _ in range(max(args.rounds, 1))]
    times, rates = zip(*rounds, strict=True)
    figures = {"step_s": statistics.median(times), "floor_s": flops(setup, "step") / max(rates), **memory}
    if args.plan != "compiled":
        figures |= counts(partial(ours.step, way=args.plan), setup.precision)
    result = {name: round(value, 4) for name, value in figures.items()} | {
        "blocks": setup.blocks,
        "pixels": setup.pixels,
        "dtype": setup.precision,
        "plan": args.plan,
        "hardware": meters.hardware(setup),
    }
    if args.sd_scripts:
        peer = Worker("with_sd_scripts", setup, args.sd_scripts.resolve(), verbose=True)
        result["sd_scripts"] = {way: peer.ask(task="count", way=way) for way in ("whole", "checkpointed")}
        peer.process.kill()
    print(json.dumps(result) if args.json else "\n".join(f"{name}: {value}" for name, value in result.items()))


if __name__ == "__main__":
    main()
