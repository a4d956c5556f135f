"""What the automatic job costs at the real size, stage by stage.

    python benchmarks/job.py [--json] [--kind character] [--timed]

The job itself runs, with Anima's recipe and images of the real size, on a stand-in that only notes each call. Each
call is then counted on the real networks, on the meta device. It has 1,500 steps, and needs no correction.

`--timed` checks that count: it runs a short job on one block of the real width, and sets the seconds beside it.
"""

from __future__ import annotations

import argparse
import json
import logging
import sys
import tempfile
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

from anima_core.base.subjects import SUBJECT_KINDS
from benchmarks.job_rig.costs import REAL, RTX_3060, RTX_4090, Call, Costs
from benchmarks.job_rig.recording import STEPS, TIMED, Log, record

_FULL = Call("step", (1, 128, 128))


def summary(log: Log, costs: Costs) -> dict[str, dict[str, float]]:
    stages = {}
    for stage, calls in log.calls.items():
        stages[stage] = {
            "flops": sum(costs.flops(call) * count for call, count in calls.items()),
            "passes_with_gradients": sum(c.shape[0] * n for c, n in calls.items() if c.kind == "step"),
            "passes_without_gradients": sum(c.shape[0] * n for c, n in calls.items() if c.kind == "pass"),
            "model_moves": sum(n for c, n in calls.items() if c.kind.startswith("move")),
            "estimated_rtx_3060_s": sum(costs.seconds(c, RTX_3060) * n for c, n in calls.items()),
            "estimated_rtx_4090_s": sum(costs.seconds(c, RTX_4090) * n for c, n in calls.items()),
        }
    return stages | {"all": {name: sum(one[name] for one in stages.values()) for name in stages["training"]}}


def counted(work: Path, kind: str) -> dict[str, Any]:
    costs = Costs(REAL)
    full = summary(record(work / "full", kind, {"resolution": 1024}), costs)
    recipe = summary(record(work / "recipe", kind, {}), costs)
    return {
        "stages": full,
        "job_over_steps": full["all"]["flops"] / full["training"]["flops"],
        "passes_without_gradients": full["all"]["passes_without_gradients"],
        "recipe_stages": recipe,
        "recipe_over_plain_steps": recipe["all"]["flops"] / (STEPS * costs.flops(_FULL)),
    }


def timed(work: Path, kind: str) -> dict[str, Any]:
    keys = {"resolution": 256, "max_train_steps": 60, "learning_rate": 1e-4, "evaluation_steps": 3}
    log = record(work, kind, keys | {"evaluation_images": 3, "evaluation_screening_images": 1}, is_timed=True)
    stages = summary(log, Costs(TIMED, only_denoiser=True))
    stages["training"]["flops"] += stages.pop("preservation", {"flops": 0})["flops"]
    seconds = {stage: log.seconds[stage] for stage in stages if stage not in ("all", "caching")}
    flops = {stage: stages[stage]["flops"] for stage in seconds}
    return {
        "share_of_flops": {stage: value / sum(flops.values()) for stage, value in flops.items()},
        "share_of_seconds": {stage: value / sum(seconds.values()) for stage, value in seconds.items()},
        "seconds_left": {f"at step {step}": {"said": said, "taken": log.end - at} for step, at, said in log.forecasts},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kind", choices=SUBJECT_KINDS, default=SUBJECT_KINDS[0])
    parser.add_argument("--timed", action="store_true")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    logging.getLogger("anima_core").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        result = (timed if args.timed else counted)(Path(folder), args.kind)
    if args.json or args.timed:
        print(json.dumps(result, indent=1))
        return
    for stages in (result.pop("stages"), result.pop("recipe_stages")):
        print(f"| stage | {' | '.join(stages['all'])} |")
        for stage, values in stages.items():
            print(f"| {stage} | {' | '.join(f'{value:.4g}' for value in values.values())} |")
    for name, value in result.items():
        print(f"{name}: {value:.4g}")


if __name__ == "__main__":
    main()
