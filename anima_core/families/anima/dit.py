"""Anima's diffusion transformer. Attribute names are the checkpoint's keys.

It computes in the type of its input. In fp16 the residual stream and the modulation stay in fp32,
because the published weights drive them past fp16's range.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...runtime.layers import PLAIN, Layers
from ...runtime.replay import cheap
from .attention import Attention, Rotation, angles, rotation
from .config import EPSILON, PATCH, AnimaConfig
from .llm_adapter import LLMAdapter

Memos = dict[int, list[Tensor]]
"""Each block's keys and values of one context. It starts empty, and holds for as long as the weights do."""


def time_features(sigma: Tensor, width: int) -> Tensor:
    frequencies = torch.pow(10000, torch.arange(width // 2, device=sigma.device, dtype=torch.float32) / -(width // 2))
    turns = sigma.float().view(-1, 1, 1) * frequencies
    return torch.cat([turns.cos(), turns.sin()], dim=-1)


def grid_rotation(frames: int, rows: int, columns: int, head_width: int, device: torch.device) -> Rotation:
    side = 2 * (head_width // 6)
    theta = 10000 * 4 ** (side / (side - 2))
    axes = (
        angles(frames, head_width - 2 * side, 10000, device)[:, None, None],
        angles(rows, side, theta, device)[None, :, None],
        angles(columns, side, theta, device)[None, None, :],
    )
    return rotation(torch.cat([axis.expand(frames, rows, columns, -1) for axis in axes], dim=-1).flatten(0, 2))


def modulate(x: Tensor, shift: Tensor, scale: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    if len(x) == 1:  # the norm can do it all in one pass
        return F.layer_norm(x, x.shape[-1:], 1 + scale.flatten(), shift.flatten(), EPSILON).to(dtype or x.dtype)
    return torch.addcmul(shift, F.layer_norm(x, x.shape[-1:], eps=EPSILON), 1 + scale).to(dtype or x.dtype)


def modulation(c: AnimaConfig, parts: int, layers: Layers) -> nn.Module:
    return nn.Sequential(
        nn.SiLU(),
        layers.linear(c.width, c.modulation_rank, bias=False),
        layers.linear(c.modulation_rank, parts * c.width, bias=False),
    )


class TimeEmbedding(nn.Module):
    def __init__(self, width: int, layers: Layers) -> None:
        super().__init__()
        self.linear_1 = layers.linear(width, width, bias=False)
        self.linear_2 = layers.linear(width, 3 * width, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        return self.linear_2(F.silu(self.linear_1(features)))


class MLP(nn.Module):
    def __init__(self, c: AnimaConfig, layers: Layers) -> None:
        super().__init__()
        self.layer1 = layers.linear(c.width, c.mlp_width, bias=False)
        self.layer2 = layers.linear(c.mlp_width, c.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.layer2(cheap(F.gelu, self.layer1(x)))


class Block(nn.Module):
    def __init__(self, c: AnimaConfig, layers: Layers) -> None:
        super().__init__()
        self.self_attn = Attention(c.width, c.width, c.head_width, "output_proj", layers)
        self.cross_attn = Attention(c.width, c.context_width, c.head_width, "output_proj", layers)
        self.mlp = MLP(c, layers)
        self.adaln_modulation_self_attn = modulation(c, 3, layers)
        self.adaln_modulation_cross_attn = modulation(c, 3, layers)
        self.adaln_modulation_mlp = modulation(c, 3, layers)

    def forward(
        self,
        x: Tensor,
        time: Tensor,
        shared: Tensor,
        grid: Rotation,
        context: Tensor,
        mask: Tensor | None,
        memo: list[Tensor] | None = None,
    ) -> Tensor:
        shift, scale, gate = (self.adaln_modulation_self_attn(time) + shared).chunk(3, dim=-1)
        h = cheap(modulate, x, shift, scale, context.dtype)
        x = torch.addcmul(x, gate, self.self_attn(h, h, None, grid, grid))

        shift, scale, gate = (self.adaln_modulation_cross_attn(time) + shared).chunk(3, dim=-1)
        h = cheap(modulate, x, shift, scale, context.dtype)
        x = torch.addcmul(x, gate, self.cross_attn(h, context, mask, memo=memo))

        shift, scale, gate = (self.adaln_modulation_mlp(time) + shared).chunk(3, dim=-1)
        h = cheap(modulate, x, shift, scale, context.dtype)
        return torch.addcmul(x, gate, self.mlp(h))


class FinalLayer(nn.Module):
    def __init__(self, c: AnimaConfig, layers: Layers) -> None:
        super().__init__()
        self.adaln_modulation = modulation(c, 2, layers)
        self.linear = layers.linear(c.width, PATCH**2 * c.channels, bias=False)

    def forward(self, x: Tensor, time: Tensor, shared: Tensor) -> Tensor:
        shift, scale = (self.adaln_modulation(time) + shared[..., : 2 * x.shape[-1]]).chunk(2, dim=-1)
        return self.linear(modulate(x, shift, scale))


class PatchEmbedding(nn.Module):
    def __init__(self, c: AnimaConfig, layers: Layers) -> None:
        super().__init__()
        self.proj = nn.Sequential(nn.Identity(), layers.linear(PATCH**2 * (c.channels + 1), c.width, bias=False))

    def forward(self, latents: Tensor) -> Tensor:
        """Append an all-zero channel, and flatten each patch in the order (channel, row, column)."""
        x = F.pad(latents, (0, 0, 0, 0, 0, 0, 0, 1)).unflatten(4, (-1, PATCH)).unflatten(3, (-1, PATCH))
        return self.proj(x.permute(0, 2, 3, 5, 1, 4, 6).flatten(4).flatten(1, 3))


class AnimaDiT(nn.Module):
    def __init__(self, config: AnimaConfig, layers: Layers = PLAIN) -> None:
        super().__init__()
        self.config = config
        self.llm_adapter = LLMAdapter(config.adapter, config.context_width, layers)
        self.x_embedder = PatchEmbedding(config, layers)
        self.t_embedder = nn.Sequential(nn.Identity(), TimeEmbedding(config.width, layers))
        self.t_embedding_norm = layers.rms_norm(config.width, eps=EPSILON)
        self.blocks = nn.ModuleList(Block(config, layers) for _ in range(config.depth))
        self.final_layer = FinalLayer(config, layers)

    def forward(
        self, latents: Tensor, sigma: Tensor, context: Tensor, mask: Tensor | None = None, memos: Memos | None = None
    ) -> Tensor:
        """The velocity of `[B, C, T, H, W]` latents. `context` is the adapter's output with its padding."""
        batch, _, frames, height, width = latents.shape
        rows, columns = height // PATCH, width // PATCH
        stream = torch.float32 if latents.dtype == torch.float16 else latents.dtype

        features = time_features(sigma, self.config.width).to(stream)
        time, shared = self.t_embedding_norm(features), self.t_embedder(features)
        grid = grid_rotation(frames, rows, columns, self.config.head_width, latents.device)
        x = self.x_embedder(latents.to(stream))
        for index, block in enumerate(self.blocks):
            x = block(x, time, shared, grid, context, mask, None if memos is None else memos.setdefault(index, []))

        # Unlike the input, an output patch is ordered (row, column, channel).
        patches = self.final_layer(x, time, shared).view(batch, frames, rows, columns, PATCH, PATCH, -1)
        return patches.permute(0, 6, 1, 2, 4, 3, 5).reshape(batch, -1, frames, height, width)
