"""Truncating a cached text to a number of tokens."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..base.encoders import EncodedText


class TokenLimit(NamedTuple):
    """Truncates a cached text as it is read, so that changing a limit re-encodes nothing."""

    name: str
    tokens: int
    keys: tuple[str, ...]
    """The tensors that have a row for each of these tokens."""
    keep_last: bool = False

    def apply(self, text: EncodedText) -> EncodedText:
        if len(text[self.keys[0]]) <= self.tokens:
            return text
        head = self.tokens - self.keep_last
        return text | {
            key: torch.cat([text[key][:head], text[key][len(text[key]) - self.keep_last :]]) for key in self.keys
        }
