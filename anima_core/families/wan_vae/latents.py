"""The two scales of latents: raw, as the VAE and ComfyUI's LATENT hold them, and normalised, as models see them."""

from __future__ import annotations

from torch import Tensor

# fmt: off
MEAN = (-0.7571, -0.7089, -0.9113, 0.1075, -0.1745, 0.9653, -0.1517, 1.5508,
        0.4134, -0.0715, 0.5517, -0.3632, -0.1922, -0.9497, 0.2503, -0.2921)
STD = (2.8184, 1.4541, 2.3275, 2.6558, 1.2196, 1.7708, 2.6052, 2.0743,
       3.2687, 2.1526, 2.8652, 1.5579, 1.6382, 1.1253, 2.8251, 1.9160)
# fmt: on


def _per_channel(values: tuple[float, ...], like: Tensor) -> Tensor:
    return like.new_tensor(values).view(-1, 1, 1, 1)


def normalise(raw: Tensor) -> Tensor:
    return (raw - _per_channel(MEAN, raw)) / _per_channel(STD, raw)


def denormalise(latents: Tensor) -> Tensor:
    return latents * _per_channel(STD, latents) + _per_channel(MEAN, latents)
