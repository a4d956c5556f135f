"""The settings for VRAM use and speed. The memory planner chooses whatever is None."""

from __future__ import annotations

from dataclasses import dataclass

from ...base.errors import require
from ...base.settings import Settings, Widget, setting
from ...runtime.attention import KERNELS
from ...runtime.plans import MemoryPlan, ladder
from ...runtime.precision import PRECISIONS
from ...runtime.quantizing import OFF, QUANTIZATIONS

_TRAINING_KERNELS = [kernel for kernel in KERNELS if kernel != "sage"]


@dataclass(frozen=True)
class MemorySettings(Settings):
    """VRAM use and speed. Only the precision and the 8-bit settings change the result by more than rounding."""

    precision: str = setting("auto", key="mixed_precision", choices=PRECISIONS, aliases={"no": "fp32"})
    """The dtype that the model computes in. `auto` is the first of bf16, fp16 and fp32 that suits this GPU. An
    adapter's own weights are always fp32."""
    gradient_checkpointing: bool | None = setting(None, affects_result=False)
    """On checkpoints all blocks. By default, only as many are checkpointed as the VRAM requires."""
    checkpointed_blocks: int | None = setting(
        None, key="blocks_to_checkpoint", ge=0, widget=Widget("blocks_to_checkpoint", max=1000), affects_result=False
    )
    """Use gradient checkpointing for exactly this many blocks. By default it follows `gradient_checkpointing`."""
    lean_activations: bool | None = setting(None, affects_result=False)
    """Keep only the results of matmuls and self-attention, and recompute the rest. It halves the activations."""
    offload_activations: bool | None = setting(None, key="cpu_offload_checkpointing", affects_result=False)
    """Keep the inputs of checkpointed blocks in RAM."""
    streamed_blocks: int | None = setting(
        None, key="blocks_to_swap", ge=0, widget=Widget("blocks_to_swap", max=1000), affects_result=False
    )
    """Keep this many frozen blocks in RAM, and copy each to the GPU when it runs. By default, as many as needed."""
    limit_gb: float | None = setting(
        None,
        key="memory_limit_gb",
        gt=0,
        allow_inf=True,
        widget=Widget("memory_limit_gb", max=1000, step=0.1),
        affects_result=False,
    )
    """The most VRAM that training may use, in GB. 0 is all that is free."""
    retry: bool | None = setting(
        None, key="retry_out_of_memory", widget=Widget("retry_out_of_memory"), affects_result=False
    )
    """When VRAM runs out, repeat the step with a smaller memory plan. By default it is on wherever that is possible."""
    fused_backward: bool = setting(
        False, key="fused_backward_pass", widget=Widget("fused_backward_pass"), affects_result=False
    )
    """For full fine-tunes: update each layer as soon as its gradient is computed, which saves 4 GB. It needs
    `max_grad_norm` 0 and no gradient accumulation."""
    compile: bool | None = setting(None, key="torch_compile", widget=Widget(custom=True), affects_result=False)
    """Use `torch.compile`: faster steps after a slow first one. On a GPU it needs Triton, and is skipped without it. By
    default it is used where Triton works, in runs that are long enough to repay it."""
    attention: str = setting("auto", choices=KERNELS, widget=Widget(choices=_TRAINING_KERNELS), affects_result=False)
    """The attention kernel. `auto` takes the first that works of `flash`, `cudnn` and `efficient`. `flash_attn` and
    `xformers` need their packages."""
    split_attention: bool = setting(False, key="split_attn", affects_result=False)
    """Compute attention for one image of a batch at a time."""
    quantize: str = setting(OFF, choices=QUANTIZATIONS)
    """Keep the frozen model under an adapter in 8 bits. It saves 1.6 GB, and changes the result a little. `int8` is
    the more accurate."""
    int8_matmul: bool = False
    """With `quantize` at int8, also multiply in int8, for the layers where a trial on this GPU finds that right and
    faster. It adds an error of about 1% to each, and seldom pays without compiling."""

    def __post_init__(self) -> None:
        self._check()
        require(not self.int8_matmul or self.quantize == "int8", "int8_matmul needs the weights in int8. Set quantize.")
        require(
            self.gradient_checkpointing is not False or not self.checkpointed_blocks,
            "blocks_to_checkpoint needs gradient_checkpointing, which is turned off.",
        )
        require(
            not self.offload_activations
            or (self.gradient_checkpointing is not False and self.checkpointed_blocks != 0),
            "Only checkpointed blocks can offload their activations, and gradient_checkpointing is turned off.",
        )

    @property
    def limit(self) -> float | None:
        """In bytes."""
        return self.limit_gb and self.limit_gb * 1e9

    def require_depth(self, depth: int) -> None:
        counts = {"blocks_to_checkpoint": self.checkpointed_blocks or 0, "blocks_to_swap": self.streamed_blocks or 0}
        for name, count in counts.items():
            require(count <= depth, f"{name} is {count}, but the model has only {depth} blocks.")

    def plans(self, depth: int, can_offload: bool = True, can_stream: bool = True) -> list[MemoryPlan]:
        """List the plans that the planner may choose from. The flags say whether offloading and swapping free VRAM."""
        self.require_depth(depth)
        checkpointed = self.checkpointed_blocks
        wanted = self.offload_activations or self.gradient_checkpointing
        if checkpointed is None and wanted is not None:
            checkpointed = depth if wanted else 0
        return ladder(
            depth,
            self.compile or self.lean_activations,
            checkpointed,
            self.offload_activations if can_offload else bool(self.offload_activations),
            self.streamed_blocks if can_stream else self.streamed_blocks or 0,
        )
