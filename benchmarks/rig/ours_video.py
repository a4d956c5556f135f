"""Our Wan step, through the code that a run uses."""

from __future__ import annotations

from contextlib import AbstractContextManager
from pathlib import Path

import torch

from anima_core.data.batches import Batch
from anima_core.families import open_model
from anima_core.families.wan.text_encoder import HIDDEN

from .ours import step_of
from .setup import CAPTION_TOKENS, Job, Setup


def step(setup: Setup, way: str) -> AbstractContextManager[Job]:
    family, weights = open_model(Path(setup.model))
    model = family.load_quantized(family.stored_for(weights, setup.dtype, setup.where), "off")
    text = {HIDDEN: torch.randn(CAPTION_TOKENS, model.config.text_width)}
    return step_of(
        family, model, Batch(setup.latents(), [text], setup.latents(), torch.tensor([0.5]), seeds=(0,)), setup, way
    )
