"""An adapter's strength for each block and group of layers."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...base.errors import AnimaError, require
from ...families.contract import GROUPS, Family
from .settings import block_numbers

_TEXT = "text_encoder"


@dataclass(frozen=True)
class Strengths:
    overall: float = 1.0
    rules: str = ""
    """Such as `0-13=0.5, 20=0, mlp=0.8`. All that apply to a layer are multiplied."""

    def __post_init__(self) -> None:
        require(math.isfinite(self.overall), f"The strength must be a number, not {self.overall}.")
        self._parsed()

    def _parsed(self) -> list[tuple[set[int] | str, float]]:
        rules: list[tuple[set[int] | str, float]] = []
        for rule in filter(None, map(str.strip, re.split(r"[,;\n]", self.rules))):
            match = re.fullmatch(r"([\w\s–-]+?)\s*[=:]\s*([-+]?(?:\d{1,9}\.?\d*|\.\d+))", rule)
            if not match or not (match[1][0].isdigit() or match[1] in (*GROUPS, _TEXT)):
                raise AnimaError(
                    f"{rule!r} is not a strength for blocks or a group of layers. Write them like 0-13=0.5, 20=0, "
                    f"mlp=0.8. The groups are {', '.join(GROUPS)} and {_TEXT}."
                )
            rules.append((block_numbers(match[1]) if match[1][0].isdigit() else match[1], float(match[2])))
        return rules

    @property
    def for_text(self) -> float:
        return self.overall * math.prod(value for where, value in self._parsed() if where == _TEXT)

    def for_layers(self, family: Family[Any], depth: int) -> Callable[[str], float]:
        rules = self._parsed()
        highest = max((max(where) for where, _ in rules if isinstance(where, set)), default=0)
        require(highest < depth, f"The model's blocks are 0 to {depth - 1}, so there is no block {highest}.")

        def strength(path: str) -> float:
            group = family.group_of(path)
            block = family.block_of(path)
            return self.overall * math.prod(
                v for at, v in rules if (block in at if isinstance(at, set) else at == group)
            )

        return strength
