"""Loading the VAE from a file with Wan's key names or with diffusers'."""

from __future__ import annotations

import re
from typing import TypeVar

import torch

from ...base.callbacks import QUIET, Observer
from ...base.errors import require
from ...runtime.precision import compute_dtype
from ...weights.all_in_one import VAE, component_of
from ...weights.lazy import Weights
from ...weights.scaled import unpacked
from ..latent_space import LatentSpace
from .codec import WanCodec
from .network import LATENT_CHANNELS, SPACE_FACTOR, TIME_FACTOR, WanVAE

Vae = TypeVar("Vae", bound=torch.nn.Module)
_FROM_DIFFUSERS = (
    (r"(resnets\.\d|down_blocks\.\d+)\.norm1\.", r"\1.residual.0."),
    (r"(resnets\.\d|down_blocks\.\d+)\.conv1\.", r"\1.residual.2."),
    (r"(resnets\.\d|down_blocks\.\d+)\.norm2\.", r"\1.residual.3."),
    (r"(resnets\.\d|down_blocks\.\d+)\.conv2\.", r"\1.residual.6."),
    (r"\.conv_shortcut\.", ".shortcut."),
    (r"^quant_conv\.", "conv1."),
    (r"^post_quant_conv\.", "conv2."),
    (r"\.conv_in\.", ".conv1."),
    (r"\.norm_out\.", ".head.0."),
    (r"\.conv_out\.", ".head.2."),
    (r"\.mid_block\.resnets\.0\.", ".middle.0."),
    (r"\.mid_block\.attentions\.0\.", ".middle.1."),
    (r"\.mid_block\.resnets\.1\.", ".middle.2."),
    (r"\.down_blocks\.", ".downsamples."),
    (r"\.upsamplers\.0\.", ".resnets.3."),
)


def _wan_name(key: str) -> str:
    for pattern, replacement in _FROM_DIFFUSERS:
        key = re.sub(pattern, replacement, key)
    return re.sub(r"\.up_blocks\.(\d)\.resnets\.(\d)\.", lambda m: f".upsamples.{4 * int(m[1]) + int(m[2])}.", key)


def vae_dtype(device: torch.device) -> torch.dtype:
    """Choose bf16 where it is fast, and otherwise fp32."""
    return torch.bfloat16 if compute_dtype("auto", device) == torch.bfloat16 else torch.float32


def vae_weights(stored: Weights, wanted_channels: int) -> Weights:
    """Give a file's VAE the module's names, and refuse that of the other latent space."""
    stored = component_of(stored, VAE)
    prefix = next(iter(VAE.prefixes(stored)), None)
    if prefix is None:
        stored.refuse("a Wan 2.1 or Qwen-Image VAE" if wanted_channels == LATENT_CHANNELS else "Wan 2.2's VAE")
    weights = unpacked(stored).renamed(lambda key: _wan_name(key.removeprefix(prefix)))
    channels = weights.shape("conv2.weight", 5)[0]
    other = "Wan 2.1's VAE" if channels == LATENT_CHANNELS else "Wan 2.2's VAE, which only TI2V-5B uses"
    require(
        channels == wanted_channels,
        f"{stored.name} has {channels} latent channels, not {wanted_channels}: it seems to be {other}.",
    )
    return weights


def filled(vae: Vae, weights: Weights, device: torch.device | str, dtype: torch.dtype, observer: Observer) -> Vae:
    weights.require_fit(vae)
    weights.cast(dtype).fill(vae, device, observer)
    return vae


def load_vae(
    stored: Weights, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32, observer: Observer = QUIET
) -> WanVAE:
    weights = vae_weights(stored, LATENT_CHANNELS)
    with torch.device("meta"):
        vae = WanVAE(weights.shape("encoder.conv1.weight", 5)[0])
    return filled(vae, weights, device, dtype, observer)


WAN_VAE = LatentSpace(LATENT_CHANNELS, SPACE_FACTOR, TIME_FACTOR, load_vae, WanCodec, vae_dtype)
