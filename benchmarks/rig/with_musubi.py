"""musubi-tuner's own Wan network and LoRA, from a checkout whose `src` is on the path."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import torch

from .peer_work import step_job
from .setup import CAPTION_TOKENS, RANK, Job, Setup

with mock.patch.object(torch.cuda, "current_device", lambda: 0):  # importing it asks for a GPU
    from musubi_tuner.networks.lora_wan import create_arch_network
    from musubi_tuner.wan.configs import WAN_CONFIGS
    from musubi_tuner.wan.modules.model import load_wan_model


@contextmanager
def step(setup: Setup, way: str) -> Iterator[Job]:
    """With checkpointing, its trainer asks for the gradients of the latents and the text too."""
    model = load_wan_model(WAN_CONFIGS["t2v-1.3B"], setup.where, setup.model, "torch", False, setup.where, setup.dtype)
    network, is_checkpointed = create_arch_network(1.0, RANK, RANK, None, None, model), way == "checkpointed"
    model.requires_grad_(False).train(is_checkpointed)
    if setup.where.type == "cpu":  # only a GPU's autocast upcasts these for it
        for part in (model.time_embedding, model.time_projection, *(block.norm3 for block in model.blocks)):
            part.float()
    network.apply_to(None, model, False, True)
    network.to(setup.where).train().requires_grad_()
    if is_checkpointed:
        model.enable_gradient_checkpointing()
    caption = torch.randn(CAPTION_TOKENS, model.text_dim, device=setup.where)

    def velocity(x: torch.Tensor, sigma: torch.Tensor) -> torch.Tensor:
        x, text = (tensor.float().detach().requires_grad_(is_checkpointed) for tensor in (x, caption))
        return torch.stack(model(x, t=1000 * sigma, context=[text], seq_len=setup.tokens))

    yield step_job(setup, velocity, [model, network], list(model.blocks))
