"""The time that preservation adds to a run at batch size 1, at the real width and rank 32.

python benchmarks/preservation.py [--blocks 2] [--pixels 512] [--plan lean] [--json]
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from anima_core.methods.lora.settings import LoraSettings
from anima_core.training.objectives.preservation import Preservation
from anima_core.training.settings import TrainSettings
from benchmarks.rig import meters, ours
from benchmarks.rig.setup import RANK, Setup


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    Setup.add_options(parser)
    parser.add_argument("--plan", choices=ours.PLANS, default="lean")
    parser.add_argument("--rounds", type=int, default=5, help="the times are their medians")
    args = parser.parse_args()
    setup, usual = Setup.of(parser, args), Preservation(weight=1)
    settings = TrainSettings(lora=LoraSettings(RANK, RANK), memory=ours.PLANS[args.plan], preservation=usual)
    batch = ours.batch(setup)
    preserved = replace(batch, texts=[ours.caption()], loss_weights=torch.ones(1), term=usual.name)
    with ours.training(ours.dit(setup), batch, settings, setup.where, setup.dtype) as (_, trainer):
        steps = [partial(trainer.planned_step, batches, 1e-4) for batches in ([batch], [batch, preserved])]
        _, *rounds = ([meters.seconds(step, setup) for step in steps] for _ in range(1 + max(args.rounds, 1)))
    plain, longer = map(statistics.median, zip(*rounds, strict=True))
    figures = {"step_s": plain, "preserving_step_s": longer, "added_share": usual.ratio * (longer / plain - 1)}
    result = {name: round(value, 3) for name, value in figures.items()} | {"hardware": meters.hardware(setup)}
    print(json.dumps(result) if args.json else "\n".join(f"{name}: {value}" for name, value in result.items()))


if __name__ == "__main__":
    main()
