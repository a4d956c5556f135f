"""The settings of LoRA and related adapters. The defaults are sd-scripts'."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from ...base.callbacks import ignore
from ...base.errors import AnimaError, require
from ...base.settings import Settings, Widget, setting
from ...base.values import Parser, integer, number, text
from ..contract import Applied, Attachment, Method, Patches, TrainableParameters
from .patterns import matching, require_pattern

if TYPE_CHECKING:
    from torch import nn

    from ...families.contract import Family
    from ...weights.lazy import Weights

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
_LYCORIS_PRESETS = {
    **dict.fromkeys(("full", "full-lin", "attn-mlp", "unet-only", "unet-transformer-only"), "attention_and_mlp"),
    "attn-only": "attention",
}
_network_arg = partial(setting, in_network_args=True)
Value = TypeVar("Value")


def by_pattern(path: str, rules: Iterable[tuple[str, Value]], otherwise: Value) -> Value:
    return next((value for pattern, value in rules if matching(pattern, [path])), otherwise)


def block_numbers(written: str) -> set[int]:
    """Parse a list such as `0-13, 20`. A range includes both ends."""
    numbers: set[int] = set()
    for part in filter(None, map(str.strip, written.split(","))):
        match = re.fullmatch(r"(\d{1,3})(?:\s*[-–]\s*(\d{1,3}))?", part)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise AnimaError(f"{part!r} is not a block's number or a rising range. Write blocks like 0-13, 20.")
        numbers.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return numbers


def pattern_rules(parser: Parser) -> Parser:
    """Make a parser for `pattern=value` pairs between commas or newlines. Patterns such as `\\d{1,2}` keep theirs."""

    def parse(value: Any) -> tuple[tuple[str, Any], ...]:
        rules = []
        pending = ""
        for piece in text(value).replace("\n", ",").split(","):
            pattern, equals, written = (pending + piece).rpartition("=")
            try:
                rules.append((pattern.strip(), parser(written if equals else "")))
                pending = ""
            except ValueError:
                pending = f"{pending}{piece}," if (pending + piece).strip() else ""
        if pending:
            raise ValueError("patterns with their values, such as .*mlp.*=8,.*cross_attn.*=4")
        return tuple(rules)

    return parse


def _patterns(value: Any) -> tuple[str, ...]:
    patterns = value if isinstance(value, list | tuple) else [value]
    is_broken_list = isinstance(value, str) and value.startswith(("['", '["', "[."))
    if is_broken_list or not all(isinstance(pattern, str) for pattern in patterns):
        raise ValueError("a list of patterns in quotes, such as ['.*mlp.*']")
    return tuple(patterns)


def _blocks(value: Any) -> str:
    """Turn the value back into text: `network_args` has read `3` as a number and `3, 5` as a tuple."""
    return ", ".join(map(str, value)) if isinstance(value, tuple | list) else str(value)


_PATTERNS = Widget(parse=lambda line: tuple(p.rstrip(",") for p in line.split()), note="Separate patterns by spaces.")


@dataclass(frozen=True)
class Targets(Settings):
    """Which layers are trained. Patterns are regular expressions for a whole path, like `blocks.0.mlp.layer1`."""

    preset: str = _network_arg("attention_and_mlp", choices=PRESETS, aliases=_LYCORIS_PRESETS)
    """The layers to train in each block. With `none`, only the included patterns are trained."""
    blocks: str = _network_arg("", parse=_blocks)
    """Train only these blocks, such as `0-13, 20`. Empty means all."""
    modulation: bool = _network_arg(False, key="train_modulation")
    """Also train each block's `adaln_modulation` layers, which react to the timestep."""
    llm_adapter: bool = _network_arg(False, key="train_llm_adapter")
    """Also train the LLM adapter, which Anima's author advises against. Without this, no pattern matches its layers."""
    exclude: tuple[str, ...] = _network_arg((), key="exclude_patterns", parse=_patterns, widget=_PATTERNS)
    """Leave out the layers whose whole path matches one of these regular expressions, such as `.*k_proj`."""
    include: tuple[str, ...] = _network_arg((), key="include_patterns", parse=_patterns, widget=_PATTERNS)
    """Train the layers that match, such as `final_layer.linear`, even if the settings above leave them out."""
    ranks: tuple[tuple[str, int], ...] = _network_arg((), key="network_reg_dims", parse=pattern_rules(integer))
    """Ranks by pattern, such as `.*mlp.*=8,.*cross_attn.*=4`. The first match counts, and 0 leaves the layer out."""
    rates: tuple[tuple[str, float], ...] = _network_arg(
        (), key="network_reg_lrs", parse=pattern_rules(number), widget=Widget("learning_rates")
    )
    """Learning rates by pattern, such as `.*cross_attn.*=1e-5`. The first match counts, and 0 leaves the layer out."""

    @property
    def patterns(self) -> list[str]:
        return [*self.exclude, *self.include, *(pattern for pattern, _ in (*self.ranks, *self.rates))]

    def __post_init__(self) -> None:
        self._check()
        block_numbers(self.blocks)
        for pattern in self.patterns:
            require_pattern(pattern)
        for pattern, value in (*self.ranks, *self.rates):
            require(0 <= value < math.inf, f"The rank or learning rate for {pattern} must be 0 or more, not {value}.")


