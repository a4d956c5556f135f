"""What an adapter can be told. The defaults are sd-scripts'."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from ..base.errors import AnimaError, require, require_choice
from .patterns import matching, require_pattern

KINDS = ("lora", "lokr", "loha")
PRESETS = {
    "attention_and_mlp": ("self_attn", "cross_attn", "mlp"),
    "attention": ("self_attn", "cross_attn"),
    "self_attention": ("self_attn",),
    "cross_attention": ("cross_attn",),
    "mlp": ("mlp",),
    "none": (),
}
"""The groups of layers that each preset trains."""


Value = TypeVar("Value")


def by_pattern(path: str, rules: Iterable[tuple[str, Value]], otherwise: Value) -> Value:
    return next((value for pattern, value in rules if matching(pattern, [path])), otherwise)


def block_numbers(written: str) -> set[int]:
    """Such as `0-13, 20`. Both ends of a range count."""
    numbers: set[int] = set()
    for part in filter(None, map(str.strip, written.split(","))):
        match = re.fullmatch(r"(\d{1,3})(?:\s*[-–]\s*(\d{1,3}))?", part)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise AnimaError(f"{part!r} is not a block's number or a rising range. Write blocks like 0-13, 20.")
        numbers.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return numbers


@dataclass(frozen=True)
class Targets:
    """Which layers are trained. Patterns are regular expressions for a whole path, like `blocks.0.mlp.layer1`."""

    preset: str = "attention_and_mlp"
    blocks: str = ""
    """Empty means all."""
    modulation: bool = False
    llm_adapter: bool = False
    exclude: tuple[str, ...] = ()
    include: tuple[str, ...] = ()
    """Wins over the rest, but reaches the LLM adapter only if that is on."""
    ranks: tuple[tuple[str, int], ...] = ()
    """The first pattern that matches counts. 0 leaves the layer out."""
    rates: tuple[tuple[str, float], ...] = ()

    @property
    def patterns(self) -> list[str]:
        return [*self.exclude, *self.include, *(pattern for pattern, _ in (*self.ranks, *self.rates))]

    def __post_init__(self) -> None:
        require_choice("The preset of layers", self.preset, PRESETS)
        block_numbers(self.blocks)
        for pattern in self.patterns:
            require_pattern(pattern)
        for pattern, value in (*self.ranks, *self.rates):
            require(value >= 0, f"The rank or learning rate for {pattern} must be 0 or more, not {value}.")


@dataclass(frozen=True)
class LoraSettings:
    rank: int = 4
    alpha: float = 1.0
    kind: str = "lora"
    dora: bool = False
    factor: int = -1
    """The most rows and columns in a LoKr's outer matrix. -1 splits each side about evenly."""
    full_matrix: bool = False
    """A LoKr's inner matrix is whole, as it also is from a rank of half its longer side."""
    alpha_follows_rank: bool = False
    """A layer with a rank of its own keeps the scale `alpha / rank` of the others."""
    dropout: float = 0.0
    rank_dropout: float = 0.0
    module_dropout: float = 0.0
    plus_ratio: float = 1.0
    """LoRA+: how much faster the factor that starts at zero learns."""
    max_norm: float = 0.0
    """A layer's change is scaled down to this Frobenius norm after each step. 0 is off."""
    targets: Targets = field(default_factory=Targets)
    start: Path | None = None
    """An adapter to go on from."""
    shape_from_start: bool = False
    """The layers, kinds, ranks and alphas are that file's."""

    def __post_init__(self) -> None:
        require(self.rank >= 1, f"The rank (network_dim) must be at least 1, not {self.rank}.")
        require(self.alpha > 0, f"Alpha (network_alpha) must be above 0, not {self.alpha}.")
        require_choice("The kind of adapter", self.kind, KINDS)
        require(self.factor == -1 or self.factor >= 1, f"LoKr's factor must be -1 or at least 1, not {self.factor}.")
        for name in ("dropout", "rank_dropout", "module_dropout"):
            require(0 <= getattr(self, name) < 1, f"{name} must be from 0 to below 1, not {getattr(self, name)}.")
        require(self.plus_ratio > 0, f"The LoRA+ ratio must be above 0, not {self.plus_ratio}.")
        require(self.max_norm >= 0, f"The largest norm (scale_weight_norms) must be 0 or more, not {self.max_norm}.")
        require(not self.shape_from_start or bool(self.start), "dim_from_weights needs network_weights.")

    def idle_settings(self) -> list[str]:
        """The settings that were changed from their defaults, but that this kind never reads."""
        unread = () if self.kind == "lokr" else ("factor", "full_matrix")
        return [name for name in unread if getattr(self, name) != getattr(LoraSettings, name)]
