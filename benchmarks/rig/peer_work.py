"""The work around another library's network, which is the same for each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .setup import CAPTION_TOKENS, CAPTIONS, CFG, PADDED_TOKENS, QWEN3, Job, Setup, state_of

Velocity = Callable[[Tensor, Tensor], Tensor]


def _mixed(setup: Setup) -> torch.autocast:
    return torch.autocast(setup.where.type, setup.dtype, enabled=setup.dtype != torch.float32)


def step_job(setup: Setup, velocity: Velocity, modules: Sequence[nn.Module], blocks: Sequence[nn.Module]) -> Job:
    """Autocast, fp32 adapters, clipping and PyTorch's AdamW, as their trainers have it by default."""
    parameters = [parameter for module in modules for parameter in module.parameters()]
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    optimizer, cached = torch.optim.AdamW(trained, 1e-4), setup.latents()

    def backward() -> Tensor:
        latents, sigma = cached.to(setup.where), torch.full([1], 0.5, device=setup.where)
        noise = torch.randn_like(latents)
        with _mixed(setup):
            predicted = velocity(torch.lerp(latents, noise, 0.5).to(setup.dtype), sigma)
        loss = F.mse_loss(predicted.float(), noise - latents)
        loss.backward()
        return loss

    def run() -> float:
        loss = backward()
        nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return Job(run, lambda: [*parameters, *state_of(optimizer)], blocks, backward)


def sample_job(setup: Setup, positive: Velocity, negative: Velocity, model: nn.Module) -> Job:
    @torch.no_grad()
    def run() -> Tensor:
        x = setup.latents().to(setup.where)
        for sigma in torch.linspace(1, 0, setup.sampling_steps + 1, device=setup.where)[:-1, None]:
            with _mixed(setup):
                wanted, unwanted = (velocity(x.to(setup.dtype), sigma).float() for velocity in (positive, negative))
            x = x - torch.lerp(unwanted, wanted, CFG) / setup.sampling_steps
        return x.cpu()

    return Job(run, model.parameters)


def vae_job(setup: Setup, convert: Callable[[Tensor], Tensor], x: Tensor, vae: nn.Module) -> Job:
    return Job(torch.no_grad()(lambda: convert(x.to(setup.where, setup.dtype)).float().cpu()), vae.parameters)


def padded_text_job(setup: Setup) -> Job:
    from transformers import Qwen3Config, Qwen3Model

    sizes: dict[str, Any] = {**QWEN3, "num_hidden_layers": setup.blocks, "use_cache": False}
    with torch.device(setup.where):
        model = setup.filled(Qwen3Model(Qwen3Config(**sizes))).eval()
    ids = torch.randint(QWEN3["vocab_size"], [CAPTIONS, PADDED_TOKENS], device=setup.where)
    mask = (torch.arange(PADDED_TOKENS, device=setup.where) < CAPTION_TOKENS).long().expand_as(ids)
    return Job(torch.no_grad()(lambda: model(ids, attention_mask=mask).last_hidden_state.cpu()), model.parameters)
