"""What caching can be told."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..errors import require, require_choice
from ..hashing import seed_of
from ..protocols import EncodedText

SD_SCRIPTS_MODES = ("off", "reuse", "write")


@dataclass(frozen=True)
class CacheSettings:
    vae_batch_size: int = 0
    """0 chooses by the pictures' size."""
    no_half_vae: bool = False
    qwen3_tokens: int = 0
    """0 is no limit."""
    t5_tokens: int = 0
    sd_scripts: str = "off"
    """What to do about sd-scripts' cache files beside the pictures."""

    def __post_init__(self) -> None:
        require(self.vae_batch_size >= 0, f"vae_batch_size must be 0 or more, not {self.vae_batch_size}.")
        require(min(self.qwen3_tokens, self.t5_tokens) >= 0, "A token limit must be 0, for none, or more.")
        require_choice("sd_scripts_cache", self.sd_scripts, SD_SCRIPTS_MODES)

    @property
    def token_counts(self) -> dict[str, int]:
        return {name: count for name, count in (("qwen3", self.qwen3_tokens), ("t5", self.t5_tokens)) if count}


class TokenLimit(NamedTuple):
    """Cuts a cached text as it is read, so changing a limit encodes nothing again."""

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


class Share(NamedTuple):
    """One of several processes that split the work. Names decide, so they need not talk to each other."""

    rank: int = 0
    processes: int = 1

    def has(self, name: str) -> bool:
        return self.processes == 1 or seed_of(name) % self.processes == self.rank


WHOLE = Share()
