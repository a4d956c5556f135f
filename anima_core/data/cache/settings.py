"""The settings of the latent and text cache."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from ...base.hashing import seed_of
from ...base.settings import Settings, Widget, setting

SD_SCRIPTS_MODES = ("off", "reuse", "write")


@dataclass(frozen=True)
class CacheSettings(Settings):
    """How images and captions are encoded for the cache."""

    vae_batch_size: int = setting(0, ge=0, widget=Widget(custom=True), affects_result=False)
    """The number of images that are encoded at once. 0 chooses it by their size."""
    no_half_vae: bool = setting(False, widget=Widget(custom=True))
    """Run the VAE in fp32 on a GPU too."""
    qwen3_tokens: int = setting(0, key="qwen3_max_token_length", ge=0, widget=Widget("qwen3_max_tokens", custom=True))
    """Truncate captions to this many Qwen3 tokens. 0 is no limit."""
    t5_tokens: int = setting(0, key="t5_max_token_length", ge=0, widget=Widget("t5_max_tokens", custom=True))
    """Truncate captions to this many T5 tokens. 0 is no limit."""
    sd_scripts: str = setting(
        "off", key="sd_scripts_cache", choices=SD_SCRIPTS_MODES, widget=Widget("sd_scripts_cache", custom=True)
    )
    """`reuse` trains from sd-scripts' `.npz` files beside the images, and `write` creates such files."""

    @property
    def token_counts(self) -> dict[str, int]:
        return {name: count for name, count in (("qwen3", self.qwen3_tokens), ("t5", self.t5_tokens)) if count}


class Share(NamedTuple):
    """One process's part of the caching. Entries are split by a hash of their names, which needs no communication."""

    rank: int = 0
    processes: int = 1

    def has(self, name: str) -> bool:
        return self.processes == 1 or seed_of(name) % self.processes == self.rank


WHOLE = Share()
