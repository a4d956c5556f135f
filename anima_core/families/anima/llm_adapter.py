"""The LLM adapter: embedded T5 token ids cross-attend to Qwen3's hidden states, giving the DiT's context."""

from __future__ import annotations

from torch import Tensor, nn

from ...runtime.layers import Layers
from ..positions import angles, rotation, rotation_matrices
from ..tokens import EPSILON
from .attention import Attention
from .config import AdapterConfig

THETA = 10000.0


class AdapterBlock(nn.Module):
    def __init__(self, c: AdapterConfig, layers: Layers) -> None:
        super().__init__()
        self.norm_self_attn = layers.rms_norm(c.width, eps=EPSILON)
        self.self_attn = Attention(c.width, c.width, c.head_width, "o_proj", layers)
        self.norm_cross_attn = layers.rms_norm(c.width, eps=EPSILON)
        self.cross_attn = Attention(c.width, c.source_width, c.head_width, "o_proj", layers)
        self.norm_mlp = layers.rms_norm(c.width, eps=EPSILON)
        self.mlp = nn.Sequential(layers.linear(c.width, c.mlp_width), nn.GELU(), layers.linear(c.mlp_width, c.width))

    def forward(
        self,
        x: Tensor,
        source: Tensor,
        masks: tuple[Tensor | None, Tensor | None],
        x_rotation: Tensor,
        source_rotation: Tensor,
    ) -> Tensor:
        normed = self.norm_self_attn(x)
        x = x + self.self_attn(normed, normed, masks[0], x_rotation, x_rotation)
        x = x + self.cross_attn(self.norm_cross_attn(x), source, masks[1], x_rotation, source_rotation)
        return x + self.mlp(self.norm_mlp(x))


class LLMAdapter(nn.Module):
    def __init__(self, config: AdapterConfig, output_width: int, layers: Layers) -> None:
        super().__init__()
        self.config = config
        self.embed = layers.embedding(config.vocabulary, config.width)
        self.blocks = nn.ModuleList(AdapterBlock(config, layers) for _ in range(config.depth))
        self.out_proj = layers.linear(config.width, output_width)
        self.norm = layers.rms_norm(output_width, eps=EPSILON)

    def forward(
        self, ids: Tensor, source: Tensor, ids_mask: Tensor | None = None, source_mask: Tensor | None = None
    ) -> Tensor:
        """`ids` is `[B, T5 tokens]` and `source` is `[B, Qwen tokens, width]`. Masks are true on real tokens."""
        x_rotation, source_rotation = (
            rotation_matrices(rotation(angles(t.shape[1], self.config.head_width, THETA, t.device)), source.dtype)
            for t in (ids, source)
        )
        x = self.embed(ids).to(source.dtype)
        for block in self.blocks:
            x = block(x, source, (ids_mask, source_mask), x_rotation, source_rotation)
        return self.norm(self.out_proj(x))
