"""The flow-matching loss."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...data.batches import Batch
from ...pipeline.denoiser import Denoiser
from ...runtime.transfer import send
from ...sampling import flow
from .base import Objective


@dataclass(frozen=True)
class FlowLoss(Objective):
    """The error of the predicted velocity, weighted by the loss mask and the timestep."""

    settings: flow.NoiseSettings = field(default_factory=flow.NoiseSettings)

    def losses(self, denoiser: Denoiser, batch: Batch) -> Tensor:
        device = denoiser.device
        if denoiser.experts:
            denoiser.experts.select(float(batch.sigma[0]))
        latents, noise, sigma = (send(t, device, torch.float32) for t in (batch.latents, batch.noise, batch.sigma))
        condition = denoiser.condition(batch.texts, batch.controls, batch.strength)
        input_noise = noise if batch.input_noise is None else send(batch.input_noise, device)
        velocity = denoiser.velocity(flow.noised(latents, input_noise, sigma), sigma, condition, batch.strength)
        error = self.settings.penalties(velocity - flow.target(latents, noise), sigma)
        if batch.loss_weights is not None:
            error = error * send(batch.loss_weights, device)
        return error.flatten(1).mean(1) * self.settings.loss_weights(sigma)
