import math

import pytest
import torch
from safetensors.torch import load_file

from anima_core.families.anima.family import Anima
from anima_core.interop.arguments import optimizer_arguments
from anima_core.methods.lora.settings import LoraSettings
from anima_core.runs.log import read_log
from anima_core.training.optim.kinds import KINDS
from anima_core.training.optim.settings import OptimizerSettings

DROPOUTS = {"dropout": 0.2, "rank_dropout": 0.2, "module_dropout": 0.2}
ADAPTERS = {
    "lora": LoraSettings(4, 2),
    "dora": LoraSettings(4, 2, dora=True),
    "lokr": LoraSettings(2, 1, "lokr", factor=4),
    "lokr_full": LoraSettings(4, 2, "lokr", full_matrix=True),
    "lokr_dora": LoraSettings(2, 1, "lokr", dora=True),
    "loha": LoraSettings(4, 2, "loha"),
}


def optimizer(kind, **changes):
    """Skips the test where the library is missing."""
    pytest.importorskip(KINDS[kind].module)
    arguments = {"adafactor": {"relative_step": False, "scale_parameter": False}, "adamw8bit": {"min_8bit_size": 256}}
    arguments["prodigy"] = {"d0": 1e-4}
    rate = {"prodigy": 1, "lion": 3e-4}.get(kind, 1e-3)
    return OptimizerSettings(rate, kind=kind, arguments=tuple(arguments.get(kind, {}).items()), **changes)


def named(name, arguments="", **changes):
    """An optimizer as a run file names it. Skips the test where the library is missing."""
    pytest.importorskip(KINDS[name].module)
    rate = 1 if KINDS[name].estimates_rate else 1e-3
    return OptimizerSettings(rate, kind=name, **optimizer_arguments(arguments), **changes)


def flat(trained):
    tensors = load_file(getattr(trained, "path", trained))
    return torch.cat([t.flatten() for key, t in sorted(tensors.items()) if "lora_A" not in key])


def same(first, second):
    a, b = (load_file(getattr(one, "path", one)) for one in (first, second))
    return a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)


def logged(trained):
    return read_log(getattr(trained, "path", trained).with_suffix(".log.jsonl"))


def out_of_memory(*unused):
    raise torch.OutOfMemoryError


class Failing(Anima):
    """Anima, with a fault in some of its forward passes."""

    def __init__(self, passes, fault=lambda velocity: velocity * math.nan):
        self.passes, self.fault, self.count = passes, fault, 0

    def velocity(self, *args):
        velocity = super().velocity(*args)
        if velocity.is_meta:
            return velocity
        self.count += 1
        return self.fault(velocity) if self.count in self.passes else velocity
