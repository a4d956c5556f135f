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
_GROUPS = {
    "self_attn": "self_attn",
    "cross_attn": "cross_attn",
    "ffn": "mlp",
    "modulation": "modulation",
    "time_projection": "modulation",
}


def diffusers_name(path: str) -> str | None:
    match = re.fullmatch(r"(blocks\.\d+\.)(.+)", path)
    return match[1] + _DIFFUSERS_IN_BLOCK[match[2]] if match and match[2] in _DIFFUSERS_IN_BLOCK else None


def group_of(path: str) -> str:
    return next((_GROUPS[part] for part in path.split(".") if part in _GROUPS), "base")
