"""The `Family` of Anima."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ...base.callbacks import Observer
from ...base.encoders import Control, EncodedText, TextEncoder, Tokenize
from ...base.errors import require
from ...weights.all_in_one import ANIMA_DIT, component_of
from ...weights.lazy import Weights
from ...weights.metadata import DEPTH_KEY
from ..contract import CONTROL_NET, TEXT_ENCODER, Family
from ..layer_paths import layer_paths
from ..model_card import ModelCard
from ..padding import CONTEXT_ROWS, Context
from ..profile import Profile
from ..token_limit import TokenLimit
from . import names
from .config import T5_VOCABULARY, AnimaConfig
from .context import (
    HIDDEN,
    HOST_IDS,
    HOST_WEIGHTS,
    IDS,
    ROWS,
    WEIGHTS,
    ControlledContext,
    ReusedContext,
    adapt,
    context_of,
    token_limits,
)
from .dit import AnimaDiT
from .names import PUBLISHED_DEPTHS
from .profile import PROFILE, WORDING
from .text_encoder import Qwen3Encoder, encoded_again
from .toy_profile import TOY_PROFILE

_ANCHOR = "x_embedder.proj.1.weight"
_ADAPTER = "llm_adapter."
_LICENSE = "https://huggingface.co/circlestone-labs/Anima/blob/main/LICENSE.md"
_COSMOS_LICENSE = "https://www.nvidia.com/en-us/agreements/enterprise-software/nvidia-open-model-license/"
_TARGET = re.compile(r"blocks\.\d+\.(self_attn|cross_attn|mlp)\.")


def _adapter_weights(stored: Weights) -> Weights:
    """Take the LLM adapter from a file of its own, or from another full checkpoint."""
    prefix = stored.prefix_of("blocks.0.norm_cross_attn.weight")
    if prefix is None:
        stored.refuse("an LLM adapter")
    return stored.renamed(lambda key: _ADAPTER + key.removeprefix(prefix) if key.startswith(prefix) else None)


class Anima(Family[AnimaDiT]):
    name = "anima"
    size_multiple = 16
    checkpoint_prefix = "net."
    checkpoint_metadata: ClassVar[Mapping[str, str]] = {
        "ss_base_model_version": "anima",
        "modelspec.architecture": "anima-preview",
        "modelspec.implementation": "https://huggingface.co/circlestone-labs/Anima",
    }
    adapter_metadata: ClassVar[Mapping[str, str]] = {
        **checkpoint_metadata,
        "ss_network_module": "networks.lora_anima",
        "modelspec.architecture": "anima-preview/lora",
    }
    text_prefix = names.TEXT_PREFIX
    run_file_keys: ClassVar[Mapping[str, str]] = {}
    has_sd_scripts_cache = True
    download_command = "anima download models"
    comfyui_tokenizers = frozenset({"qwen3_06b", "t5xxl"})
    lllite_layers: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "self_attn_q_pre": ("self_attn.q_proj",),
        "self_attn_kv_pre": ("self_attn.k_proj", "self_attn.v_proj"),
        "cross_attn_q_pre": ("cross_attn.q_proj",),
        "mlp_fc1_pre": ("mlp.layer1",),
    }
    model_card = ModelCard(
        "Anima",
        "circlestone-labs/Anima",
        "circlestone-labs-non-commercial-license",
        _LICENSE,
        f"Anima is under the [CircleStone Labs Non-Commercial License]({_LICENSE}). This LoRA is a derivative of it, "
        "so it is for non-commercial use only, under the same terms. Anima is built on NVIDIA Cosmos, to which the "
        f"[NVIDIA Open Model License]({_COSMOS_LICENSE}) applies.",
        clip_type="stable_diffusion",
        license_file="LICENSE.md",
        derivative_notice="This LoRA modifies the CircleStone Model Anima. Any rights to use the model and this LoRA "
        "are granted to you directly by CircleStone Labs LLC, under its licence in LICENSE.md, whose disclaimers and "
        "limits of liability apply to this LoRA too. CircleStone Labs LLC has neither made nor endorsed it.",
    )
    prompts = WORDING

    def recognises(self, stored: Weights) -> bool:
        return any(stored.prefix_of(key) is not None for key in ANIMA_DIT.anchors)

    def own_weights(self, stored: Weights, extra: Weights | None = None) -> Weights:
        stored = component_of(stored, ANIMA_DIT)
        prefix = stored.prefix_of(_ANCHOR) or stored.prefix_of("t_embedding_norm.weight") or ""

        def own_name(key: str) -> str | None:
            name = key[key.index(_ADAPTER) :] if _ADAPTER in key else key.removeprefix(prefix)
            replaced = extra is not None and name.startswith(_ADAPTER)
            return None if replaced or "pos_embedder." in name else name

        weights = stored.renamed(own_name)
        if extra is not None:
            return replace(weights.joined(_adapter_weights(extra)), name=f"{stored.name} with {extra.name}")
        require(
            any(key.startswith(_ADAPTER) for key in weights.entries),
            f"{stored.name} has no LLM adapter, so it is a Cosmos model or needs its separate adapter file.",
        )
        return weights

    def build(self, weights: Weights) -> AnimaDiT:
        return AnimaDiT(AnimaConfig.of(weights))

    def load_text_encoder(
        self, path: Path, device: torch.device, tokenizers: Mapping[str, Path | None], observer: Observer
    ) -> Qwen3Encoder:
        return Qwen3Encoder.load(path, device, tokenizers, observer=observer)

    def quantized_text_encoder(
        self, encoder: TextEncoder, kind: str, device: torch.device, observer: Observer
    ) -> Qwen3Encoder:
        assert isinstance(encoder, Qwen3Encoder)
        return encoder.quantized(kind, device, observer)

    def text_from_comfyui(self, rows: Tensor, extras: Mapping[str, Any]) -> EncodedText:
        return {HIDDEN: rows, IDS: extras[HOST_IDS], WEIGHTS: extras[HOST_WEIGHTS]}

    def token_limits(self, counts: Mapping[str, int]) -> list[TokenLimit]:
        return token_limits(counts)

    def condition(
        self, model: AnimaDiT, texts: Sequence[EncodedText], device: torch.device, dtype: torch.dtype
    ) -> Context:
        if qwen3 := getattr(model, TEXT_ENCODER, None):
            texts = encoded_again(qwen3, texts, device)
        return context_of(model.llm_adapter, texts, device, dtype)

    def text_parts(self, model: AnimaDiT) -> Sequence[nn.Module]:
        return [model.llm_adapter, *filter(None, [getattr(model, TEXT_ENCODER, None)])]

    def trainable_text_encoder(self, encoder: TextEncoder) -> tuple[nn.Module, Tokenize]:
        assert isinstance(encoder, Qwen3Encoder)
        return encoder.trainable()

    def takes_control(self, model: AnimaDiT) -> bool:
        return hasattr(model, CONTROL_NET)

    def controlled(
        self, model: AnimaDiT, condition: Context, controls: Sequence[Control], device: torch.device, dtype: torch.dtype
    ) -> ControlledContext:
        return ControlledContext(condition, model.get_submodule(CONTROL_NET)(controls, device))

    def prepare_text(self, model: AnimaDiT, text: EncodedText, device: torch.device, dtype: torch.dtype) -> EncodedText:
        return {ROWS: adapt(model.llm_adapter, [text], device, dtype)[0]}

    def reused(self, condition: Context | ControlledContext) -> Context | ControlledContext:
        if isinstance(condition, ControlledContext):
            return condition._replace(context=ReusedContext(*condition.context))
        return ReusedContext(*condition)

    def velocity(self, model: AnimaDiT, noisy: Tensor, sigma: Tensor, condition: Any) -> Tensor:
        context, *control = condition if isinstance(condition, ControlledContext) else (condition,)
        memos = context.memos if isinstance(context, ReusedContext) else None
        return model(noisy, sigma, context.rows, context.mask, memos, *control)

    def sampling_memory(self, model: AnimaDiT, tokens: int, dtype: torch.dtype) -> tuple[int, int]:
        c = model.config
        stream = 4 if dtype == torch.float16 else dtype.itemsize
        at_the_mlp = tokens * ((2 * c.mlp_width + c.width) * dtype.itemsize + 2 * c.width * stream)
        return at_the_mlp, CONTEXT_ROWS * (2 * c.depth * c.width + c.context_width) * dtype.itemsize

    def blocks(self, model: AnimaDiT) -> Sequence[nn.Module]:
        return list(model.blocks)

    def default_targets(self, model: AnimaDiT) -> list[str]:
        return [path for path, layer in model.named_modules() if isinstance(layer, nn.Linear) and _TARGET.match(path)]

    def profile(self, model: AnimaDiT | None = None) -> Profile:
        """Only the toy model has a vocabulary of its own. That spells Anima's tags as letters, like a trigger."""
        is_toy = model is not None and model.config.adapter.vocabulary != T5_VOCABULARY
        return TOY_PROFILE if is_toy else PROFILE

    def group_of(self, path: str) -> str:
        return names.group_of(path)

    def layer_paths(self, depth: int) -> list[str]:
        return layer_paths(AnimaDiT, AnimaConfig(depth=1), depth)

    def text_paths(self, depth: int) -> list[str]:
        return names.qwen3_paths(depth)

    def other_names(self, path: str) -> list[str]:
        return [name] if (name := names.diffusers_name(path)) else []

    def block_places(self, made_for: int, depth: int) -> list[int] | None:
        return names.block_places(made_for, depth)

    def adapted_text_encoder(self, encoder: TextEncoder, change: Callable[[Weights], Weights]) -> Qwen3Encoder:
        assert isinstance(encoder, Qwen3Encoder)
        return encoder.changed(change)

    def adapter_depth(self, paths: Sequence[str], metadata: Mapping[str, str], depth: int) -> int:
        """Read the depth from our metadata, or assume the shallowest published model that has the adapter's blocks."""
        reach = 1 + max((block for path in paths if (block := self.block_of(path)) is not None), default=-1)
        if not reach:
            return depth
        if re.fullmatch(r"[0-9]{1,3}", stated := metadata.get(DEPTH_KEY, "")):
            return int(stated)
        return min((known for known in (*PUBLISHED_DEPTHS, depth) if known >= reach), default=reach)

    def require_adapter_depth(self, paths: Sequence[str], metadata: Mapping[str, str], depth: int, name: str) -> None:
        made_for = self.adapter_depth(paths, metadata, depth)
        remedy = "Remap it, or use" if self.block_places(made_for, depth) else "Use"
        require(
            made_for == depth,
            f"{name} is for a model of {made_for} blocks, and this one has {depth}, so it would land on the wrong "
            f"layers. {remedy} it with the model that it was trained on.",
        )


ANIMA = Anima()
