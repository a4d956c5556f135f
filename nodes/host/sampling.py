"""The core's sampler and the LLM adapter, run on any Anima MODEL.

The host makes each prediction, so partial loads, LoRAs, masks and other nodes' patches all keep working.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import comfy.model_management
import comfy.sample
import comfy.samplers
import latent_preview
from torch import Tensor

from ...anima_core.errors import require
from ...anima_core.families.anima.config import CONTEXT_ROWS
from ...anima_core.sampling.euler import SampleSettings, euler
from ...anima_core.vae.network import LATENT_CHANNELS
from .encoders import HOST_IDS, HOST_WEIGHTS, Conditioning
from .weights import require_anima

_EMPTY_LATENT_HINTS = ("downscale_ratio_spacial", "downscale_ratio_temporal")


def _require_anima_text(conditioning: Conditioning, name: str) -> None:
    require(
        all(HOST_IDS in extras or rows.shape[1] >= CONTEXT_ROWS for rows, extras in conditioning),
        f"The {name} conditioning does not come from Anima's text encoder.",
    )


def adapted(model: Any, conditioning: Conditioning) -> Conditioning:
    """Entries that have already been through the adapter stay as they are."""
    require_anima(model)
    _require_anima_text(conditioning, "given")
    comfy.model_management.load_models_gpu([model])
    device, dtype = model.load_device, model.model.get_dtype_inference()
    result = []
    for rows, extras in conditioning:
        if HOST_IDS in extras:
            rows = model.model.diffusion_model.preprocess_text_embeds(
                rows.to(device, dtype),
                extras[HOST_IDS][None].to(device),
                t5xxl_weights=extras[HOST_WEIGHTS][None, :, None].to(device, dtype),
            ).to(comfy.model_management.intermediate_device())
        result.append([rows, {key: value for key, value in extras.items() if key not in (HOST_IDS, HOST_WEIGHTS)}])
    return result


def _solve(
    denoise: Callable[..., Tensor], x: Tensor, sigmas: Tensor, extra_args: Any, callback: Any, disable: bool
) -> Tensor:
    """`euler`, with the signature of the host's samplers."""
    steps = itertools.count()

    def velocity(x: Tensor, sigma: Tensor) -> Tensor:
        comfy.model_management.throw_exception_if_processing_interrupted()
        denoised = denoise(x, sigma, **extra_args)
        callback({"i": next(steps), "x": x, "denoised": denoised, "sigma": sigma[0], "sigma_hat": sigma[0]})
        return (x - denoised) / sigma[0]

    return euler(velocity, x, sigmas)


def sample(
    model: Any,
    positive: Conditioning,
    negative: Conditioning,
    latent: dict[str, Any],
    settings: SampleSettings,
    on_step: Callable[[int], None] | None = None,
) -> dict[str, Any]:
    """`on_step` hears how many steps are done, in place of the host's own bar and preview."""
    require_anima(model)
    _require_anima_text(positive, "positive")
    _require_anima_text(negative, "negative")
    hints = {key: latent[key] for key in _EMPTY_LATENT_HINTS if key in latent}
    start = comfy.sample.fix_empty_latent_channels(model, latent["samples"], **hints)
    require(
        start.shape[1] == LATENT_CHANNELS,
        f"This latent has {start.shape[1]} channels, so it comes from another model's VAE. Anima's has 16.",
    )
    if settings.denoise > 0:
        start = comfy.sample.sample_custom(
            model,
            comfy.sample.prepare_noise(start, settings.seed, latent.get("batch_index")),
            settings.cfg,
            comfy.samplers.KSAMPLER(_solve),
            settings.sigmas(),
            positive,
            negative,
            start,
            noise_mask=latent.get("noise_mask"),
            callback=(lambda step, *_: on_step(step + 1))
            if on_step
            else latent_preview.prepare_callback(model, settings.steps),
            seed=settings.seed,
        )
    return {key: value for key, value in latent.items() if key not in hints} | {"samples": start}
