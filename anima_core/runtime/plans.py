"""Memory plans, from the fastest to the smallest, and their estimated VRAM."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

from ..base.messages import joined, say
from .streaming import WINDOW, spread

WHOLE, LEAN, CHECKPOINTED, OFFLOADED = "whole", "lean", "checkpointed", "offloaded"
"""What a block saves for backward: all activations, those that `lean` keeps, its input, or its input in RAM."""


@dataclass(frozen=True)
class MemoryPlan:
    lean: bool = False
    checkpointed: int = 0
    """How many blocks use gradient checkpointing. They are the first ones, recomputed after the rest are freed."""
    offloaded: bool = False
    """The checkpointed blocks' inputs are offloaded to RAM."""
    streamed: int = 0
    """How many blocks keep their frozen weights in RAM, like sd-scripts' `blocks_to_swap`."""

    def keeping(self, block: int) -> str:
        if block < self.checkpointed:
            return OFFLOADED if self.offloaded else CHECKPOINTED
        return LEAN if self.lean else WHOLE

    @property
    def is_thrifty(self) -> bool:
        """Whether any saving is on. Such a plan also streams a frozen text adapter, which only new captions need."""
        return self != MemoryPlan()

    def describe(self, depth: int) -> str:
        def blocks(count: int) -> str:
            if count == depth:
                return say("all {depth} blocks", depth=depth)
            return say("{count} of {depth} blocks", count=count, depth=depth)

        parts = {
            say("lean activations") if self.lean else say("all activations kept"): self.checkpointed < depth,
            say("{blocks} checkpointed", blocks=blocks(self.checkpointed)): self.checkpointed,
            say("their inputs in RAM"): self.offloaded,
            say("{blocks} streamed from RAM", blocks=blocks(self.streamed)): self.streamed,
        }
        return joined(", ", (part for part, applies in parts.items() if applies))


def ladder(
    depth: int,
    lean: bool | None = None,
    checkpointed: int | None = None,
    offloaded: bool | None = None,
    streamed: int | None = None,
) -> list[MemoryPlan]:
    """List the plans from fastest to smallest. An argument that is not None is fixed in all of them."""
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
    """The bytes that the forward and backward pass need, for one block or for everything outside the blocks."""

    kept: int
    """Saved from the forward pass until the backward pass."""
    peak: int
    """The peak in either pass, including `kept` and the parameters' gradients."""


@dataclass(frozen=True)
class Costs:
    """A run's VRAM needs in bytes, from which any plan's peak is estimated."""

    resident: int
    """All weights, and the optimizer's state."""
    frozen: Sequence[int]
    """Each block's frozen weights, which can be streamed."""
    text: int
    """The frozen text adapter, which every plan but the fastest streams."""
    gradients: Sequence[int]
    """Each block's parameter gradients."""
    block: Callable[[int, str], Passes]
    """A block's needs, from its index and what it saves."""
    around: Passes
    between_steps: int = 0
    """The most that the optimizer or a preview adds."""

    def held(self, plan: MemoryPlan) -> int:
        """The VRAM that is in use throughout the run."""
        streamed = sorted(self.frozen[index] for index in spread(plan.streamed, len(self.frozen)))[:-WINDOW]
        return self.resident - sum(streamed) - self.text * plan.is_thrifty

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
        """The first plan whose peak is at most `most` bytes, or else the last."""
        return next((plan for plan in plans if self.peak(plan) <= most), plans[-1])
