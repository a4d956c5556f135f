"""Takes one model out of an all-in-one checkpoint, whatever the prefixes of its parts."""

from __future__ import annotations

import re
from typing import NamedTuple

from ..base.errors import require, some_of
from .lazy import Weights
from .scaled import restricted


class Component(NamedTuple):
    """A kind of model that a checkpoint can hold."""

    anchors: tuple[str, ...]
    """Keys that only this kind has. The first that a file has gives the prefix."""
    names: str
    """A pattern for the start of its keys, after the prefix. It tells apart models that share a prefix."""
    usual_prefix: str = ""
    """Its prefix in a file of its own."""

    def prefixes(self, stored: Weights) -> list[str]:
        return next(filter(None, map(stored.prefixes_of, self.anchors)), [])

    def owns(self, key: str, prefix: str) -> bool:
        return bool(re.match(self.names, key.removeprefix(prefix)))


ANIMA_DIT = Component(
    ("x_embedder.proj.1.weight", "t_embedder.1.linear_1.weight"),
    r"(blocks|[xt]_embedder|t_embedding_norm|final_layer|\w*pos_embedder)\.|(.*\.)?llm_adapter\.",
)
WAN_DIT = Component(
    ("head.modulation", "time_projection.1.weight", "condition_embedder.time_proj.weight"),
    r"blocks\.\d+\.(self_attn|cross_attn|norm3|ffn\.\d|modulation)|(head|\w+(?<!token)_embedding|time_projection|img_emb)\.",
)
QWEN3 = Component(
    ("layers.0.self_attn.q_norm.weight",), r"(embed_tokens|layers|norm)\.|(.*\.)?lm_head\.", usual_prefix="model."
)
UMT5 = Component(
    ("encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight", "blocks.0.pos_embedding.embedding.weight"),
    r"(shared|token_embedding|norm|encoder\.(block|final_layer_norm|embed_tokens))\.|(.*\.)?spiece_model$"
    r"|blocks\.\d+\.(attn|norm[12]|pos_embedding|ffn\.\D+\d)\.",
)
CLIP_VISION = Component(
    ("vision_model.embeddings.class_embedding", "embeddings.class_embedding", "visual.cls_embedding"),
    r"(vision_model|embeddings|encoder\.layers|pre_layrnorm|post_layernorm|visual|visual_projection|textual)\.",
)
VAE = Component(
    ("decoder.head.0.gamma", "decoder.norm_out.gamma"),
    r"(en|de)coder\.(conv|down|up|mid|head|norm_out)|(conv[12]|(post_)?quant_conv)\.",
)
DIFFUSION_MODELS = ANIMA_DIT, WAN_DIT
_COMPONENTS = (*DIFFUSION_MODELS, QWEN3, UMT5, CLIP_VISION, VAE)
_SECTIONS = re.compile(r"(first_stage_model|cond_stage_model|conditioner|vae|text_encoder\w*|clip_vision)\.")
"""The sections that hold other models, also ones of a kind that is not listed here."""
_BOOKKEEPING = re.compile(r"(.*\.)?logit_scale$|(model_sampling|edm_vpred)\.|(v_pred|ztsnr)$")
"""What ComfyUI saves beside the models."""
_EMA = re.compile(r"(.*[._])?ema[._]")


def _located(stored: Weights, kinds: tuple[Component, ...]) -> tuple[Component, str] | None:
    found = [(kind, prefix) for kind in kinds for prefix in kind.prefixes(stored)]
    found = [(kind, prefix) for kind, prefix in found if not _EMA.match(prefix)] or found
    places = some_of(prefix or "no prefix" for _, prefix in found)
    require(len(found) < 2, f"{stored.name} holds several models of one kind, under {places}. Use a file with one.")
    return next(iter(found), None)


def component_of(stored: Weights, *kinds: Component) -> Weights:
    """Drop the keys of a file's other models. The rest keep their names, and so do all if it has none of `kinds`.

    A key that no model accounts for stays, so that the loader refuses it, unless it lies outside the wanted model's
    prefix in a file of several models.
    """
    if not (located := _located(stored, kinds)):
        return stored
    kind, prefix = located
    others = [(other, at) for other in _COMPONENTS for at in other.prefixes(stored) if (other, at) != located]
    neighbours = [other for other, at in others if at == prefix]
    sections = tuple(at[: at.index(".", len(prefix)) + 1] for _, at in others if at != prefix and at.startswith(prefix))
    has_others = bool(others) or any(_SECTIONS.match(key) for key in stored.entries if not key.startswith(prefix))
    ema_copies = tuple(at for other, at in others if other is kind and at)

    def is_kept(key: str) -> bool:
        name = key.removeprefix(prefix)
        if key.startswith(ema_copies):
            return False
        if kind.owns(key, prefix):
            return True
        if _BOOKKEEPING.match(key) or _BOOKKEEPING.match(name) or _SECTIONS.match(name) or key.startswith(sections):
            return False
        return not any(other.owns(key, prefix) for other in neighbours) if key.startswith(prefix) else not has_others

    return restricted(stored, set(filter(is_kept, stored.entries)))


def on_its_own(stored: Weights, kind: Component) -> Weights:
    """Take a model out of a file of several, with the prefix that ComfyUI's loader wants of a separate file."""
    part = component_of(stored, kind)
    located = _located(stored, (kind,))
    if not located or len(part.entries) == len(stored.entries):
        return stored
    prefix = located[1]
    return part.renamed(lambda key: kind.usual_prefix + key.removeprefix(prefix) if key.startswith(prefix) else None)
