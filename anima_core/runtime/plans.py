"""Memory plans, from the fastest to the smallest, and the bytes that each takes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

from .streaming import WINDOW, spread

WHOLE, LEAN, CHECKPOINTED, OFFLOADED = "whole", "lean", "checkpointed", "offloaded"
"""What a block keeps for its backward pass."""


@dataclass(frozen=True)
class MemoryPlan:
    lean: bool = False
    checkpointed: int = 0
    """The first blocks, whose replay comes when the later ones have freed their memory."""
    offloaded: bool = False
    """The checkpointed blocks' inputs wait in RAM."""
    streamed: int = 0

    def keeping(self, block: int) -> str:
        if block < self.checkpointed:
            return OFFLOADED if self.offloaded else CHECKPOINTED
        return LEAN if self.lean else WHOLE

    @property
    def is_thrifty(self) -> bool:
        """Such a plan also streams a frozen text adapter, which runs only for new captions."""
        return self != MemoryPlan()

    def describe(self, depth: int) -> str:
        def blocks(count: int) -> str:
            return f"all {depth} blocks" if count == depth else f"{count} of {depth} blocks"

        parts = {
            "lean activations" if self.lean else "all activations kept": self.checkpointed < depth,
            f"{blocks(self.checkpointed)} recomputed": self.checkpointed,
            "their inputs in RAM": self.offloaded,
            f"{blocks(self.streamed)} streamed from RAM": self.streamed,
        }
        return ", ".join(part for part, applies in parts.items() if applies)


def ladder(
    depth: int,
    lean: bool | None = None,
    checkpointed: int | None = None,
    offloaded: bool | None = None,
    streamed: int | None = None,
) -> list[MemoryPlan]:
    """Each plan saves more than the one before it, and costs more time. What is not None is fixed."""
    plans = [MemoryPlan(bool(lean), checkpointed or 0, bool(offloaded), streamed or 0)]
    if lean is None and plans[-1].checkpointed < depth:
        plans.append(replace(plans[-1], lean=True))
    if checkpointed is None:
        plans += [replace(plans[-1], checkpointed=count) for count in range(1, depth + 1)]
    if offloaded is None and plans[-1].checkpointed:
        plans.append(replace(plans[-1], offloaded=True))
    if streamed is None:
        plans += [replace(plans[-1], streamed=count) for count in range(WINDOW + 1, depth + 1)]
    return plans


class Passes(NamedTuple):
    """What one block, or all around the blocks, adds to the memory."""

    kept: int
    """From the end of its forward pass until its backward pass."""
    peak: int
    """The most at any time in either, with `kept` and the gradients of its parameters."""


@dataclass(frozen=True)
class Costs:
    """All in bytes on the device."""

    resident: int
    """All weights, and the optimizer's state."""
    frozen: Sequence[int]
    """The part of that which each block could stream."""
    text: int
    """The part which a thrifty plan streams."""
    gradients: Sequence[int]
    """What each block's backward pass leaves behind."""
    block: Callable[[int, str], Passes]
    """By its index, and what it keeps."""
    around: Passes
    between_steps: int = 0
    """The most that the optimizer or a preview adds."""

    def held(self, plan: MemoryPlan) -> int:
        """At all times."""
        away = sorted(self.frozen[index] for index in spread(plan.streamed, len(self.frozen)))[:-WINDOW]
        return self.resident - sum(away) - self.text * plan.is_thrifty

    def peak(self, plan: MemoryPlan) -> int:
        blocks = [self.block(index, plan.keeping(index)) for index in range(len(self.frozen))]
        before = list(accumulate((block.kept for block in blocks), initial=0))
        moments = [
            self.around.kept + before[index] + block.peak + sum(self.gradients[index + 1 :])
            for index, block in enumerate(blocks)
        ]
        others = before[-1] + self.around.peak, self.text * plan.is_thrifty, self.between_steps
        return self.held(plan) + max(*moments, *others)

    def first_within(self, plans: Sequence[MemoryPlan], most: float) -> MemoryPlan:
        """Or else the last."""
        return next((plan for plan in plans if self.peak(plan) <= most), plans[-1])
