"""The names of Anima's layers, here and in diffusers, and their block numbers in the deeper models."""

from __future__ import annotations

import re

PUBLISHED_DEPTHS = (28, 40, 52)
_INSERTED = {(28, 40): (2, 5, 8, 11, 14, 17, 21, 24, 27, 30, 33, 36), (40, 52): tuple(range(3, 48, 4))}
TEXT_PREFIX = "text_encoders.qwen3_06b.transformer.model."

_SUBLAYERS = {"self_attn": 1, "cross_attn": 2, "mlp": 3}
_DIFFUSERS_IN_BLOCK = {
    **{f"adaln_modulation_{name}.{i}": f"norm{n}.linear_{i}" for name, n in _SUBLAYERS.items() for i in (1, 2)},
    **{
        f"{name}.{ours}": f"attn{_SUBLAYERS[name]}.{theirs}"
        for name in ("self_attn", "cross_attn")
        for ours, theirs in (*((f"{x}_proj", f"to_{x}") for x in "qkv"), ("output_proj", "to_out.0"))
    },
    "mlp.layer1": "ff.net.0.proj",
    "mlp.layer2": "ff.net.2",
}
_DIFFUSERS_OUTSIDE = {
    "x_embedder.proj.1": "patch_embed.proj",
    "final_layer.linear": "proj_out",
    **{f"t_embedder.1.linear_{i}": f"time_embed.t_embedder.linear_{i}" for i in (1, 2)},
    **{f"final_layer.adaln_modulation.{i}": f"norm_out.linear_{i}" for i in (1, 2)},
}
_QWEN3_LAYERS = (*(f"self_attn.{x}_proj" for x in "qkvo"), *(f"mlp.{x}_proj" for x in ("gate", "up", "down")))
_QWEN3_NORMS = ("self_attn.q_norm", "self_attn.k_norm", "input_layernorm", "post_attention_layernorm")


def diffusers_name(path: str) -> str | None:
    if path.startswith("llm_adapter."):
        return path.replace("llm_adapter.", "text_conditioner.", 1)
    if (match := re.fullmatch(r"blocks\.(\d+)\.(.+)", path)) and match[2] in _DIFFUSERS_IN_BLOCK:
        return f"transformer_blocks.{match[1]}.{_DIFFUSERS_IN_BLOCK[match[2]]}"
    return _DIFFUSERS_OUTSIDE.get(path)


def group_of(path: str) -> str:
    parts = path.split(".")
    named = (group for group in ("llm_adapter", *_SUBLAYERS) if group in parts)
    return next(named, "modulation" if "adaln_modulation" in path else "base")


def qwen3_paths(depth: int) -> list[str]:
    in_layers = (f"layers.{index}.{name}" for index in range(depth) for name in (*_QWEN3_LAYERS, *_QWEN3_NORMS))
    return ["embed_tokens", *in_layers, "norm"]


def block_places(made_for: int, depth: int) -> list[int] | None:
    """Map block numbers to a deeper model. It was made by inserting blocks, so equal numbers are different layers."""
    if (made_for, depth) == (28, 52):
        first = block_places(28, 40)
        second = block_places(40, 52)
        return first and second and [second[place] for place in first]
    inserted = _INSERTED.get((made_for, depth))
    return None if inserted is None else [index for index in range(depth) if index not in inserted]
