"""Caching the output of the model's frozen text modules, such as the LLM adapter, for each caption."""

from __future__ import annotations

import hashlib
from collections.abc import Callable

import torch

from ...base.encoders import EncodedText
from ...runtime.counting import bytes_of
from ...weights.lazy import raw_bytes

MAX_BYTES = 1e9
"""About 5,000 captions of 100 tokens. Any beyond that are computed each time."""


def _key(text: EncodedText) -> bytes:
    digest = hashlib.sha256()
    for name in sorted(text):
        digest.update(f"{name} {text[name].shape}".encode())
        digest.update(raw_bytes(text[name]))
    return digest.digest()


class TextMemo:
    def __init__(self, prepare: Callable[[EncodedText], EncodedText]) -> None:
        self._prepare = prepare
        self._size = 0
        self._in_ram: dict[bytes, EncodedText] = {}
        self._on_device: dict[bytes, EncodedText] = {}

    @torch.no_grad()
    def __call__(self, text: EncodedText) -> EncodedText:
        key = _key(text)
        if key not in self._in_ram and key not in self._on_device:
            self._on_device[key] = self._prepare(text)
        return self._in_ram.get(key) or self._on_device[key]

    def forget_unsettled(self) -> None:
        """Drop this step's results before it is repeated, since they may be what was wrong with it."""
        self._on_device.clear()

    def settle(self) -> None:
        """Move this step's results to RAM. Between steps, waiting for the GPU costs nothing."""
        while self._on_device:
            key, text = self._on_device.popitem()
            if self._size + (size := bytes_of(text.values())) <= MAX_BYTES:
                self._in_ram[key] = {name: t.cpu() for name, t in text.items()}
                self._size = self._size + size
