"""Checks of a stock MODEL and CONDITIONING for Anima's own nodes, its LLM adapter, and its tokenizers."""

from __future__ import annotations

from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import comfy.model_management

from ...anima_core.base.errors import require
from ...anima_core.families.anima.context import HOST_IDS, HOST_WEIGHTS
from ...anima_core.families.anima.tokenizers import Tokenizers, find_tokenizers
from ...anima_core.families.padding import CONTEXT_ROWS
from . import age
from .encoders import Conditioning
from .paths import tokenizer_folders
from .weights import require_anima

_QWEN3_VOCABULARY = 151_936


def require_anima_inputs(model: Any, **conditionings: Conditioning) -> None:
    require_anima(model)
    for name, conditioning in conditionings.items():
        require(
            all(HOST_IDS in extras or rows.shape[1] >= CONTEXT_ROWS for rows, extras in conditioning),
            f"The {name} conditioning does not come from Anima's text encoder.",
        )


@cache
def _tokenizers() -> Tokenizers:
    return find_tokenizers(Path(__file__), {}, _QWEN3_VOCABULARY, tokenizer_folders(), {})


@lru_cache(maxsize=50_000)
def count_tokens(caption: str) -> int:
    """Count with whichever of Anima's two tokenizers gives more. They ship with ComfyUI, so no model is needed."""
    tokens = _tokenizers()(caption, literal=True)
    return max(len(tokens.qwen3), len(tokens.t5))


def adapted(model: Any, conditioning: Conditioning) -> Conditioning:
    """Run the LLM adapter. Entries that have already been through it stay as they are."""
    age.LLM_ADAPTER.require()
    require_anima_inputs(model, given=conditioning)
    comfy.model_management.load_models_gpu([model])
    device = model.load_device
    dtype = model.model.get_dtype_inference()
    result = []
    for rows, extras in conditioning:
        if HOST_IDS in extras:
            rows = model.model.diffusion_model.preprocess_text_embeds(
                rows.to(device, dtype),
                extras[HOST_IDS][None].to(device),
                t5xxl_weights=extras[HOST_WEIGHTS][None, :, None].to(device, dtype),
            ).to(comfy.model_management.intermediate_device())
        result.append([rows, {key: value for key, value in extras.items() if key not in (HOST_IDS, HOST_WEIGHTS)}])
    return result
