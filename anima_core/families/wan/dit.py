"""Wan's diffusion transformer. Attribute names are the checkpoint's keys.

It computes in the dtype of its input. The timestep embedding is always in fp32, and in fp16 the residual stream is too.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

from ...runtime.activations.recomputing import recompute
from ...runtime.attention import Attend
from ...runtime.layers import LayerNorm, Linear, RMSNorm
from ...runtime.lora_matmul import linears
from ...runtime.matmul import matmul
from ...sampling.flow import TIMESTEPS
from ..positions import Rotation, rotate, time_features, video_rotation
from ..tokens import EPSILON, PATCH, modulate, patched, stream_dtype, unpatched
from ..wan_vae.network import LATENT_CHANNELS
from .config import HEAD_WIDTH, START_CHANNELS, TIME_WIDTH, WanConfig


def _heads(x: Tensor) -> Tensor:
    return x.unflatten(-1, (-1, HEAD_WIDTH))


def _norm_and_rotate(x: Tensor, norm: nn.Module, by: Rotation | None = None) -> Tensor:
    """Normalise over the whole width, split into heads, and apply RoPE."""
    return rotate(_heads(norm(x)), by, neighbours=True)


def _normed(x: Tensor, norm: nn.Module, dtype: torch.dtype) -> Tensor:
    return norm(x).to(dtype)


def _by_frame(x: Tensor, count: int) -> Tensor:
    """Where each frame has a timestep of its own, make it an item of the batch. `count` is the number of timesteps."""
    return x if len(x) == count else x.reshape(count, -1, x.shape[-1])


def _modulated(x: Tensor, shift: Tensor, scale: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return _by_frame(modulate(_by_frame(x, len(shift)), shift, scale, dtype), len(x))


def _gated_sum(x: Tensor, gate: Tensor, added: Tensor) -> Tensor:
    return _by_frame(torch.addcmul(_by_frame(x, len(gate)), gate, _by_frame(added, len(gate))), len(x))


class Attention(nn.Module):
    def __init__(self, width: int, with_image: bool = False) -> None:
        super().__init__()
        self.q, self.k, self.v, self.o = (Linear(width, width) for _ in range(4))
        self.norm_q = RMSNorm(width, EPSILON)
        self.norm_k = RMSNorm(width, EPSILON)
        self.attend = Attend()
        if with_image:
            self.k_img = Linear(width, width)
            self.v_img = Linear(width, width)
            self.norm_k_img = RMSNorm(width, EPSILON)

    def forward(
        self, x: Tensor, source: Tensor, grid: Rotation | None, mask: Tensor | None = None, image: Tensor | None = None
    ) -> Tensor:
        q, k, v = linears(x, self.q, self.k, self.v) if x is source else (self.q(x), *linears(source, self.k, self.v))
        q, k = recompute(_norm_and_rotate, q, self.norm_q, grid), recompute(_norm_and_rotate, k, self.norm_k, grid)
        mixed = self.attend(q, k, _heads(v), mask)
        if image is not None:
            k = recompute(_norm_and_rotate, self.k_img(image), self.norm_k_img)
            mixed = recompute(torch.add, mixed, self.attend(q, k, _heads(self.v_img(image))))
        return self.o(mixed.flatten(2))


class Block(nn.Module):
    def __init__(self, c: WanConfig) -> None:
        super().__init__()
        self.modulation = nn.Parameter(torch.zeros(1, 6, c.width))
        self.self_attn = Attention(c.width)
        self.norm3 = LayerNorm(c.width, EPSILON)
        self.cross_attn = Attention(c.width, with_image=bool(c.image_width))
        self.ffn = nn.Sequential(Linear(c.width, c.mlp_width), nn.GELU("tanh"), Linear(c.mlp_width, c.width))

    def forward(
        self, x: Tensor, time: Tensor, grid: Rotation, text: Tensor, mask: Tensor | None, image: Tensor | None
    ) -> Tensor:
        parts = (self.modulation.flatten(1).float() + time).to(x.dtype).chunk(6, dim=-1)
        shift, scale, gate = parts[:3]
        h = recompute(_modulated, x, shift, scale, text.dtype)
        x = _gated_sum(x, gate, self.self_attn(h, h, grid))

        x = x + self.cross_attn(recompute(_normed, x, self.norm3, text.dtype), text, None, mask, image)

        shift, scale, gate = parts[3:]
        h = self.ffn[0](recompute(_modulated, x, shift, scale, text.dtype))
        return _gated_sum(x, gate, self.ffn[2](recompute(self.ffn[1], h)))


class Head(nn.Module):
    def __init__(self, width: int, channels: int = LATENT_CHANNELS) -> None:
        super().__init__()
        self.modulation = nn.Parameter(torch.zeros(1, 2, width))
        self.head = Linear(width, PATCH**2 * channels)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        shift, scale = (self.modulation.float() + time).to(x.dtype).chunk(2, dim=1)
        return self.head(_modulated(x, shift, scale))


class PatchEmbedding(nn.Module):
    """Stored as a convolution whose stride is its size, which is a linear layer on patches."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width, channels, 1, PATCH, PATCH))
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, latents: Tensor) -> Tensor:
        return matmul(patched(latents), self.weight.flatten(1)) + self.bias.to(latents.dtype)


class ImageEmbedding(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        layers = LayerNorm(inputs), Linear(inputs, inputs), nn.GELU(), Linear(inputs, width), LayerNorm(width)
        self.proj = nn.Sequential(*layers)

    def forward(self, features: Tensor) -> Tensor:
        return self.proj(features)


class WanDiT(nn.Module):
    def __init__(self, c: WanConfig) -> None:
        super().__init__()
        self.config = c
        self.patch_embedding = PatchEmbedding(c.channels + START_CHANNELS * c.takes_start_image, c.width)
        self.text_embedding = nn.Sequential(Linear(c.text_width, c.width), nn.GELU("tanh"), Linear(c.width, c.width))
        self.time_embedding = nn.Sequential(Linear(TIME_WIDTH, c.width), nn.SiLU(), Linear(c.width, c.width))
        self.time_projection = nn.Sequential(nn.SiLU(), Linear(c.width, 6 * c.width))
        if c.image_width:
            self.img_emb = ImageEmbedding(c.image_width, c.width)
        self.blocks = nn.ModuleList(Block(c) for _ in range(c.depth))
        self.head = Head(c.width, c.channels)

    def forward(
        self, latents: Tensor, sigma: Tensor, text: Tensor, mask: Tensor | None = None, image: Tensor | None = None
    ) -> Tensor:
        """Predict the velocity of latents. `text` is from `text_embedding`, and `image` from `img_emb`.

        `sigma` is `[B]`, or `[B, T]` with one for each frame.
        """
        frames, height, width = latents.shape[2:]
        time = self.time_embedding(time_features(sigma.float() * TIMESTEPS, TIME_WIDTH))
        for_blocks = self.time_projection(time)
        grid = video_rotation((frames, height // PATCH, width // PATCH), HEAD_WIDTH, 10000, latents.device)
        x = self.patch_embedding(latents.to(stream_dtype(latents.dtype)))
        for block in self.blocks:
            x = block(x, for_blocks, grid, text, mask, image)
        return unpatched(self.head(x, time), frames, height, width)
