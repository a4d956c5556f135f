"""Rectified flow, shared by training and sampling. Sigma runs from 0 (the image) to 1 (pure noise)."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..base.errors import require
from ..base.settings import Settings, Widget, setting

TIMESTEP_SAMPLINGS = ("sigmoid", "uniform", "shift", "flux_shift", "sigma")
WEIGHTING_SCHEMES = ("uniform", "sigma_sqrt", "cosmap", "logit_normal", "mode", "none")
LOSS_TYPES = ("l2", "l1", "huber", "smooth_l1")
HUBER_SCHEDULES = ("snr", "constant", "exponential")
TIMESTEPS = 1000
_TRIES_IN_RANGE = 4096
_MIN_WEIGHTED_SIGMA = 1e-3  # bounds sigma ** -2


def shifted(u: Tensor, shift: float) -> Tensor:
    return shift * u / (1 + (shift - 1) * u)


def noised(latents: Tensor, noise: Tensor, sigma: Tensor) -> Tensor:
    sigma = sigma.view(-1, *[1] * (latents.ndim - 1))
    return (1 - sigma) * latents + sigma * noise


def target(latents: Tensor, noise: Tensor) -> Tensor:
    return noise - latents


@dataclass(frozen=True)
class NoiseSettings(Settings):
    """Which noise levels are trained, and how the loss is computed. Names and defaults are sd-scripts'."""

    timestep_sampling: str = setting("sigmoid", choices=TIMESTEP_SAMPLINGS)
    """`sigmoid` favours medium noise, and `uniform` favours none. `shift` moves `sigmoid` towards high noise by
    `discrete_flow_shift`, and `flux_shift` does so by image size. `sigma` follows `weighting_scheme`."""
    sigmoid_scale: float = setting(1.0, gt=0, widget=Widget(max=10))
    """For `sigmoid`, `shift` and `flux_shift`. Above 1, more timesteps lie near both ends."""
    discrete_flow_shift: float = setting(1.0, gt=0, widget=Widget(max=100))
    """For `shift` and `sigma`. Above 1 favours high noise."""
    weighting_scheme: str = setting("uniform", choices=WEIGHTING_SCHEMES, widget=Widget(choices=WEIGHTING_SCHEMES[:-1]))
    """`sigma_sqrt` and `cosmap` weight the loss. `logit_normal` and `mode` set the distribution of `sigma` sampling."""
    logit_mean: float = setting(0.0, widget=Widget(min=-10, max=10))
    """For `logit_normal`. Above 0 favours low noise."""
    logit_std: float = setting(1.0, gt=0, widget=Widget(max=10))
    """For `logit_normal`: its standard deviation."""
    mode_scale: float = setting(1.29, widget=Widget(min=-1, max=1.75))
    """For `mode`: how strongly it favours medium noise."""
    min_timestep: float = setting(0, ge=0, lt=TIMESTEPS, widget=Widget(type=int))
    """The lowest timestep that is trained. Low noise teaches detail."""
    max_timestep: float = setting(TIMESTEPS, gt=0, le=TIMESTEPS, widget=Widget(type=int))
    """The highest timestep that is trained. High noise teaches composition."""
    ip_noise_gamma: float = setting(0.0, ge=0, widget=Widget(max=10))
    """Input perturbation: adds this much extra noise to the model's input, but not to the target. Try 0.1."""
    ip_noise_gamma_random_strength: bool = False
    """Give each image a random fraction of the input perturbation."""
    loss_type: str = setting("l2", choices=LOSS_TYPES)
    """`huber` and `smooth_l1` act like `l2` on small errors, and like `l1` on large ones."""
    huber_schedule: str = setting("snr", choices=HUBER_SCHEDULES)
    """With `snr` and `exponential`, the Huber threshold falls from 1 on a clean image to `huber_c` on pure noise."""
    huber_c: float = setting(0.1, gt=0, widget=Widget(max=10, step=0.001))
    """The Huber threshold: the error above which `huber` and `smooth_l1` act like `l1`."""
    huber_scale: float = setting(1.0, gt=0, widget=Widget(max=100))
    """Multiplies the Huber threshold, except with the `snr` schedule."""
    smaller_at_high_noise: bool = False
    """At high noise, train an image's smaller copy from `extra_resolutions`: down to 7/8 of its side above a sigma of
    0.5, and to 3/4 from 0.65 to 0.95. For 1024, add 896 and 768."""

    def __post_init__(self) -> None:
        self._check(unbounded=() if self._is_huber else ("huber_c", "huber_scale"))
        require(
            self.min_timestep < self.max_timestep,
            f"min_timestep must be below max_timestep, but they are {self.min_timestep:g} and {self.max_timestep:g}.",
        )

    @property
    def _is_huber(self) -> bool:
        return self.loss_type in ("huber", "smooth_l1")

    def draw_sigmas(self, count: int, tokens: int, generator: torch.Generator) -> Tensor:
        """Sample `count` noise levels. `tokens` is the number of patches in one image.

        Samples outside the timestep range are rejected. If almost all are, the range is sampled uniformly.
        """
        low, high = self.min_timestep / TIMESTEPS, self.max_timestep / TIMESTEPS
        if (low, high) == (0, 1):
            return self._draw(count, tokens, generator)
        tries = self._draw(count * _TRIES_IN_RANGE, tokens, generator)
        uniform = low + (high - low) * torch.rand(count, generator=generator)
        return torch.cat([tries[(tries >= low) & (tries <= high)], uniform])[:count]

    def least_scale(self, sigma: float) -> float:
        """The share of an image's side that this noise level needs."""
        if not self.smaller_at_high_noise or sigma <= 0.5:
            return 1
        return 0.75 if 0.65 <= sigma <= 0.95 else 0.875

    def perturbed(self, noise: Tensor, generator: torch.Generator) -> Tensor:
        fraction = torch.rand((), generator=generator) if self.ip_noise_gamma_random_strength else 1
        return noise + self.ip_noise_gamma * fraction * torch.randn(noise.shape, generator=generator)

    def penalties(self, error: Tensor, sigma: Tensor) -> Tensor:
        """Compute the elementwise loss. As in sd-scripts, `huber` and `smooth_l1` are pseudo-Huber losses."""
        if not self._is_huber:
            return error.square() if self.loss_type == "l2" else error.abs()
        sigma = sigma.view(-1, *[1] * (error.ndim - 1))
        if self.huber_schedule == "snr":
            width = self.huber_c + (1 - self.huber_c) * (1 - sigma) ** 2
        else:
            width = self.huber_scale * torch.pow(
                self.huber_c, sigma if self.huber_schedule == "exponential" else sigma**0
            )
        smooth_l1 = 2 * error.square() / ((error.square() + width**2).sqrt() + width)
        return smooth_l1 * width if self.loss_type == "huber" else smooth_l1

    def _draw(self, count: int, tokens: int, generator: torch.Generator) -> Tensor:
        uniform = torch.rand(count, generator=generator)
        normal = torch.randn(count, generator=generator)
        if self.timestep_sampling == "uniform":
            return uniform
        if self.timestep_sampling == "sigma":
            u = uniform
            if self.weighting_scheme == "logit_normal":
                u = torch.sigmoid(self.logit_mean + self.logit_std * normal)
            elif self.weighting_scheme == "mode":
                u = 1 - u - self.mode_scale * (torch.cos(math.pi * u / 2) ** 2 - 1 + u)
            return shifted((1 - u).clamp(0, 1), self.discrete_flow_shift)
        mu = 0.5 + (1.15 - 0.5) * (tokens - 256) / (4096 - 256)
        shift = {"sigmoid": 1.0, "shift": self.discrete_flow_shift, "flux_shift": math.exp(mu)}[self.timestep_sampling]
        return shifted(torch.sigmoid(self.sigmoid_scale * normal), shift)

    def loss_weights(self, sigma: Tensor) -> Tensor:
        if self.weighting_scheme == "sigma_sqrt":
            return sigma.clamp(min=_MIN_WEIGHTED_SIGMA) ** -2
        if self.weighting_scheme == "cosmap":
            return 2 / (math.pi * (1 - 2 * sigma + 2 * sigma**2))
        return torch.ones_like(sigma)

    def idle_settings(self) -> list[str]:
        """List the settings that differ from their defaults, but have no effect with the other settings."""
        is_sigma = self.timestep_sampling == "sigma"
        read = {
            "sigmoid_scale": self.timestep_sampling in ("sigmoid", "shift", "flux_shift"),
            "discrete_flow_shift": self.timestep_sampling in ("shift", "sigma"),
            "weighting_scheme": is_sigma or self.weighting_scheme not in ("logit_normal", "mode"),
            "logit_mean": is_sigma and self.weighting_scheme == "logit_normal",
            "logit_std": is_sigma and self.weighting_scheme == "logit_normal",
            "mode_scale": is_sigma and self.weighting_scheme == "mode",
            "ip_noise_gamma_random_strength": self.ip_noise_gamma > 0,
            "huber_schedule": self._is_huber,
            "huber_c": self._is_huber,
            "huber_scale": self._is_huber and self.huber_schedule != "snr",
        }
        return [name for name, used in read.items() if not used and getattr(self, name) != getattr(NoiseSettings, name)]
