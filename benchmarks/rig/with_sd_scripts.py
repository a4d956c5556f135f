"""sd-scripts' own network, LoRA and VAE, from a checkout that is on the path."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from library.anima_models import Anima
from library.qwen_image_autoencoder_kl import AutoencoderKLQwenImage
from networks.lora_anima import create_network

from .peer_work import Velocity, padded_text_job, sample_job, step_job, vae_job
from .setup import CAPTION_TOKENS, PADDED_TOKENS, THIN, Job, Setup


def _dit(setup: Setup) -> Any:
    grid = {"max_img_h": 512, "max_img_w": 512, "max_frames": 128, "patch_spatial": 2, "patch_temporal": 1}
    sizes = {"in_channels": 16, "out_channels": 16, "model_channels": 2048, "num_blocks": setup.blocks}
    if setup.is_thin:
        sizes |= {"model_channels": THIN, "num_heads": 1, "crossattn_emb_channels": THIN, "adaln_lora_dim": 2}
    rope = {"pos_emb_cls": "rope3d", "rope_enable_fps_modulation": False}
    with torch.device(setup.where):
        model = Anima(**grid, **sizes, **rope, use_adaln_lora=True, use_llm_adapter=True)
    del model.llm_adapter.blocks[setup.adapter_blocks :]
    return setup.filled(model)


def _velocity(setup: Setup, model: Any, with_adapter: bool, with_input_gradients: bool = False) -> Velocity:
    context = setup.context().to(setup.where, setup.dtype)
    inputs = {"padding_mask": context.new_zeros(1, 1, setup.pixels // 8, setup.pixels // 8)}
    if with_adapter:
        mask = (torch.arange(PADDED_TOKENS, device=setup.where) < CAPTION_TOKENS).long()[None]
        inputs |= {"target_input_ids": mask * 5, "target_attention_mask": mask, "source_attention_mask": mask}

    def velocity(x: torch.Tensor, sigma: torch.Tensor) -> torch.Tensor:
        x, text = (tensor.detach().requires_grad_(with_input_gradients) for tensor in (x, context))
        return model(x, sigma, text, **inputs)

    return velocity


@contextmanager
def step(setup: Setup, way: str) -> Iterator[Job]:
    """With checkpointing, its trainer asks for the gradients of the latents and the text too."""
    model, is_checkpointed = _dit(setup).train(), way == "checkpointed"
    network = create_network(1.0, setup.rank, setup.rank, None, [], model)
    network.apply_to([], model, False, True)
    network.to(setup.where).train().requires_grad_()
    if is_checkpointed:
        model.enable_gradient_checkpointing()
    yield step_job(
        setup, _velocity(setup, model, not setup.is_thin, is_checkpointed), [model, network], list(model.blocks)
    )


@contextmanager
def sample(setup: Setup, way: str) -> Iterator[Job]:
    model = _dit(setup).eval()
    yield sample_job(setup, _velocity(setup, model, False), _velocity(setup, model, False), model)


@contextmanager
def encode(setup: Setup, way: str) -> Iterator[Job]:
    vae = setup.filled(AutoencoderKLQwenImage()).eval()
    yield vae_job(setup, vae.encode_pixels_to_latents, setup.picture(), vae)


@contextmanager
def decode(setup: Setup, way: str) -> Iterator[Job]:
    vae = setup.filled(AutoencoderKLQwenImage()).eval()
    yield vae_job(setup, vae.decode_to_pixels, setup.latents(), vae)


@contextmanager
def text(setup: Setup, way: str) -> Iterator[Job]:
    yield padded_text_job(setup)
