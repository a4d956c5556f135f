"""Runs a family's sampler on a stock MODEL.

ComfyUI makes each prediction, so partial loads, LoRAs, masks and other nodes' patches all keep working.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import comfy.model_management
from torch import Tensor

from ...anima_core import Family
from ...anima_core.base.callbacks import QUIET
from ...anima_core.base.encoders import Control
from ...anima_core.base.errors import require
from ...anima_core.families import DEFAULT_FAMILY
from ...anima_core.sampling.euler import Sampler, SampleSettings
from . import age
from .encoders import Conditioning

_EMPTY_LATENT_HINTS = ("downscale_ratio_spacial", "downscale_ratio_temporal")
_MIN_SIGMA = 1e-4
"""ComfyUI returns denoised latents, from which the velocity cannot be recovered at sigma 0."""


def _solve(
    denoise: Callable[..., Tensor],
    x: Tensor,
    sigmas: Tensor,
    extra_args: Any,
    callback: Any,
    disable: bool,
    sampler: Sampler,
) -> Tensor:
    """`sampler.solve`, with the signature of ComfyUI's samplers."""
    steps = itertools.count()

    def velocity(x: Tensor, sigma: Tensor) -> Tensor:
        comfy.model_management.throw_exception_if_processing_interrupted()
        sigma = sigma.clamp(min=_MIN_SIGMA)
        denoised = denoise(x, sigma, **extra_args)
        callback({"i": next(steps), "x": x, "denoised": denoised, "sigma": sigma[0], "sigma_hat": sigma[0]})
        return (x - denoised) / sigma[0]

    return sampler.solve(velocity, x, sigmas, QUIET)


def sample(
    model: Any,
    positive: Conditioning,
    negative: Conditioning,
    latent: dict[str, Any],
    settings: SampleSettings,
    family: Family[Any] = DEFAULT_FAMILY,
    has_preview: bool = True,
) -> dict[str, Any]:
    """Sample a LATENT."""
    age.SAMPLING.require()
    import latent_preview

    sampler = family.sampler
    channels = family.latent_space.channels
    hints = {key: latent[key] for key in _EMPTY_LATENT_HINTS if key in latent}
    start = comfy.sample.fix_empty_latent_channels(model, latent["samples"], **hints)
    require(
        start.shape[1] == channels,
        f"This latent has {start.shape[1]} channels, so it comes from another model's VAE. This one's has {channels}.",
    )
    if settings.denoise > 0:
        sigmas = sampler.sigmas(settings)
        noise = comfy.sample.prepare_noise(start, settings.seed, latent.get("batch_index"))
        start = comfy.sample.sample_custom(
            model,
            noise / sigmas[0] if settings.denoise == 1 else noise,  # ComfyUI multiplies it by the first sigma
            settings.cfg,
            comfy.samplers.KSAMPLER(_solve, {"sampler": sampler}),
            sigmas,
            positive,
            negative,
            start,
            noise_mask=latent.get("noise_mask"),
            callback=latent_preview.prepare_callback(model, settings.steps) if has_preview else lambda *step: None,
            seed=settings.seed,
        )
    return {key: value for key, value in latent.items() if key not in hints} | {"samples": start}


def with_control(family: Family[Any], conditioning: Conditioning, control: Control) -> Conditioning:
    """Add a start image or control image to each entry, as the stock nodes would."""
    added = family.control_to_comfyui(control)
    if (features := added.get("clip_vision_output")) is not None:
        age.WAN_MODELS.require()
        output = added["clip_vision_output"] = comfy.clip_vision.Output()
        output.penultimate_hidden_states = features
    return [[rows, extras | added] for rows, extras in conditioning]
