from dataclasses import replace

import pytest
import torch

from anima_core.base.errors import Cancelled
from anima_core.demo import miniature
from anima_core.families import open_model
from anima_core.families.anima.family import ANIMA
from anima_core.jobs.training import train
from anima_core.methods.lora.settings import LoraSettings
from anima_core.runtime import transfer
from anima_core.training.callbacks.previews import PreviewKit, encode_prompts
from anima_core.training.optim.settings import OptimizerSettings
from anima_core.training.settings import OutputSettings, TrainSettings
from benchmarks.rig.counted import as_a_card

from ..helpers import Recorder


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
        settings, base, data = (
            replace(usual, **changes),
            base or open_model(miniature.MODEL)[1],
            data or cache_of(pictures),
        )
        kit = PreviewKit(encode_prompts(settings.previews.prompts, encoder), decode or codec.decode)
        if live:
            return train(family, base, data, settings, torch.device("cpu"), live, kit=kit)
        if stop_at is None:
            return train(family, base, data, settings, torch.device("cpu"), observer, kit=kit, callbacks=callbacks)
        stopper = Recorder(("Training", stop_at))
        with pytest.raises(Cancelled):
            train(family, base, data, settings, torch.device("cpu"), stopper, kit=kit)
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
