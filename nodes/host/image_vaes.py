"""ComfyUI's own SD, SDXL and FLUX VAEs, for writing sd-scripts' latent files of those models."""

from __future__ import annotations

from contextlib import suppress
from functools import cached_property
from typing import Any

import comfy
from torch import Tensor

from ...anima_core.base.errors import AnimaError, require
from ...anima_core.base.hashing import key_of
from ...anima_core.interop.sd_scripts.files import FLUX, SD, SDXL
from ...anima_core.weights.tensor_file import open_weights
from . import age
from .encoders import vae_of
from .weights import patched_weights, source_files

_CHECKPOINTS = {"conditioner.embedders.": SDXL, "cond_stage_model.": SD, "joint_blocks.": "SD3"}


def is_image_vae(vae: Any) -> bool:
    return getattr(vae, "latent_dim", None) == 2 and vae.downscale_ratio == 8 and vae.latent_channels in (4, 16)


def is_family_vae(vae: Any) -> bool:
    """Whether a model family trains in this VAE's latent space."""
    with suppress(AnimaError):
        return bool(vae_of(vae))
    return False


def _origin(vae: Any) -> str | None:
    """Guess a VAE's model from its file, since SD's and SDXL's have the same layers, as have FLUX's and SD3's."""
    for path in source_files(vae.patcher)[:1]:
        with suppress(AnimaError):
            keys = open_weights(path).entries
            if model := next((m for mark, m in _CHECKPOINTS.items() if any(mark in key for key in keys)), None):
                return model
        marks = {"xl": SDXL, "sd3": "SD3", "ft-mse": SD, "ft-ema": SD, "kl-f8": SD}
        return next((model for mark, model in marks.items() if mark in path.name.lower()), None)
    return None


class StockImageCodec:
    """Gives latents as sd-scripts stores them: scaled and shifted for FLUX, and as they are for SD and SDXL."""

    def __init__(self, vae: Any, model: str | None) -> None:
        age.IMAGE_VAES.require()
        origin = _origin(vae)
        require(origin != "SD3", "This is SD3's VAE. sd-scripts' files can be written for SD, SDXL, FLUX and Anima.")
        if vae.latent_channels == 16:
            require(model is None, f"This is FLUX's VAE, not that of {model}. Set sd_scripts_cache to write.")
            model = FLUX
        elif model is None:
            require(
                origin in (SD, SDXL),
                "This VAE could be SD's or SDXL's. Set sd_scripts_cache to write_sd or write_sdxl.",
            )
        self.vae = vae
        self.model = str(model or origin)
        self._format = comfy.latent_formats.Flux() if self.model == FLUX else comfy.latent_formats.LatentFormat()

    @cached_property
    def identity(self) -> str:
        return key_of("stock-image-vae", patched_weights(self.vae.patcher, "", "The connected VAE").digest())

    def encode(self, pixels: Tensor) -> Tensor:
        raw = self.vae.encode((pixels[:, :, 0].movedim(1, -1) + 1) / 2).float().cpu()
        return self._format.process_in(raw).unsqueeze(2)

    def decode(self, latents: Tensor) -> Tensor:
        images = self.vae.decode(self._format.process_out(latents[:, :, 0])).float().cpu()
        return images.movedim(-1, 1).unsqueeze(2) * 2 - 1
