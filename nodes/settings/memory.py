"""The optional node for memory and speed. Without it, the planner decides everything."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from comfy_api.latest import io

from ...anima_core import MemorySettings
from .. import sockets
from ..host.queueing import SettingsNode
from ..widgets import bool_input, declared_inputs, field_values, settings_schema

_COMPILE = "Always use torch.compile: faster steps after a slow first one. On a GPU it needs Triton."
_AUTO_COMPILE = "Compile where Triton works, if the run is long enough to repay it."


class AnimaMemorySettings(SettingsNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        optional = [
            "memory_limit_gb",
            bool_input("compile", False, _COMPILE),
            "quantize attention split_attention lean_activations blocks_to_checkpoint",
            "offload_activations blocks_to_swap retry_out_of_memory fused_backward_pass",
            bool_input("auto_compile", True, _AUTO_COMPILE),
        ]
        inputs = declared_inputs(MemorySettings, required=["precision gradient_checkpointing"], optional=optional)
        description = "Training picks the fastest memory plan that fits the VRAM. This overrides parts of it."
        aliases = "low vram, gradient checkpointing, block swap, fp8, torch compile"
        return settings_schema("Memory", description, sockets.MemoryOptions, inputs, aliases=aliases)

    @classmethod
    def execute(cls, compile: bool = False, auto_compile: bool = True, **inputs: Any) -> io.NodeOutput:
        settings = MemorySettings(**field_values(MemorySettings, inputs))
        if compile or not auto_compile:
            settings = replace(settings, compile=compile)
        return io.NodeOutput(settings)
