"""UMT5's tokenizer, which reads a text as ComfyUI does."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ...base.errors import AnimaError, first_line, require
from ...weights.lazy import Weights, raw_bytes
from ..prompts import parse_caption, parse_prompt

END_ID = 1
EMBEDDED = "spiece_model"
"""The tensor in which ComfyUI's files carry the tokenizer."""
_HUB = "google/umt5-xxl"
_FILES = ("spiece.model", "tokenizer.json")


@dataclass(frozen=True)
class Umt5Tokenizer:
    identity: str
    size: int
    ids_of: Callable[[str], list[int]]

    def __call__(self, text: str, *, literal: bool) -> tuple[list[int], list[float]]:
        """Return the token ids and their prompt weights, without truncation."""
        pieces = (parse_caption if literal else parse_prompt)(text)
        pairs = [(token, weight) for piece, weight in pieces for token in self.ids_of(piece)]
        return [*(token for token, _ in pairs), END_ID], [*(weight for _, weight in pairs), 1.0]


def _parsed(data: bytes) -> Umt5Tokenizer:
    identity = hashlib.sha256(data).hexdigest()
    if data.lstrip().startswith(b"{"):
        from tokenizers import Tokenizer

        fast = Tokenizer.from_buffer(data)
        fast.no_truncation()
        fast.no_padding()
        return Umt5Tokenizer(identity, fast.get_vocab_size(), lambda t: fast.encode(t, add_special_tokens=False).ids)
    from sentencepiece import SentencePieceProcessor

    pieces = SentencePieceProcessor(model_proto=data)
    return Umt5Tokenizer(identity, pieces.get_piece_size(), pieces.encode)


def _file_in(folder: Path) -> Path | None:
    return next((folder / name for name in _FILES if (folder / name).is_file()), None)


def find_tokenizer(encoder: Path, stored: Weights, rows: int, named: Path | None) -> Umt5Tokenizer:
    """Load it from the named folder, else the encoder's file, else its place in a Wan repository, else the hub."""
    require(
        not named or bool(_file_in(named)), f"{named} is not a tokenizer's folder: it has no {' or '.join(_FILES)}."
    )
    own = (encoder, encoder.parent / "tokenizer") if encoder.is_dir() else (encoder.parent / _HUB,)
    prefix = stored.prefix_of(EMBEDDED)
    is_embedded = prefix is not None and not named
    file = next(filter(None, map(_file_in, [named] if named else own)), None)
    source = stored.name if is_embedded else file or _HUB
    try:
        if not (is_embedded or file):
            from huggingface_hub import hf_hub_download

            file = Path(hf_hub_download(_HUB, _FILES[0]))
        data = file.read_bytes() if file and not is_embedded else bytes(raw_bytes(stored.read(f"{prefix}{EMBEDDED}")))
        tokenizer = _parsed(data)
    except Exception as error:  # the libraries raise many exception types
        raise AnimaError(
            f"Cannot load UMT5's tokenizer from {source} ({first_line(error)}). Use ComfyUI's repackaged encoder, "
            "which holds it, or name its folder with --t5-tokenizer or t5_tokenizer_path."
        ) from error
    require(
        0.95 * rows <= tokenizer.size <= rows,
        f"{source} is not this model's tokenizer: it has {tokenizer.size} tokens, for an embedding table of {rows}.",
    )
    return tokenizer
