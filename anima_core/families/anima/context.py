"""Turning encoded texts into the DiT's cross-attention context: the LLM adapter's output, with its padding."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...base.encoders import EncodedText
from ...base.errors import require
from ...runtime.transfer import send
from ..padding import CONTEXT_ROWS, Context, batch_context, within
from ..token_limit import TokenLimit
from .config import AdapterConfig
from .llm_adapter import LLMAdapter

HIDDEN, IDS, WEIGHTS = "qwen_hidden", "t5_ids", "t5_weights"
"""The keys of an `EncodedText`."""
HOST_IDS, HOST_WEIGHTS = "t5xxl_ids", "t5xxl_weights"
"""The names of the last two in ComfyUI's conditioning."""
QWEN_IDS = "qwen_ids"
"""A further key, while Qwen3 is trained."""
ROWS = "adapted_rows"
"""The only key of a text that has been through the adapter."""


class ReusedContext(Context):
    """A context with a key-value cache, for many passes with the same weights."""

    @cached_property
    def memos(self) -> dict[int, list[Tensor]]:
        return {}


class ControlledContext(NamedTuple):
    context: Context
    control: Tensor


def token_limits(counts: Mapping[str, int]) -> list[TokenLimit]:
    """Make the limits. Qwen3 is causal, so its states can simply be truncated. T5's ids keep their end token."""
    kinds = {"qwen3": ("Qwen3", (HIDDEN,), False), "t5": ("T5", (IDS, WEIGHTS), True)}
    return [TokenLimit(name, counts[kind], keys, last) for kind, (name, keys, last) in kinds.items() if kind in counts]


def require_matching(config: AdapterConfig, hidden: Tensor, ids: Tensor) -> None:
    require(
        hidden.shape[-1] == config.source_width,
        f"The text encoder does not belong to this model: its states are {hidden.shape[-1]} wide, "
        f"and the model reads {config.source_width}.",
    )
    require(
        int(ids.max()) < config.vocabulary,
        f"The T5 tokenizer does not belong to this model: it gave the id {int(ids.max())}, "
        f"and the model knows {config.vocabulary} tokens.",
    )


def adapt(adapter: LLMAdapter, texts: Sequence[EncodedText], device: torch.device, dtype: torch.dtype) -> Tensor:
    """Run the adapter and apply prompt weights. Returns `[B, longest, width]`, with zeros after each text's end."""
    hidden, ids, weights = (pad_sequence([t[key] for t in texts], batch_first=True) for key in (HIDDEN, IDS, WEIGHTS))
    require_matching(adapter.config, hidden, ids)
    masks = [within([len(text[key]) for text in texts], device) for key in (IDS, HIDDEN)]
    rows = adapter(send(ids, device, torch.long), send(hidden, device, dtype), *masks)
    return rows * send(weights, device, dtype)[..., None]


def context_of(adapter: LLMAdapter, texts: Sequence[EncodedText], device: torch.device, dtype: torch.dtype) -> Context:
    if ROWS not in texts[0]:
        return batch_context(adapt(adapter, texts, device, dtype), [len(text[IDS]) for text in texts])
    rows = [send(text[ROWS], device, dtype) for text in texts]
    return batch_context(pad_sequence(rows, batch_first=True), [len(one) for one in rows])


def padded_context(rows: Tensor) -> Context:
    """Wrap rows that are padded already. Only on a CPU does it pay to find where the padding starts."""
    if not rows.is_cpu or rows.shape[1] != CONTEXT_ROWS or rows.requires_grad or torch.compiler.is_compiling():
        return Context(rows, None)
    lengths = (rows.any(dim=-1) * torch.arange(1, CONTEXT_ROWS + 1)).amax(dim=1).tolist()
    return batch_context(rows[:, : max(lengths)], lengths)
