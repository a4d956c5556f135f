"""Under torchrun: trains several run files in one launch. `FILE@N` has the last process ask to stop after step N."""

import sys
from pathlib import Path

import torch

from anima_core.base.errors import Cancelled
from anima_core.interop.run_file import read_run_file
from anima_core.jobs.training import train_run
from anima_core.training.distributed.torchrun import joined_processes
from anima_core.training.trainer import Trainer

from ..helpers import Recorder


class Stopper(Recorder):
    def __init__(self, step):
        super().__init__()
        self.step, self.taken = step, 0

    def should_stop(self):
        return self.step is not None and self.taken >= self.step


def counted(trainer, *args, step=Trainer.train_step):
    result = step(trainer, *args)
    observer.taken = trainer.step
    return result


if __name__ == "__main__":
    Trainer.train_step = counted
    with joined_processes(torch.device("cpu"), 2) as distributed:
        for file, _, stop in (argument.partition("@") for argument in sys.argv[1:]):
            observer = Stopper(int(stop) if stop and distributed.rank == distributed.world_size - 1 else None)
            try:
                train_run(read_run_file(Path(file), lambda note: None), observer, distributed)
                assert not stop
            except Cancelled:
                assert stop
            print(observer.text, flush=True)
