"""From encoded prompts to latents, for any model family."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import require
from ..families.contract import Family
from ..flow import noised
from ..protocols import QUIET, EncodedText, Observer
from ..vae.network import LATENT_CHANNELS, SPACE_FACTOR
from .euler import SampleSettings, Velocity, euler, guided


def empty_latents(family: Family[Any], width: int, height: int, count: int = 1) -> Tensor:
    multiple = family.size_multiple
    require(
        min(width, height) > 0 and width % multiple == height % multiple == 0,
        f"Width and height must be positive multiples of {multiple}, not {width}x{height}.",
    )
    return torch.zeros(count, LATENT_CHANNELS, 1, height // SPACE_FACTOR, width // SPACE_FACTOR)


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
) -> Tensor:
    """Sample normalised latents, with one text for the whole batch or one for each item.

    `latents` gives the shape, and with a denoise below 1 the picture to start from.
    """
    device = next(model.parameters()).device

    def velocity_for(texts: Sequence[EncodedText]) -> Velocity:
        require(len(texts) in (1, len(latents)), f"{len(texts)} prompts do not fit a batch of {len(latents)}.")
        condition = family.condition(model, list(texts) * (len(latents) // len(texts)), device, dtype)
        return lambda x, sigma: family.velocity(model, x.to(dtype), sigma, condition).float()

    sigmas = settings.sigmas()
    noise = torch.randn(latents.shape, generator=torch.Generator().manual_seed(settings.seed))
    velocity = guided(velocity_for(positive), velocity_for(negative), settings.cfg)
    result = euler(velocity, noised(latents.float().cpu(), noise, sigmas[0]).to(device), sigmas, observer).cpu()
    require(bool(result.isfinite().all()), "Sampling gave NaN. Check the model and LoRA files, or try bf16 or fp32.")
    return result
