"""Our Wan step, through the code that a run uses."""

from __future__ import annotations

from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path

import torch

from anima_core.data.batches import Batch
from anima_core.families import open_model
from anima_core.families.wan.family import WAN
from anima_core.families.wan.text_encoder import HIDDEN
from anima_core.weights.lazy import Weights

from .ours import step_of
from .setup import CAPTION_TOKENS, Job, Setup


@cache
def _frozen(setup: Setup) -> Weights:
    """The ways share them, since on a CPU all stay loaded."""
    return Weights.of(WAN.stored_for(open_model(Path(setup.model))[1], setup.dtype, setup.where).tensors())


def step(setup: Setup, way: str) -> AbstractContextManager[Job]:
    model = WAN.load(_frozen(setup))
    text = {HIDDEN: torch.randn(CAPTION_TOKENS, model.config.text_width)}
    return step_of(
        WAN, model, Batch(setup.latents(), [text], setup.latents(), torch.tensor([0.5]), seeds=(0,)), setup, way
    )
