"""The FLOPs that each task cannot do without. A floor is that over the measured matmul rate."""

from __future__ import annotations

import torch
from torch.utils.flop_counter import FlopCounterMode

from anima_core.families.anima.config import AnimaConfig
from anima_core.families.wan_vae.network import WanVAE, run

from .setup import CAPTION_TOKENS, CAPTIONS, QWEN3, RANK, Setup

_C = AnimaConfig()
_KEYS = CAPTION_TOKENS + 1
"""All the padding is one key."""
_ON_TOKENS = [(_C.width, _C.width)] * 6 + [(_C.width, _C.mlp_width)] * 2
_ON_TEXT = [(_C.context_width, _C.width)] * 2


def _block(setup: Setup) -> tuple[int, int, int]:
    """A forward pass's FLOPs in the layers on the tokens, in those on the text, and in attention."""
    on_tokens, on_text = (2 * sum(rows * columns for rows, columns in layers) for layers in (_ON_TOKENS, _ON_TEXT))
    return on_tokens * setup.tokens, on_text * _KEYS, 4 * setup.tokens * (setup.tokens + _KEYS) * _C.width


def _step(setup: Setup) -> float:
    """A frozen layer's backward pass is one product, an adapter's two, and attention's 2.5 times its forward one."""
    on_tokens, on_text, attention = _block(setup)
    adapters = 2 * RANK * (setup.tokens * sum(map(sum, _ON_TOKENS)) + _KEYS * sum(map(sum, _ON_TEXT)))
    needs_no_gradient = 3 * 2 * setup.tokens * _C.width**2  # the first block's input to its attention
    return setup.blocks * (2 * on_tokens + on_text + 3.5 * attention + 3 * adapters) - needs_no_gradient


def _vae(setup: Setup, task: str) -> float:
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        vae = WanVAE(96)
        x, parts = (
            (setup.picture(), vae.encoding_layers()) if task == "encode" else (setup.latents(), vae.decoding_layers())
        )
        run([layer for part in parts for layer in part], x, None)
    return counter.get_total_flops()


def flops(setup: Setup, task: str) -> float:
    if task == "step":
        return _step(setup)
    if task == "sample":
        on_tokens, on_text, attention = _block(setup)
        return 2 * setup.blocks * (setup.sampling_steps * (on_tokens + attention) + on_text)
    if task == "text":
        heads = 2 * (QWEN3["num_attention_heads"] + QWEN3["num_key_value_heads"]) * QWEN3["head_dim"]
        weights = QWEN3["hidden_size"] * (heads + 3 * QWEN3["intermediate_size"])
        return 2 * weights * CAPTION_TOKENS * CAPTIONS * setup.blocks
    return _vae(setup, task)
