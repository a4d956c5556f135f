"""One library in a process of its own, since each may need its own Python. It answers requests, a line each.

python worker.py MODULE SETUP_AS_JSON [CHECKOUT]
"""

from __future__ import annotations

import gc
import importlib
import json
import os
import sys
import traceback
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

sys.path.pop(0)
sys.path.insert(0, str(Path(__file__).parents[2]))
sys.path.extend(os.path.join(checkout, "src") for checkout in sys.argv[3:])
sys.path.insert(0, sys.argv[3] if sys.argv[3:] else sys.path[0])

from anima_core.base.errors import first_line
from anima_core.runtime.memory import capped, is_out_of_memory
from benchmarks.rig import meters
from benchmarks.rig.counts import counts
from benchmarks.rig.setup import Job, Setup


class Turns:
    """A CPU keeps each job warm between its turns. A GPU is given back after each, so the others have all of it."""

    def __init__(self, module: str, setup: Setup) -> None:
        self.module, self.setup = module, setup
        self.jobs: dict[str, Job] = {}
        self.stack = ExitStack()

    def close(self) -> None:
        self.jobs.clear()
        self.stack.close()
        gc.collect()
        self.setup.backend.empty_cache()

    def measure(self, task: str, way: str, with_memory: bool) -> dict[str, float]:
        if way not in self.jobs:
            self.stack.enter_context(capped(self.setup.where))
            make = getattr(importlib.import_module(f"benchmarks.rig.{self.module}"), task)
            self.jobs[way] = self.stack.enter_context(make(self.setup, way))
            meters.seconds(self.jobs[way].run, self.setup)
        held = meters.memory(self.jobs[way], self.setup) if with_memory else {}
        return {"seconds": meters.seconds(self.jobs[way].run, self.setup), **held}

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        try:
            if request["task"] == "rate":
                return {"rate": meters.matmul_rate(self.setup), "hardware": meters.hardware(self.setup)}
            if request["task"] == "count":
                step = importlib.import_module(f"benchmarks.rig.{self.module}").step
                return counts(partial(step, way=request["way"]), self.setup.precision)
            return self.measure(**request) if request["task"] else {}
        except Exception as error:  # one contender's failure is a row of the table
            traceback.print_exc()
            return {"failure": "out of memory" if is_out_of_memory(error) else first_line(error)}


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # libraries print
    turns = Turns(sys.argv[1], Setup(**json.loads(sys.argv[2])))
    for request in map(json.loads, sys.stdin):
        answer = turns.answer(request)
        if not request["task"] or turns.setup.backend.is_gpu:
            turns.close()
        print(json.dumps(answer), file=answers)


if __name__ == "__main__":
    main()
