"""The core's samplers and the LLM adapter, run on any MODEL of their family.

The host makes each prediction, so partial loads, LoRAs, masks and other nodes' patches all keep working.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import comfy.clip_vision
import comfy.model_base
import comfy.model_management
import comfy.sample
import comfy.samplers
import latent_preview
import torch
from torch import Tensor

from ...anima_core.base.callbacks import QUIET
from ...anima_core.base.encoders import Control
from ...anima_core.base.errors import require
from ...anima_core.families.anima.context import HOST_IDS, HOST_WEIGHTS
from ...anima_core.families.anima.family import ANIMA
from ...anima_core.families.padding import CONTEXT_ROWS
from ...anima_core.families.wan.family import WAN
from ...anima_core.families.wan.start_image import FEATURES, LATENTS
from ...anima_core.families.wan_vae.latents import denormalise
from ...anima_core.families.wan_vae.network import LATENT_CHANNELS
from ...anima_core.sampling.euler import Sampler, SampleSettings
from .encoders import Conditioning
from .weights import require_anima

_EMPTY_LATENT_HINTS = ("downscale_ratio_spacial", "downscale_ratio_temporal")
HOST_START, HOST_FEATURES = "concat_latent_image", "clip_vision_output"
_MIN_SIGMA = 1e-4
"""The host gives the denoised latents, and at sigma 0 those say nothing of the velocity."""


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
    denoise: Callable[..., Tensor],
    x: Tensor,
    sigmas: Tensor,
    extra_args: Any,
    callback: Any,
    disable: bool,
    sampler: Sampler,
) -> Tensor:
    """`sampler.solve`, with the signature of the host's samplers."""
    steps = itertools.count()

    def velocity(x: Tensor, sigma: Tensor) -> Tensor:
        comfy.model_management.throw_exception_if_processing_interrupted()
        sigma = sigma.clamp(min=_MIN_SIGMA)
        denoised = denoise(x, sigma, **extra_args)
        callback({"i": next(steps), "x": x, "denoised": denoised, "sigma": sigma[0], "sigma_hat": sigma[0]})
        return (x - denoised) / sigma[0]

    return sampler.solve(velocity, x, sigmas, QUIET)


def _sampled(
    sampler: Sampler,
    model: Any,
    positive: Conditioning,
    negative: Conditioning,
    latent: dict[str, Any],
    settings: SampleSettings,
    on_step: Callable[[int], None] | None = None,
) -> dict[str, Any]:
    hints = {key: latent[key] for key in _EMPTY_LATENT_HINTS if key in latent}
    start = comfy.sample.fix_empty_latent_channels(model, latent["samples"], **hints)
    require(
        start.shape[1] == LATENT_CHANNELS,
        f"This latent has {start.shape[1]} channels, so it comes from another model's VAE. Anima's and Wan's has 16.",
    )
    if settings.denoise > 0:
        sigmas, noise = (
            sampler.sigmas(settings),
            comfy.sample.prepare_noise(start, settings.seed, latent.get("batch_index")),
        )
        start = comfy.sample.sample_custom(
            model,
            noise / sigmas[0] if settings.denoise == 1 else noise,  # the host multiplies it by the first sigma
            settings.cfg,
            comfy.samplers.KSAMPLER(_solve, {"sampler": sampler}),
            sigmas,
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


def sample_video(
    model: Any,
    positive: Conditioning,
    negative: Conditioning,
    latent: dict[str, Any],
    settings: SampleSettings,
    on_step: Callable[[int], None] | None = None,
) -> dict[str, Any]:
    kind = type(model.model).__name__
    require(isinstance(model.model, comfy.model_base.WAN21), f"This node needs a Wan model, but was given {kind}.")
    dit = model.model.diffusion_model
    takes_start = getattr(dit, "img_emb", None) is not None
    for name, (rows, extras) in (*(("positive", one) for one in positive), *(("negative", one) for one in negative)):
        require(rows.shape[-1] == dit.text_dim, f"The {name} conditioning does not come from Wan's text encoder.")
        require(
            not takes_start or extras.keys() >= {HOST_START, HOST_FEATURES},
            "This is an image-to-video model. Give Wan Video Prompt a start_image, a vae and clip_vision.",
        )
        require(
            dit.in_dim > LATENT_CHANNELS or HOST_START not in extras,
            "This is a text-to-video model, which takes no start image. Disconnect it, or load another model.",
        )
    return _sampled(WAN.sampler, model, positive, negative, latent, settings, on_step)


def with_start_image(conditioning: Conditioning, control: Control) -> Conditioning:
    """In the form that the host's own image-to-video node gives it, whose mask is 0 on the frame that is given."""
    raw, features = denormalise(control[LATENTS][None]), comfy.clip_vision.Output()
    mask, features.penultimate_hidden_states = torch.ones_like(raw[:, :1]), control[FEATURES][None].float()
    mask[:, :, 0] = 0
    return [
        [rows, {**extras, HOST_START: raw, "concat_mask": mask, HOST_FEATURES: features}]
        for rows, extras in conditioning
    ]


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
    return _sampled(ANIMA.sampler, model, positive, negative, latent, settings, on_step)
