"""What caching can be told."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from ...base.errors import require, require_choice
from ...base.hashing import seed_of

SD_SCRIPTS_MODES = ("off", "reuse", "write")


@dataclass(frozen=True)
class CacheSettings:
    vae_batch_size: int = 0
    """0 chooses by the images' size."""
    no_half_vae: bool = False
    qwen3_tokens: int = 0
    """0 is no limit."""
    t5_tokens: int = 0
    sd_scripts: str = "off"
    """What to do about sd-scripts' cache files beside the images."""

    def __post_init__(self) -> None:
        require(self.vae_batch_size >= 0, f"vae_batch_size must be 0 or more, not {self.vae_batch_size}.")
        require(min(self.qwen3_tokens, self.t5_tokens) >= 0, "A token limit must be 0, for none, or more.")
        require_choice("sd_scripts_cache", self.sd_scripts, SD_SCRIPTS_MODES)

    @property
    def token_counts(self) -> dict[str, int]:
        return {name: count for name, count in (("qwen3", self.qwen3_tokens), ("t5", self.t5_tokens)) if count}


class Share(NamedTuple):
    """One of several processes that split the work. Names decide, so they need not talk to each other."""

    rank: int = 0
    processes: int = 1

    def has(self, name: str) -> bool:
        return self.processes == 1 or seed_of(name) % self.processes == self.rank


WHOLE = Share()
