"""diffusers with PEFT, which ai-toolkit and OneTrainer run. Its step is spared the LLM adapter."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from diffusers import AutoencoderKLQwenImage, CosmosTransformer3DModel

from .peer_work import Velocity, padded_text_job, sample_job, step_job, vae_job
from .setup import RANK, Job, Setup

_TARGETS = r"transformer_blocks\.\d+\.(attn[12]\.to_(q|k|v|out\.0)|ff\.net\.(0\.proj|2))"


def _dit(setup: Setup) -> Any:
    with torch.device("meta"):
        model = CosmosTransformer3DModel(
            num_attention_heads=16, num_layers=setup.blocks, rope_scale=(1.0, 4.0, 4.0), extra_pos_embed_type=None
        )
    return setup.filled(model)


def _velocity(setup: Setup, model: Any) -> Velocity:
    context = setup.context().to(setup.where, setup.dtype)
    unpadded = context.new_zeros(1, 1, setup.pixels // 8, setup.pixels // 8)
    return lambda x, sigma: model(x, sigma, context, padding_mask=unpadded).sample


@contextmanager
def step(setup: Setup, way: str) -> Iterator[Job]:
    from peft import LoraConfig

    model = _dit(setup).train()
    model.add_adapter(LoraConfig(r=RANK, lora_alpha=RANK, target_modules=_TARGETS))
    for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
        parameter.data = parameter.data.float()
    if way == "checkpointed":
        model.enable_gradient_checkpointing()
    yield step_job(setup, _velocity(setup, model), [model], list(model.transformer_blocks))


@contextmanager
def sample(setup: Setup, way: str) -> Iterator[Job]:
    model = _dit(setup).eval()
    yield sample_job(setup, _velocity(setup, model), _velocity(setup, model), model)


@contextmanager
def encode(setup: Setup, way: str) -> Iterator[Job]:
    vae = setup.filled(AutoencoderKLQwenImage()).eval()
    yield vae_job(setup, lambda x: vae.encode(x).latent_dist.mode(), setup.picture(), vae)


@contextmanager
def decode(setup: Setup, way: str) -> Iterator[Job]:
    vae = setup.filled(AutoencoderKLQwenImage()).eval()
    yield vae_job(setup, lambda x: vae.decode(x).sample, setup.latents(), vae)


@contextmanager
def text(setup: Setup, way: str) -> Iterator[Job]:
    yield padded_text_job(setup)
