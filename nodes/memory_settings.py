"""The optional node for memory and speed. Without it, the planner decides everything."""

from __future__ import annotations

from typing import Any

from comfy_api.latest import io

from ..anima_core import MemorySettings
from . import sockets
from .host.queueing import SettingsNode
from .widgets import declared_inputs, field_values, settings_schema, switch

_COMPILE = "Always use torch.compile: faster steps after a slow first one. On a GPU it needs Triton."
_AUTO_COMPILE = "Compile where Triton works, if the run is long enough to repay it. Runs without this node do so too."


class AnimaMemorySettings(SettingsNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        optional = [
            "memory_limit_gb",
            switch("compile", False, _COMPILE),
            "quantize attention split_attention lean_activations blocks_to_checkpoint",
            "offload_activations blocks_to_swap retry_out_of_memory fused_backward_pass",
            switch("auto_compile", False, _AUTO_COMPILE),
        ]
        inputs = declared_inputs(MemorySettings, required=["precision gradient_checkpointing"], optional=optional)
        description = "Training picks the fastest memory plan that fits the VRAM. This overrides parts of it."
        aliases = "low vram, gradient checkpointing, block swap, fp8, torch compile"
        return settings_schema("Memory", description, sockets.MemoryOptions, inputs, aliases=aliases)

    @classmethod
    def execute(cls, **inputs: Any) -> io.NodeOutput:
        compiles = inputs.get("compile") or (None if inputs.get("auto_compile") else False)
        return io.NodeOutput(MemorySettings(**field_values(MemorySettings, inputs), compile=compiles))
