"""UMT5, through `transformers`: from ComfyUI's file, a Hugging Face folder, or Wan's own `.pth`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ...base.callbacks import QUIET, Observer
from ...base.encoders import EncodedText
from ...base.errors import require
from ...base.hashing import key_of
from ...runtime.devices import backend_of
from ...runtime.fitting import fitted_to
from ...runtime.layers import Linear, use_own_linears
from ...runtime.quantizing import OFF, fill_quantized, require_quantization
from ...weights.all_in_one import UMT5, component_of
from ...weights.lazy import Weights
from ...weights.pretrained import open_pretrained
from ...weights.scaled import unpacked
from .tokenizer import END_ID, Umt5Tokenizer, find_tokenizer

HIDDEN = "umt5_hidden"
"""The only key of an `EncodedText`."""
_TABLE = "shared.weight"
_POSITIONS = "block.{}.layer.0.SelfAttention.relative_attention_bias.weight"
_FROM_WAN = (
    (r"^token_embedding\.", "shared."),
    (r"^norm\.", "encoder.final_layer_norm."),
    (r"\.norm1\.", ".layer.0.layer_norm."),
    (r"\.attn\.", ".layer.0.SelfAttention."),
    (r"\.pos_embedding\.embedding\.", ".layer.0.SelfAttention.relative_attention_bias."),
    (r"\.norm2\.", ".layer.1.layer_norm."),
    (r"\.ffn\.gate\.0\.", ".layer.1.DenseReluDense.wi_0."),
    (r"\.ffn\.fc1\.", ".layer.1.DenseReluDense.wi_1."),
    (r"\.ffn\.fc2\.", ".layer.1.DenseReluDense.wo."),
    (r"^blocks\.", "encoder.block."),
)


class _FeedForward(nn.Module):
    """Replaces transformers' own, which would cast its activations to the dtype that `wo` is stored in."""

    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.wi_0 = Linear(width, inner, bias=False)
        self.wi_1 = Linear(width, inner, bias=False)
        self.wo = Linear(inner, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.wo(F.gelu(self.wi_0(x), approximate="tanh") * self.wi_1(x))


def _own_weights(stored: Weights) -> Weights:
    """Keep the embedding table and the encoder's stack, without their prefix."""
    if (outer := stored.prefix_of("token_embedding.weight")) is not None:
        stored = stored.renamed(lambda key: key.removeprefix(outer))
        for pattern, name in _FROM_WAN:
            stored = stored.renamed(lambda key: re.sub(pattern, name, key))  # noqa: B023
    prefix = stored.prefix_of(f"encoder.{_POSITIONS.format(0)}")
    if prefix is None:
        stored.refuse("a UMT5 text encoder")
    stack = f"{prefix}encoder."
    require(
        stack + _POSITIONS.format(stored.depth(f"{stack}block.") - 1) in stored.entries,
        f"{stored.name} is a T5 encoder, such as FLUX's t5xxl. Wan needs UMT5, such as umt5_xxl_fp16.safetensors.",
    )
    table = prefix + _TABLE if prefix + _TABLE in stored.entries else f"{stack}embed_tokens.weight"

    def own_name(key: str) -> str | None:
        if key == table:
            return _TABLE
        return key.removeprefix(stack) if key.startswith(stack) and "embed_tokens" not in key else None

    return stored.renamed(own_name)


def _skeleton(weights: Weights) -> Any:
    """Build the stack on the meta device, without the embedding table, which is 2 GB and can stay in RAM."""
    from transformers import UMT5Config, UMT5EncoderModel

    buckets, heads = weights.shape(_POSITIONS.format(0))
    inner, width = weights.shape("block.0.layer.1.DenseReluDense.wi_0.weight")
    sizes = {
        "d_model": width,
        "d_ff": inner,
        "d_kv": weights.shape("block.0.layer.0.SelfAttention.q.weight")[0] // heads,
        "num_heads": heads,
        "num_layers": weights.depth("block."),
        "relative_attention_num_buckets": buckets,
    }
    with torch.device("meta"):
        stack = UMT5EncoderModel(UMT5Config(**sizes, dropout_rate=0.0, use_cache=False)).encoder
        stack.embed_tokens = None
        use_own_linears(stack)
        for block in stack.block:
            block.layer[1].DenseReluDense = _FeedForward(width, inner)
    weights.require_fit(stack)
    return stack


@dataclass(frozen=True)
class Umt5Encoder:
    """Wan's `TextEncoder`. It computes in fp32, and loads its weights only when a text needs encoding."""

    weights: Weights
    tokenizer: Umt5Tokenizer
    device: torch.device
    quantization: str = OFF
    observer: Observer = QUIET

    @classmethod
    def load(
        cls, path: Path, device: torch.device, tokenizer: Path | None = None, observer: Observer = QUIET
    ) -> Umt5Encoder:
        path = path / "text_encoder" if (path / "text_encoder").is_dir() else path
        stored = unpacked(component_of(open_pretrained(path)[0], UMT5))
        weights = _own_weights(stored)
        encoder = cls(weights, find_tokenizer(path, stored, weights.shape(_TABLE)[0], tokenizer), device, OFF, observer)
        _skeleton(encoder._stack_weights)
        return encoder

    def quantized(self, kind: str, device: torch.device, observer: Observer = QUIET) -> Umt5Encoder:
        require_quantization(kind, device)
        return replace(self, device=device, quantization=kind, observer=observer)

    @cached_property
    def identity(self) -> str:
        return key_of("umt5", self.weights.digest(self.observer), self.quantization, self.tokenizer.identity)

    @property
    def _stack_weights(self) -> Weights:
        return self.weights.renamed(lambda key: None if key == _TABLE else key)

    @cached_property
    def _table(self) -> Tensor:
        return self.weights.read(_TABLE)

    @cached_property
    def stack(self) -> Any:
        weights = self._stack_weights
        stack = _skeleton(weights)
        linear = [path for path, layer in stack.named_modules() if isinstance(layer, Linear)]
        inner = [path for path in linear if 0 < int(path.split(".")[1]) < len(stack.block) - 1]
        keep_packed = backend_of(self.device).holds_fp8
        fill_quantized(stack, weights, inner, self.quantization, "cpu", self.observer, keep_packed)
        for layer in (layer for layer in stack.modules() if not isinstance(layer, Linear)):
            for parameter in layer.parameters(recurse=False):  # transformers' norms compute in their weight's dtype
                parameter.data = parameter.data.float()
        return stack

    def _states(self, rows: Sequence[Sequence[int]]) -> list[Tensor]:
        ids = pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
        stack = self.stack
        counts = torch.arange(ids.shape[1]) < torch.tensor([len(row) for row in rows])[:, None]
        c = stack.config
        working = 4 * (ids.numel() * 4 * (c.d_ff + c.num_heads * ids.shape[1]) + c.d_ff * c.d_model)
        with fitted_to(self.device, stack, stack.block, working):
            embedded = self._table[ids].to(self.device, torch.float32)
            hidden = stack(inputs_embeds=embedded, attention_mask=counts.to(self.device))[0].cpu()
        return [states[: len(row)].clone() for states, row in zip(hidden, rows, strict=True)]

    @torch.no_grad()
    def encode(self, texts: Sequence[str], *, literal: bool) -> list[EncodedText]:
        """Encode texts. A prompt weight scales a token's distance from the empty text's state, as in ComfyUI."""
        tokens = [self.tokenizer(text, literal=literal) for text in texts]
        *states, empty = self._states([*(ids for ids, _ in tokens), [END_ID]])
        for hidden, (_, weights) in zip(states, tokens, strict=True):
            hidden.mul_(torch.tensor(weights)[:, None])[0].add_(empty[0], alpha=1 - weights[0])
        return [{HIDDEN: hidden} for hidden in states]