@dataclass(frozen=True)
class LoraSettings(Settings, Method):
    """The kind and size of the adapter, and how it is regularised."""

    title: ClassVar[str] = "a LoRA"
    folder: ClassVar[str] = "loras"
    has_strength: ClassVar[bool] = True

    rank: int = setting(4, key="network_dim", ge=1, widget=Widget(node="Train Anima LoRA"))
    """A higher rank can learn more, and makes a larger file."""
    alpha: float = setting(
        1.0, key="network_alpha", gt=0, widget=Widget(min=0, max=1024, default=0.0, note="0 means the rank.")
    )
    """The adapter's output is scaled by alpha / rank. A lower alpha acts like a lower learning rate."""
    kind: str = _network_arg("lora", key="algo", choices=KINDS, aliases={"locon": "lora"})
    """`lokr` is a Kronecker product, and makes a far smaller file. `loha` is the elementwise product of two LoRAs, and
    can learn more than a `lora` of the same rank."""
    dora: bool = _network_arg(False, key="dora_wd")
    """DoRA: also learn the magnitude of each column of the weight. It works with every kind."""
    factor: int = _network_arg(-1, widget=Widget("lokr_factor", min=-1, max=1024, parse=lambda factor: factor or -1))
    """The most rows and columns in LoKr's small matrix. Lower can learn more. -1 makes the smallest file."""
    full_matrix: bool = _network_arg(False)
    """Do not factorise LoKr's large matrix. Alpha then has no effect. A rank of half its longer side does the same."""
    alpha_follows_rank: bool = _network_arg(False)
    """Layers with their own rank keep the others' alpha / rank, and not their alpha. The node does this at alpha 0."""
    dropout: float = setting(0.0, key="network_dropout", ge=0, lt=1)
    """The probability of dropping each of the adapter's activations."""
    rank_dropout: float = _network_arg(0.0, ge=0, lt=1)
    """The probability of dropping each of a LoRA's ranks, or another kind's outputs, for one image."""
    module_dropout: float = _network_arg(0.0, ge=0, lt=1)
    """The probability of dropping a layer's whole adapter for one image."""
    plus_ratio: float = _network_arg(1.0, key="loraplus_lr_ratio", gt=0, widget=Widget("lora_plus", max=128))
    """LoRA+: the matrix that starts at zero learns this many times faster. Lower the learning rate with it."""
    max_norm: float = setting(0.0, key="scale_weight_norms", ge=0, allow_inf=True, widget=Widget(max=1000))
    """After each step, scale each layer's weight change down to at most this Frobenius norm. 0 is off."""
    targets: Targets = field(default_factory=Targets)
    start: Path | None = setting(None, key="network_weights", widget=Widget("start_from", custom=True))
    """Continue training from this adapter file."""
    shape_from_start: bool = setting(False, key="dim_from_weights", widget=None)
    """Take the layers, kinds, ranks and alphas from `network_weights`. The node always does."""

    def __post_init__(self) -> None:
        self._check()
        require(self.factor == -1 or self.factor >= 1, f"LoKr's factor must be -1 or at least 1, not {self.factor}.")
        require(not self.shape_from_start or bool(self.start), "dim_from_weights needs network_weights.")

    def idle_settings(self) -> list[str]:
        """List the settings that differ from their defaults, but have no effect on this kind of adapter."""
        unread = () if self.kind == "lokr" else ("factor", "full_matrix")
        return [name for name in unread if getattr(self, name) != getattr(LoraSettings, name)]

    @property
    def layer_rates(self) -> dict[str, float]:
        return dict(self.targets.rates)

    def attach(
        self, family: Family[Any], model: nn.Module, run: Attachment
    ) -> AbstractContextManager[TrainableParameters]:
        from .parameters import attach

        return attach(family, model, self, run)

    def require_fit(self, family: Family[Any], skeleton: nn.Module, seed: int) -> None:
        from .initial import initial_adapter

        initial_adapter(family, skeleton, self, seed, ignore)

    @classmethod
    def recognises(cls, stored: Weights) -> bool:
        """Its keys have too many styles to tell, so it gets the files that no other method recognises."""
        return False

    @classmethod
    def load(cls, applied: Applied, patches: Patches) -> None:
        from .applying import load

        load(applied, patches)
