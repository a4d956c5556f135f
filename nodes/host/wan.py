"""Checks of a stock MODEL and CONDITIONING for Wan's own nodes."""

from __future__ import annotations

from typing import Any

import comfy

from ...anima_core.base.errors import require
from ...anima_core.families.wan.family import WAN, WAN_5B, Wan
from . import age
from .encoders import Conditioning

_NO_START = {
    WAN.name: "This is a text-to-video model, which takes no start image. Disconnect it, or load another model.",
    WAN_5B.name: "TI2V-5B gets its start image with the latent, from the stock Wan22ImageToVideoLatent.",
}


def checked_wan_family(model: Any, **conditionings: Conditioning) -> Wan:
    """Check that the conditionings fit the model, and return its family."""
    age.WAN_MODELS.require()
    kind = type(model.model).__name__
    require(isinstance(model.model, comfy.model_base.WAN21), f"This node needs a Wan model, but was given {kind}.")
    dit = model.model.diffusion_model
    family = WAN_5B if dit.out_dim == WAN_5B.latent_space.channels else WAN
    for name, (rows, extras) in ((name, entry) for name, entries in conditionings.items() for entry in entries):
        require(rows.shape[-1] == dit.text_dim, f"The {name} conditioning does not come from Wan's text encoder.")
        require(
            getattr(dit, "img_emb", None) is None or extras.keys() >= {"concat_latent_image", "clip_vision_output"},
            "This is an image-to-video model. Give Wan Video Prompt a start_image, a vae and clip_vision.",
        )
        require(
            "concat_latent_image" in extras or dit.in_dim == dit.out_dim,
            "This is an image-to-video model. Give Wan Video Prompt a start_image and a vae.",
        )
        require(dit.in_dim > dit.out_dim or "concat_latent_image" not in extras, _NO_START[family.name])
    return family
