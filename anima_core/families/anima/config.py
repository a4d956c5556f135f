"""An Anima network's sizes. The defaults are the published 2B model's."""

from __future__ import annotations

from dataclasses import dataclass, field

from ...base.errors import require
from ...weights.lazy import Weights
from ..tokens import PATCH

T5_VOCABULARY = 32128


@dataclass(frozen=True)
class AdapterConfig:
    vocabulary: int = T5_VOCABULARY
    source_width: int = 1024
    width: int = 1024
    head_width: int = 64
    mlp_width: int = 4096
    depth: int = 6


@dataclass(frozen=True)
class AnimaConfig:
    channels: int = 16
    width: int = 2048
    head_width: int = 128
    mlp_width: int = 8192
    modulation_rank: int = 256
    context_width: int = 1024
    depth: int = 28
    adapter: AdapterConfig = field(default_factory=AdapterConfig)

    @classmethod
    def of(cls, weights: Weights) -> AnimaConfig:
        """Read every size from the shapes of weights that have the module's own names."""
        shape = weights.shape
        vocabulary, adapter_width = shape("llm_adapter.embed.weight")
        config = cls(
            channels=shape("final_layer.linear.weight")[0] // PATCH**2,
            width=shape("x_embedder.proj.1.weight")[0],
            head_width=shape("blocks.0.self_attn.q_norm.weight", 1)[0],
            mlp_width=shape("blocks.0.mlp.layer1.weight")[0],
            modulation_rank=shape("final_layer.adaln_modulation.1.weight")[0],
            context_width=shape("blocks.0.cross_attn.k_proj.weight")[1],
            depth=weights.depth("blocks."),
            adapter=AdapterConfig(
                vocabulary=vocabulary,
                source_width=shape("llm_adapter.blocks.0.cross_attn.k_proj.weight")[1],
                width=adapter_width,
                head_width=shape("llm_adapter.blocks.0.self_attn.q_norm.weight", 1)[0],
                mlp_width=shape("llm_adapter.blocks.0.mlp.0.weight")[0],
                depth=weights.depth("llm_adapter.blocks."),
            ),
        )
        whole_heads = config.width % config.head_width == 0 and adapter_width % config.adapter.head_width == 0
        require(whole_heads, f"{weights.name} has a width that is not a whole number of attention heads.")
        return config
