"""The loss."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ...data.batches import Batch
from ...families.contract import Family
from ...runtime.transfer import send
from ...sampling import flow


def item_losses(
    family: Family[Any],
    model: nn.Module,
    batch: Batch,
    settings: flow.NoiseSettings,
    device: torch.device,
    dtype: torch.dtype,
) -> Tensor:
    """The weighted error of the predicted velocity, for each item, in fp32."""
    latents, noise, sigma = (
        send(tensor, device, torch.float32) for tensor in (batch.latents, batch.noise, batch.sigma)
    )
    condition = family.condition(model, batch.texts, device, dtype)
    if batch.controls:
        condition = family.controlled(model, condition, batch.controls, device, dtype)
    shown = noise if batch.input_noise is None else send(batch.input_noise, device)
    velocity = family.velocity(model, flow.noised(latents, shown, sigma).to(dtype), sigma, condition)
    error = settings.penalties(velocity.float() - flow.target(latents, noise), sigma)
    if batch.loss_weights is not None:
        error = error * send(batch.loss_weights, device)
    return error.flatten(1).mean(1) * settings.loss_weights(sigma)
