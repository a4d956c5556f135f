"""From encoded prompts to latents, for any model family."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import require
from ..families.contract import Family
from ..flow import noised
from ..protocols import QUIET, EncodedText, Observer
from ..runtime.memory import free_memory, is_out_of_memory, release_frames
from ..runtime.widening import widened
from ..vae.network import LATENT_CHANNELS, SPACE_FACTOR
from .euler import SampleSettings, Velocity, euler, guided, guided_together

_MARGIN = 1.5


def empty_latents(family: Family[Any], width: int, height: int, count: int = 1) -> Tensor:
    multiple = family.size_multiple
    require(
        min(width, height) > 0 and width % multiple == height % multiple == 0,
        f"Width and height must be positive multiples of {multiple}, not {width}x{height}.",
    )
    return torch.zeros(count, LATENT_CHANNELS, 1, height // SPACE_FACTOR, width // SPACE_FACTOR)


def sampling_memory(
    family: Family[Any], model: nn.Module, shape: Sequence[int], dtype: torch.dtype, together: bool
) -> int:
    """An estimate in bytes beside the weights, for latents of this shape with CFG."""
    tokens = math.prod(shape[2:]) * SPACE_FACTOR**2 // family.size_multiple**2
    working, held = family.sampling_memory(model, tokens, dtype)
    return shape[0] * (working * (2 if together else 1) + 2 * held)


@torch.no_grad()
def generate(
    family: Family[Any],
    model: nn.Module,
    positive: Sequence[EncodedText],
    negative: Sequence[EncodedText],
    latents: Tensor,
    settings: SampleSettings,
    dtype: torch.dtype = torch.float32,
    observer: Observer = QUIET,
    together: bool | None = None,
) -> Tensor:
    """Sample normalised latents, with one text for the whole batch or one for each item.

    `latents` gives the shape, and with a denoise below 1 the picture to start from. `together` says whether the two
    passes of CFG are one batch. None is yes, if that fits.
    """
    device, count, sigmas = next(model.parameters()).device, len(latents), settings.sigmas()
    noise = torch.randn(latents.shape, generator=torch.Generator().manual_seed(settings.seed))
    start = noised(latents.float().cpu(), noise, sigmas[0]).to(device)

    def for_each(texts: Sequence[EncodedText]) -> list[EncodedText]:
        require(len(texts) in (1, count), f"{len(texts)} prompts do not fit a batch of {count}.")
        return list(texts) * (count // len(texts))

    def velocity_for(texts: Sequence[EncodedText]) -> Velocity:
        condition = family.reused(family.condition(model, texts, device, dtype))
        return lambda x, sigma: family.velocity(model, x.to(dtype), sigma, condition).float()

    def solve(together: bool) -> Tensor:
        with widened(device, dtype):
            if together and settings.cfg != 1:
                velocity = guided_together(velocity_for(wanted + unwanted), settings.cfg)
            else:
                velocity = velocity_for(wanted)
                velocity = velocity if settings.cfg == 1 else guided(velocity, velocity_for(unwanted), settings.cfg)
            return euler(velocity, start, sigmas, observer).cpu()

    wanted, unwanted, free = for_each(positive), for_each(negative), free_memory(device)
    fits = free is None or sampling_memory(family, model, latents.shape, dtype, together=True) * _MARGIN < free
    try:
        result = solve(fits if together is None else together)
    except (RuntimeError, MemoryError) as error:
        if not (is_out_of_memory(error) and together is None and fits):
            raise
        release_frames(error)
        result = solve(False)
    require(bool(result.isfinite().all()), "Sampling gave NaN. Check the model and LoRA files, or try bf16 or fp32.")
    return result
