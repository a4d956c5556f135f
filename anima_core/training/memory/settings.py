"""How a run uses its device. Whatever is None is left to the planner."""

from __future__ import annotations

from dataclasses import dataclass

from ...base.errors import require, require_choice
from ...runtime.attention import KERNELS
from ...runtime.plans import MemoryPlan, ladder
from ...runtime.precision import PRECISIONS
from ...runtime.quantizing import OFF, QUANTIZATIONS


@dataclass(frozen=True)
class MemorySettings:
    """Only `precision` and `quantize` change the result by more than rounding."""

    precision: str = "auto"
    gradient_checkpointing: bool | None = None
    """True is all blocks, unless `checkpointed_blocks` says how many."""
    checkpointed_blocks: int | None = None
    lean_activations: bool | None = None
    offload_activations: bool | None = None
    streamed_blocks: int | None = None
    limit_gb: float | None = None
    """The most to take of the device's memory."""
    retry: bool | None = None
    """Whether running out of memory leads to a smaller plan. None is yes, wherever a step can be repeated."""
    fused_backward: bool = False
    """A full fine-tune updates each layer as soon as its gradient is there."""
    compile: bool = False
    attention: str = "auto"
    split_attention: bool = False
    quantize: str = OFF
    """For the frozen model under an adapter."""

    def __post_init__(self) -> None:
        require_choice("The precision", self.precision, PRECISIONS)
        require_choice("The attention", self.attention, KERNELS)
        require_choice("The quantization", self.quantize, QUANTIZATIONS)
        for name, count in self._counts().items():
            require(count >= 0, f"{name} must be 0 or more, not {count}.")
        require(self.limit_gb is None or self.limit_gb > 0, f"memory_limit_gb must be above 0, not {self.limit_gb}.")
        require(
            self.gradient_checkpointing is not False or not self.checkpointed_blocks,
            "blocks_to_checkpoint needs gradient_checkpointing, which is turned off.",
        )
        require(
            not self.offload_activations
            or (self.gradient_checkpointing is not False and self.checkpointed_blocks != 0),
            "Only checkpointed blocks can offload their activations, and gradient_checkpointing is turned off.",
        )

    def _counts(self) -> dict[str, int]:
        return {"blocks_to_checkpoint": self.checkpointed_blocks or 0, "blocks_to_swap": self.streamed_blocks or 0}

    @property
    def limit(self) -> float | None:
        """In bytes."""
        return self.limit_gb and self.limit_gb * 1e9

    def require_depth(self, depth: int) -> None:
        for name, count in self._counts().items():
            require(count <= depth, f"{name} is {count}, but the model has only {depth} blocks.")

    def plans(self, depth: int, can_offload: bool = True, can_stream: bool = True) -> list[MemoryPlan]:
        """Those that the planner may choose from. The two flags say what would save anything."""
        self.require_depth(depth)
        checkpointed, wanted = self.checkpointed_blocks, self.offload_activations or self.gradient_checkpointing
        if checkpointed is None and wanted is not None:
            checkpointed = depth if wanted else 0
        return ladder(
            depth,
            self.compile or self.lean_activations,
            checkpointed,
            self.offload_activations if can_offload else bool(self.offload_activations),
            self.streamed_blocks if can_stream else self.streamed_blocks or 0,
        )
