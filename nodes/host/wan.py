"""Checks of a stock MODEL and CONDITIONING for Wan's own nodes."""

from __future__ import annotations

from typing import Any

import comfy.model_base

from ...anima_core.base.errors import require
from ...anima_core.families.wan.family import WAN
from .encoders import Conditioning


def require_wan_inputs(model: Any, **conditionings: Conditioning) -> None:
    kind = type(model.model).__name__
    require(isinstance(model.model, comfy.model_base.WAN21), f"This node needs a Wan model, but was given {kind}.")
    dit = model.model.diffusion_model
    for name, (rows, extras) in ((name, entry) for name, entries in conditionings.items() for entry in entries):
        require(rows.shape[-1] == dit.text_dim, f"The {name} conditioning does not come from Wan's text encoder.")
        require(
            getattr(dit, "img_emb", None) is None or extras.keys() >= {"concat_latent_image", "clip_vision_output"},
            "This is an image-to-video model. Give Wan Video Prompt a start_image, a vae and clip_vision.",
        )
        require(
            dit.in_dim > WAN.latent_space.channels or "concat_latent_image" not in extras,
            "This is a text-to-video model, which takes no start image. Disconnect it, or load another model.",
        )
