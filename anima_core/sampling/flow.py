"""Rectified flow, shared by training and sampling. Sigma runs from 0 (the image) to 1 (pure noise)."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..base.errors import require, require_choice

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
class NoiseSettings:
    """Which noise levels training visits, and how an error at each counts. Names and defaults are sd-scripts'."""

    timestep_sampling: str = "sigmoid"
    sigmoid_scale: float = 1.0
    discrete_flow_shift: float = 1.0
    weighting_scheme: str = "uniform"
    logit_mean: float = 0.0
    logit_std: float = 1.0
    mode_scale: float = 1.29
    min_timestep: float = 0
    max_timestep: float = TIMESTEPS
    ip_noise_gamma: float = 0.0
    """Input perturbation: further noise of this size, which the target does not know of."""
    ip_noise_gamma_random_strength: bool = False
    loss_type: str = "l2"
    huber_schedule: str = "snr"
    huber_c: float = 0.1
    huber_scale: float = 1.0

    def __post_init__(self) -> None:
        require_choice("timestep_sampling", self.timestep_sampling, TIMESTEP_SAMPLINGS)
        require_choice("weighting_scheme", self.weighting_scheme, WEIGHTING_SCHEMES)
        require_choice("loss_type", self.loss_type, LOSS_TYPES)
        require_choice("huber_schedule", self.huber_schedule, HUBER_SCHEDULES)
        widths = ("huber_c", "huber_scale") if self._is_huber else ()
        for name in ("sigmoid_scale", "discrete_flow_shift", "logit_std", *widths):
            require(getattr(self, name) > 0, f"{name} must be above 0, not {getattr(self, name)}.")
        require(self.ip_noise_gamma >= 0, f"ip_noise_gamma must be 0 or more, not {self.ip_noise_gamma}.")
        require(
            0 <= self.min_timestep < self.max_timestep <= TIMESTEPS,
            f"min_timestep must be below max_timestep, and both from 0 to {TIMESTEPS}, "
            f"not {self.min_timestep:g} and {self.max_timestep:g}.",
        )

    @property
    def _is_huber(self) -> bool:
        return self.loss_type in ("huber", "smooth_l1")

    def draw_sigmas(self, count: int, tokens: int, generator: torch.Generator) -> Tensor:
        """`tokens` is the number of patches in one image.

        A timestep range cuts the density off. Where next to nothing of it is left, the range is sampled evenly.
        """
        low, high = self.min_timestep / TIMESTEPS, self.max_timestep / TIMESTEPS
        if (low, high) == (0, 1):
            return self._draw(count, tokens, generator)
        tries = self._draw(count * _TRIES_IN_RANGE, tokens, generator)
        even = low + (high - low) * torch.rand(count, generator=generator)
        return torch.cat([tries[(tries >= low) & (tries <= high)], even])[:count]

    def perturbed(self, noise: Tensor, generator: torch.Generator) -> Tensor:
        share = torch.rand((), generator=generator) if self.ip_noise_gamma_random_strength else 1
        return noise + self.ip_noise_gamma * share * torch.randn(noise.shape, generator=generator)

    def penalties(self, error: Tensor, sigma: Tensor) -> Tensor:
        """The loss of each value. The Huber losses are the smooth ones that sd-scripts calls so."""
        if not self._is_huber:
            return error.square() if self.loss_type == "l2" else error.abs()
        sigma = sigma.view(-1, *[1] * (error.ndim - 1))
        if self.huber_schedule == "snr":
            width = self.huber_c + (1 - self.huber_c) * (1 - sigma) ** 2
        else:
            width = self.huber_scale * torch.pow(
                self.huber_c, sigma if self.huber_schedule == "exponential" else sigma**0
            )
        beyond = 2 * error.square() / ((error.square() + width**2).sqrt() + width)
        return beyond * width if self.loss_type == "huber" else beyond

    def _draw(self, count: int, tokens: int, generator: torch.Generator) -> Tensor:
        uniform, normal = torch.rand(count, generator=generator), torch.randn(count, generator=generator)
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
        """The settings that were changed from their defaults, but that these choices never read."""
        by_density = self.timestep_sampling == "sigma"
        read = {
            "sigmoid_scale": self.timestep_sampling in ("sigmoid", "shift", "flux_shift"),
            "discrete_flow_shift": self.timestep_sampling in ("shift", "sigma"),
            "weighting_scheme": by_density or self.weighting_scheme not in ("logit_normal", "mode"),
            "logit_mean": by_density and self.weighting_scheme == "logit_normal",
            "logit_std": by_density and self.weighting_scheme == "logit_normal",
            "mode_scale": by_density and self.weighting_scheme == "mode",
            "ip_noise_gamma_random_strength": self.ip_noise_gamma > 0,
            "huber_schedule": self._is_huber,
            "huber_c": self._is_huber,
            "huber_scale": self._is_huber and self.huber_schedule != "snr",
        }
        return [name for name, used in read.items() if not used and getattr(self, name) != getattr(NoiseSettings, name)]
