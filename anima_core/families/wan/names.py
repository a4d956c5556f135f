"""The names of Wan's layers, here and in diffusers."""

from __future__ import annotations

import re

_PROJECTIONS = {"q": "to_q", "k": "to_k", "v": "to_v", "o": "to_out.0", "k_img": "add_k_proj", "v_img": "add_v_proj"}
_DIFFUSERS_IN_BLOCK = {
    **{
        f"{ours}.{projection}": f"{theirs}.{name}"
        for ours, theirs in (("self_attn", "attn1"), ("cross_attn", "attn2"))
        for projection, name in _PROJECTIONS.items()
    },
    "ffn.0": "ffn.net.0.proj",
    "ffn.2": "ffn.net.2",
}
_DIFFUSERS_OUTSIDE = {
    **{
        f"{name}_embedding.{ours}": f"condition_embedder.{name}_embedder.linear_{theirs}"
        for name in ("text", "time")
        for ours, theirs in ((0, 1), (2, 2))
    },
    "time_projection.1": "condition_embedder.time_proj",
    "img_emb.proj.1": "condition_embedder.image_embedder.ff.net.0.proj",
    "img_emb.proj.3": "condition_embedder.image_embedder.ff.net.2",
    "head.head": "proj_out",
}
_GROUPS = {
    "self_attn": "self_attn",
    "cross_attn": "cross_attn",
    "ffn": "mlp",
    "modulation": "modulation",
    "time_projection": "modulation",
}


def diffusers_name(path: str) -> str | None:
    match = re.fullmatch(r"(blocks\.\d+\.)(.+)", path)
    if match and match[2] in _DIFFUSERS_IN_BLOCK:
        return match[1] + _DIFFUSERS_IN_BLOCK[match[2]]
    return _DIFFUSERS_OUTSIDE.get(path)


def group_of(path: str) -> str:
    return next((_GROUPS[part] for part in path.split(".") if part in _GROUPS), "base")
