"""Anima's diffusion transformer. Attribute names are the checkpoint's keys.

It computes in the dtype of its input. In fp16 the residual stream and the modulation stay in fp32,
because the published weights drive them past fp16's range.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...runtime.activations.recomputing import recompute
from ...runtime.layers import PLAIN, Layers
from ..positions import Rotation, rotation_matrices, time_features, video_rotation
from ..tokens import EPSILON, PATCH, adaptive_norm, modulate, patched, stream_dtype, unpatched
from .attention import Attention
from .config import AnimaConfig
from .llm_adapter import LLMAdapter

Memos = dict[int, list[Tensor]]
"""Each block's cached keys and values for one context. It starts empty, and is valid until the weights change."""


def grid_rotation(frames: int, rows: int, columns: int, head_width: int, device: torch.device) -> Rotation:
    side = 2 * (head_width // 6)
    return video_rotation((frames, rows, columns), head_width, 10000 * 4 ** (side / (side - 2)), device)


def modulation(c: AnimaConfig, parts: int, layers: Layers) -> nn.Module:
    return nn.Sequential(
        nn.Identity(),  # the checkpoint's SiLU, which is applied once for all blocks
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
        return self.layer2(recompute(F.gelu, self.layer1(x)))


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
        grid: Tensor,
        context: Tensor,
        mask: Tensor | None,
        memo: list[Tensor] | None = None,
    ) -> Tensor:
        layers = self.adaln_modulation_self_attn, self.adaln_modulation_cross_attn, self.adaln_modulation_mlp
        shifts, scales, gates = (torch.stack([layer(time) for layer in layers]) + shared).chunk(3, dim=-1)
        shift = shifts.unbind()
        gain = (1 + scales).unbind()
        gate = gates.unbind()

        h = recompute(adaptive_norm, x, shift[0], gain[0], context.dtype)
        x = torch.addcmul(x, gate[0], self.self_attn(h, h, None, grid, grid))

        h = recompute(adaptive_norm, x, shift[1], gain[1], context.dtype)
        x = torch.addcmul(x, gate[1], self.cross_attn(h, context, mask, memo=memo))

        h = recompute(adaptive_norm, x, shift[2], gain[2], context.dtype)
        return torch.addcmul(x, gate[2], self.mlp(h))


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
        """Embed the patches, after appending the all-zero padding-mask channel that the weights expect."""
        return self.proj(patched(F.pad(latents, (0, 0, 0, 0, 0, 0, 0, 1))))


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
        self,
        latents: Tensor,
        sigma: Tensor,
        context: Tensor,
        mask: Tensor | None = None,
        memos: Memos | None = None,
        *control: Tensor,
    ) -> Tensor:
        """Predict the velocity of `[B, C, T, H, W]` latents. `context` is the adapter's output with its padding.

        `control` is for blocks that a ControlNet-LLLite has wrapped.
        """
        frames, height, width = latents.shape[2:]
        rows, columns = height // PATCH, width // PATCH
        stream = stream_dtype(latents.dtype)

        features = time_features(sigma, self.config.width).to(stream)
        time = F.silu(self.t_embedding_norm(features))
        shared = self.t_embedder(features)
        grid = grid_rotation(frames, rows, columns, self.config.head_width, latents.device)
        matrices = rotation_matrices(grid, context.dtype)
        x = self.x_embedder(latents.to(stream))
        for index, block in enumerate(self.blocks):
            memo = None if memos is None else memos.setdefault(index, [])
            x = block(x, time, shared, matrices, context, mask, memo, *control)

        return unpatched(self.final_layer(x, time, shared), frames, height, width)
