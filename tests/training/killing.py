"""Runs a run file in forked children and kills each with SIGKILL at a seeded point. Prints what happened, as JSON."""

import json
import os
import random
import signal
import sys
import traceback
from dataclasses import replace
from pathlib import Path

import torch

from anima_core.base import files
from anima_core.interop.run_file import read_run_file
from anima_core.jobs.caching import cache_run, open_models
from anima_core.jobs.training import train
from anima_core.training.objectives import flow as objective
from anima_core.training.optim import updater
from anima_core.weights import tensor_file

from ..helpers import Recorder

PLACES = {
    "in a save": (tensor_file, "raw_bytes"),
    "before a rename": (files, "replace"),
    "in a step": (objective.flow, "target"),
    "in an update": (updater.Updater, "update_ema"),
}


def in_child(run, data, folder, place=None, call=0):
    """Returns whether it was killed. One that is not leaves how often it came to each place."""
    if child := os.fork():
        status = os.waitpid(child, 0)[1]
        assert status in (0, signal.SIGKILL)
        return status != 0
    counts = dict.fromkeys(PLACES, 0)

    def counting(name, function):
        def counted(*args):
            counts[name] += 1
            if (name, counts[name]) == (place, call):
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*args)

        return counted

    try:
        for name, (owner, attribute) in PLACES.items():
            setattr(owner, attribute, counting(name, getattr(owner, attribute)))
        settings, observer = replace(run.settings, output=replace(run.settings.output, folder=folder)), Recorder()
        train(replace(run, settings=settings), open_models(run), observer, data=data)
        (folder / "outcome.json").write_text(json.dumps({"counts": counts, "notes": observer.text}))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def main(run_file, kills):
    torch.set_num_threads(1)
    run, rng = read_run_file(run_file, lambda note: None), random.Random(0)
    data, root = cache_run(run), run.settings.output.folder
    run.settings.optimizer.build([torch.nn.Parameter(torch.zeros(1))])  # its imports, once for all children
    in_child(run, data, root / "whole")
    counts, trials = json.loads((root / "whole/outcome.json").read_text())["counts"], []
    for number in range(kills):
        place, folder = list(PLACES)[number % len(PLACES)], root / str(number)
        killed = in_child(run, data, folder, place, rng.randint(1, counts[place]))
        torn = any(folder.glob(".*.tmp"))
        in_child(run, data, folder)
        trials.append({"killed": killed, "torn": torn, **json.loads((folder / "outcome.json").read_text())})
    print(json.dumps(trials))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
