import copy
from dataclasses import replace

import pytest

from anima_core.base.errors import Cancelled
from anima_core.families.anima.family import ANIMA
from anima_core.methods.lora.settings import LoraSettings
from anima_core.runtime import transfer
from anima_core.training.optim.settings import OptimizerSettings
from anima_core.training.settings import OutputSettings, TrainSettings
from benchmarks.rig.counted import as_a_card

from ..helpers import HeldModels, Recorder, train_on


@pytest.fixture
def run(tmp_path, pictures, cache_of, observer, encoder, codec):
    """A short run on the miniature. With `stop_at`, it is cancelled after that step."""

    def run(
        name="a",
        family=ANIMA,
        base=None,
        data=None,
        observer=observer,
        stop_at=None,
        decode=None,
        live=None,
        callbacks=(),
        **changes,
    ):
        usual = TrainSettings(
            steps=3, lora=LoraSettings(4, 4), optimizer=OptimizerSettings(1e-3), output=OutputSettings(tmp_path, name)
        )
        settings = replace(usual, **changes)
        data = data or cache_of(pictures)
        models = HeldModels(family, base, encoder, copy.copy(codec))
        if decode:
            models.codec().decode = decode
        if stop_at is None:
            return train_on(data, settings, models, live or observer, callbacks=callbacks)
        stopper = Recorder(("Training", stop_at))
        with pytest.raises(Cancelled):
            train_on(data, settings, models, stopper)
        return stopper

    return run


class LateLane(transfer.TransferStream):
    """A side stream at its slowest: until a copy is waited for, its target holds rubbish."""

    def start(self, copies):
        copies = list(copies)
        for target, _ in copies:
            target.fill_(float("nan") if target.is_floating_point() else 99)
        self.queue = [*getattr(self, "queue", []), copies]
        return copies

    def wait(self, ticket):
        while any(ticket is queued for queued in getattr(self, "queue", [])):
            for target, source in self.queue.pop(0):
                target.copy_(source)


@pytest.fixture
def card(monkeypatch):
    monkeypatch.setattr(transfer, "TransferStream", LateLane)
    with as_a_card():
        yield
