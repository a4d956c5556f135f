from dataclasses import replace

import pytest
import torch

from anima_core.adapters.lora import LoraSettings
from anima_core.demo import miniature
from anima_core.errors import Cancelled
from anima_core.families import open_model
from anima_core.families.anima.family import ANIMA
from anima_core.training.optimizer import OptimizerSettings
from anima_core.training.previews import PreviewKit, encode_prompts
from anima_core.training.run import train
from anima_core.training.settings import OutputSettings, TrainSettings

from ..helpers import Recorder


@pytest.fixture
def run(tmp_path, pictures, cache_of, observer, encoder, codec):
    """A short run on the miniature. With `stop_at`, it is cancelled after that step."""

    def run(name="a", family=ANIMA, base=None, data=None, observer=observer, stop_at=None, decode=None, **changes):
        usual = TrainSettings(
            steps=3, lora=LoraSettings(4, 4), optimizer=OptimizerSettings(1e-3), output=OutputSettings(tmp_path, name)
        )
        settings, base, data = (
            replace(usual, **changes),
            base or open_model(miniature.MODEL)[1],
            data or cache_of(pictures),
        )
        kit = PreviewKit(encode_prompts(settings.previews.prompts, encoder), decode or codec.decode)
        if stop_at is None:
            return train(family, base, data, settings, torch.device("cpu"), observer, kit=kit)
        stopper = Recorder(("Training", stop_at))
        with pytest.raises(Cancelled):
            train(family, base, data, settings, torch.device("cpu"), stopper, kit=kit)
        return stopper

    return run
