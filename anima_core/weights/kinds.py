"""Guesses what a file is, for the message when it is not what was asked for."""

from __future__ import annotations

import re
from collections.abc import Collection

from ..base.errors import some_of

_BY_KEY = (
    (r"lora_(up|down|A|B)\b|lokr_|hada_|\.(diff(_[bm])?|[wb]_norm)$|lora(_linear_layer)?\.up\.", "a LoRA"),
    (r"^weights/", "a run's training state"),
    (r"llm_adapter\.(?=[\s\S]*x_embedder)|x_embedder(?=[\s\S]*llm_adapter\.)", "an Anima diffusion model"),
    (r"x_embedder\.proj\.1\.", "a Cosmos diffusion model, or Anima without its LLM adapter"),
    (r"norm_cross_attn\.", "an LLM adapter on its own"),
    (r"double_blocks\.", "a FLUX diffusion model"),
    (r"input_blocks\.", "a Stable Diffusion checkpoint"),
    (r"patch_embedding\.(?=[\s\S]*text_embedding)", "a Wan diffusion model"),
    (r"decoder\..*gamma$", "a Wan or Qwen-Image VAE"),
    (r"decoder\.conv_in\.", "the VAE of another model, such as Stable Diffusion or FLUX"),
    (r"layers\.0\.self_attn\.q_norm\.", "a Qwen3 text encoder"),
    (r"block\.1\.layer\.0\.SelfAttention\.relative|blocks\.1\.pos_embedding\.", "a UMT5 text encoder"),
    (r"vision_model\.|^visual\.transformer\.", "a CLIP vision encoder"),
    (r"embed_tokens\.|encoder\.block\.|text_model\.", "another model's text encoder"),
)
_BY_START = (
    (b"version https://git-lfs", "a Git LFS pointer, left in place of the real download"),
    (b"<", "a web page, saved in place of the real download"),
    (b"GGUF", "a GGUF file"),
    (b"PK\x03\x04", "a zip archive or a pickled checkpoint"),
    (b"\x80", "a pickled checkpoint"),
    (b"\x89PNG", "an image"),
    (b"\xff\xd8", "an image"),
)


def seems_to_be(keys: Collection[str]) -> str:
    listing = "\n".join(sorted(keys))
    for pattern, kind in _BY_KEY:
        if re.search(pattern, listing, re.MULTILINE):
            return kind
    return f"something else, with keys such as {some_of(keys, 2)}" if keys else "a file with no tensors"


def seems_from_bytes(start: bytes) -> str:
    if not start:
        return "empty"
    return next((kind for magic, kind in _BY_START if start.lstrip().startswith(magic)), "damaged, or another format")
