"""Sampling latents from encoded prompts, for any model family."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..base.callbacks import QUIET, Observer
from ..base.encoders import Control, EncodedText
from ..base.errors import require
from ..base.sizes import MAX_AREA
from ..runtime.experts import Experts
from ..runtime.memory import free_memory, is_out_of_memory, release_frames
from ..runtime.upcasting import upcast
from ..sampling.euler import Sampler, SampleSettings, Velocity, guided, guided_together, in_turn
from ..sampling.flow import noised
from ..sampling.unipc import unipc, unipc_sigmas
from .contract import Family

_MARGIN = 1.5
_CONTROL_ERRORS = {
    False: "This model needs a start image or control image, and none was given.",
    True: "This model takes no start image or control image.",
}


def empty_latents(family: Family[Any], width: int, height: int, count: int = 1, frames: int = 1) -> Tensor:
    multiple = family.size_multiple
    space = family.latent_space
    require(
        min(width, height) > 0 and width % multiple == height % multiple == 0,
        f"Width and height must be positive multiples of {multiple}, not {width}x{height}.",
    )
    require(
        width * height <= MAX_AREA, f"{width}x{height} is too large to sample: over {MAX_AREA / 1e6:.0f} megapixels."
    )
    require(frames == 1 or bool(family.frame_rate), f"The {family.name} family makes images, not {frames} frames.")
    near = space.whole_clip(max(frames, 1))
    step = space.time_factor
    require(frames == near, f"A clip has {step}n + 1 frames, such as {near} or {near + step}, not {frames}.")
    return torch.zeros(count, *space.shape(width, height, frames))


def sampling_memory(
    family: Family[Any], model: nn.Module, shape: Sequence[int], dtype: torch.dtype, together: bool
) -> int:
    """Estimate the bytes, without the weights, to sample latents of this shape with CFG."""
    tokens = math.prod(shape[2:]) * family.latent_space.space_factor**2 // family.size_multiple**2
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
    controls: Sequence[Control] = (),
    experts: Experts | None = None,
) -> Tensor:
    """Sample normalised latents, with one text and control for the whole batch or one for each item.

    `latents` gives the shape, and with a denoise below 1 the image to start from. `together` says whether the two
    passes of CFG are one batch. With None, they are if that fits in VRAM.
    """
    device = next(model.parameters()).device
    count = len(latents)
    sampler = Sampler(unipc_sigmas, unipc) if settings.second_order else family.sampler
    sigmas = sampler.sigmas(settings)
    require(
        family.may_take_start_image or bool(controls) == family.takes_control(model), _CONTROL_ERRORS[bool(controls)]
    )
    noise = torch.randn(latents.shape, generator=torch.Generator().manual_seed(settings.seed))
    start = (noise if settings.denoise == 1 else noised(latents.float().cpu(), noise, sigmas[0])).to(device)

    def for_each(texts: Sequence[EncodedText]) -> list[EncodedText]:
        require(len(texts) in (1, count), f"{len(texts)} prompts do not fit a batch of {count}.")
        return list(texts) * (count // len(texts))

    def condition_of(texts: Sequence[EncodedText]) -> Any:
        condition = family.condition(model, texts, device, dtype)
        if controls:
            condition = family.controlled(model, condition, for_each(controls) * (len(texts) // count), device, dtype)
        return family.reused(condition)

    def velocity_for(texts: Sequence[EncodedText]) -> Velocity:
        conditions: dict[bool, Any] = {}

        def velocity(x: Tensor, sigma: Tensor) -> Tensor:
            if (expert := experts is not None and experts.select(float(sigma[0]))) not in conditions:
                conditions[expert] = condition_of(texts)
            return family.velocity(model, x.to(dtype), sigma, conditions[expert]).float()

        return velocity

    def solve(together: bool) -> Tensor:
        plain = velocity_for(wanted)
        if together:
            both = guided_together(velocity_for(wanted + unwanted), settings.cfg)
        else:
            both = guided(plain, velocity_for(unwanted), settings.cfg)
        with upcast(device, dtype):
            return sampler.solve(in_turn(both, settings.guided_steps, plain), start, sigmas, observer).cpu()

    wanted = for_each(positive)
    unwanted = for_each(negative)
    free = free_memory(device)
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
