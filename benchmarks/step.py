"""Our eager LoRA step alone, with lean activations, at the real width and rank 32.

python benchmarks/step.py [--blocks 2] [--pixels 512] [--plan lean] [--json]
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.rig import meters, ours
from benchmarks.rig.floors import flops
from benchmarks.rig.setup import Setup


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    Setup.add_options(parser)
    parser.add_argument("--plan", choices=ours.PLANS, default="lean")
    parser.add_argument("--rounds", type=int, default=3, help="the time is their median")
    args = parser.parse_args()
    setup = Setup.of(parser, args)
    with ours.step(setup, args.plan) as job:
        meters.seconds(job.run, setup)
        memory = meters.memory(job, setup)
        rounds = [(meters.seconds(job.run, setup), meters.matmul_rate(setup)) for _ in range(max(args.rounds, 1))]
    times, rates = zip(*rounds, strict=True)
    figures = {"step_s": statistics.median(times), "floor_s": flops(setup, "step") / max(rates), **memory}
    result = {name: round(value, 4) for name, value in figures.items()} | {
        "blocks": setup.blocks,
        "pixels": setup.pixels,
        "dtype": setup.precision,
        "plan": args.plan,
        "hardware": meters.hardware(setup),
    }
    print(json.dumps(result) if args.json else "\n".join(f"{name}: {value}" for name, value in result.items()))


if __name__ == "__main__":
    main()
