"""Deciding whether compiling will repay its time, for a run that leaves that open."""

from __future__ import annotations

from dataclasses import replace

from ...data.batches import Batch
from ...pipeline.denoiser import Denoiser
from ...runtime.devices import backend_of
from ..settings import TrainSettings

_LEAST_WORK = 1000 * 4096 * 1.9e9
"""Steps times tokens times block weights, for 1,000 images of 1024 px in the 28-block Anima."""


def with_compile_decided(settings: TrainSettings, denoiser: Denoiser, largest: Batch, steps: int) -> TrainSettings:
    """Set `memory.compile`. It depends on no timing and on all the run's `steps`, so a resumed run decides alike."""
    if settings.memory.compile is not None:
        return settings
    family, count, _, frames, height, width = denoiser.family, *largest.latents.shape
    tokens = count * frames * height * width * (family.latent_space.space_factor / family.size_multiple) ** 2
    weights = sum(parameter.numel() for block in family.blocks(denoiser.model) for parameter in block.parameters())
    is_long = steps * settings.accumulation * tokens * weights >= _LEAST_WORK
    # A fused backward pass cannot be repeated without the compiler, if that turns out not to work.
    pays = is_long and not settings.memory.fused_backward and backend_of(denoiser.device).has_triton()
    return replace(settings, memory=replace(settings.memory, compile=pays))
