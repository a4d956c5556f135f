import copy
from dataclasses import replace

import pytest
import torch

from anima_core.demo import miniature
from anima_core.families import open_model
from anima_core.families.anima.family import ANIMA
from anima_core.methods.lora.settings import LoraSettings
from anima_core.runtime.devices import pick_device
from anima_core.training.optim.settings import OptimizerSettings
from anima_core.training.settings import OutputSettings, TrainSettings

from ..helpers import HeldModels, train_on

DEPTH = 3


@pytest.fixture
def run(tmp_path, pictures, cache_of, observer, encoder, codec):
    """A short run of the miniature's first blocks, on the device that `auto` picks."""
    cached, whole = cache_of(pictures), open_model(miniature.MODEL)[1]
    base = whole.renamed(lambda key: key if (ANIMA.block_of(key) or 0) < DEPTH else None)

    def run(name="a", family=ANIMA, observer=observer, data=cached, **changes):
        usual = TrainSettings(
            steps=2, lora=LoraSettings(4, 4), optimizer=OptimizerSettings(1e-3), output=OutputSettings(tmp_path, name)
        )
        models = HeldModels(family, base, encoder, copy.deepcopy(codec), pick_device())
        return train_on(data, replace(usual, **changes), models, observer)

    return run


@pytest.fixture
def comfyuis_switches(monkeypatch):
    """As ComfyUI leaves them with --fast (its comfy/model_management.py)."""
    cuda = torch.backends.cuda
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    cuda.matmul.allow_fp16_accumulation = True
    cuda.allow_fp16_bf16_reduction_math_sdp(True)
    yield
    cuda.matmul.allow_fp16_accumulation = False
    cuda.allow_fp16_bf16_reduction_math_sdp(False)
