"""Anima's two tokenizers: Qwen's feeds the text encoder, and T5's gives the LLM adapter its queries."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer

from ...base.errors import AnimaError, require
from ...base.hashing import key_of
from ..prompts import parse_caption, parse_prompt
from .config import T5_VOCABULARY

QWEN_EMPTY = "<|endoftext|>"
T5_END = "</s>"
T5_END_ID = 1
METADATA_KEY = "anima_tokenizer_{}"
_HUB = {"qwen3": "Qwen/Qwen3-0.6B-Base", "t5": "google-t5/t5-small"}
_FILES = ("tokenizer.json", "vocab.json", "spiece.model")


class Tokens(NamedTuple):
    qwen3: list[int]
    t5: list[int]
    t5_weights: list[float]


@dataclass(frozen=True)
class Tokenizers:
    qwen3: Tokenizer
    t5: Tokenizer

    @property
    def identity(self) -> str:
        return key_of(self.qwen3.to_str(), self.t5.to_str())

    def __call__(self, text: str, *, literal: bool) -> Tokens:
        """Tokenize a text with both tokenizers, without truncation."""
        qwen3 = []
        t5 = []
        weights = []
        for piece, weight in (parse_caption if literal else parse_prompt)(text):
            qwen3 += self.qwen3.encode(piece, add_special_tokens=False).ids
            ids = self.t5.encode(piece, add_special_tokens=False).ids
            t5 += ids
            weights += [weight] * len(ids)
        return Tokens(
            qwen3 or self.qwen3.encode(QWEN_EMPTY, add_special_tokens=False).ids, [*t5, T5_END_ID], [*weights, 1.0]
        )


def _has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _FILES)


def _load(kind: str, source: Path | str) -> Tokenizer:
    """Load a tokenizer from a folder, or from a Hugging Face repository."""
    import transformers
    from huggingface_hub import hf_hub_download

    if isinstance(source, Path):
        require(
            _has_tokenizer(source), f"{source} is not a {kind} tokenizer's folder: it has no {' or '.join(_FILES)}."
        )
    try:
        if not isinstance(source, Path):
            return Tokenizer.from_file(hf_hub_download(source, "tokenizer.json"))
        if (source / "tokenizer.json").is_file():
            return Tokenizer.from_file(str(source / "tokenizer.json"))
        loader = getattr(transformers, "Qwen2TokenizerFast" if kind == "qwen3" else "T5TokenizerFast")
        return loader.from_pretrained(str(source)).backend_tokenizer
    except Exception as error:  # the tokenizers library raises plain Exceptions
        raise AnimaError(
            f"Cannot load the {kind} tokenizer from {source} ({str(error).strip().partition(chr(10))[0][:200]}). "
            f"Name a folder that holds it, with --{kind}-tokenizer or {kind}_tokenizer_path."
        ) from error


def find_tokenizers(
    encoder: Path,
    metadata: Mapping[str, str],
    qwen3_rows: int,
    named: Mapping[str, Path | None],
    fallbacks: Mapping[str, Path],
) -> Tokenizers:
    """Load each from the folder that the user named, else the encoder itself, else ComfyUI's folder, else the hub.

    Files that merely lie beside a single-file encoder are never used: a models folder is shared by many models.
    """
    found = {}
    for kind, rows, marker in (("qwen3", qwen3_rows, QWEN_EMPTY), ("t5", T5_VOCABULARY, T5_END)):
        embedded = metadata.get(METADATA_KEY.format(kind))
        if embedded and not named.get(kind):
            found[kind] = Tokenizer.from_str(embedded)
            continue
        places = (encoder if kind == "qwen3" else encoder / "t5_tokenizer", fallbacks.get(kind))
        source = named.get(kind) or next((place for place in places if place and _has_tokenizer(place)), _HUB[kind])
        tokenizer = found[kind] = _load(kind, source)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        size = tokenizer.get_vocab_size()
        require(
            0.95 * rows <= size <= rows and tokenizer.token_to_id(marker) is not None,
            f"{source} is not this model's {kind} tokenizer: it has {size} tokens, for an embedding table of {rows}.",
        )
    return Tokenizers(**found)
