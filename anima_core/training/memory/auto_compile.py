"""Deciding whether compiling will repay its time, for a run that leaves that open."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ...base.callbacks import ignore
from ...base.messages import joined, say
from ...data.batches import Batch
from ...families.contract import Family
from ...pipeline.denoiser import Denoiser
from ...runtime.compiling import missing_on_windows
from ...runtime.devices import backend_of
from ..settings import TrainSettings

_LEAST_WORK = 1000 * 4096 * 1.9e9
"""Steps times tokens times block weights, for 1,000 images of 1024 px in the 28-block Anima."""


def tokens_in(batch: Batch, family: Family[Any]) -> int:
    return batch.latents[:, 0].numel() * family.latent_space.space_factor**2 // family.size_multiple**2


def with_compile_decided(
    settings: TrainSettings, denoiser: Denoiser, largest: Batch, steps: int, note: Callable[[str], None] = ignore
) -> TrainSettings:
    """Set `memory.compile`. It depends on no timing and on all the run's `steps`, so a resumed run decides alike."""
    family = denoiser.family
    compiles = settings.memory.compile
    if compiles is None:
        weights = sum(one.numel() for block in family.blocks(denoiser.model) for one in block.parameters())
        is_long = steps * settings.accumulation * tokens_in(largest, family) * weights >= _LEAST_WORK
        # A fused backward pass cannot be repeated without the compiler, if that turns out not to work.
        compiles = is_long and not settings.memory.fused_backward and backend_of(denoiser.device).has_triton()
    if compiles and (missing := missing_on_windows()):
        note(
            say(
                "The run is not compiled, which would make it faster. On Windows that also needs {names}.",
                names=joined(say(" and "), missing),
            )
        )
        compiles = False
    return replace(settings, memory=replace(settings.memory, compile=compiles))
