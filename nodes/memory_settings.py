"""The optional node for memory and speed. Without it, the planner decides everything."""

from __future__ import annotations

from comfy_api.latest import io

from ..anima_core.runtime.attention import KERNELS
from ..anima_core.runtime.precision import PRECISIONS
from ..anima_core.runtime.quantizing import OFF, QUANTIZATIONS
from ..anima_core.training.memory.settings import MemorySettings
from . import sockets
from .host.queueing import SettingsNode
from .widgets import added, choice, number, settings_schema, switch, whole

_CHOICES = {"auto": None, "on": True, "off": False}
_PLANNED = -1


class AnimaMemorySettings(SettingsNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [
            choice(
                "precision",
                PRECISIONS,
                "For training. auto is the first of bf16, fp16 and fp32 that ComfyUI trusts on this GPU.",
            ),
            choice("gradient_checkpointing", _CHOICES, "auto recomputes only as many blocks as it must. on is all."),
            *added(
                number(
                    "memory_limit_gb",
                    0,
                    0,
                    1000,
                    "The most that training takes of the GPU. 0 is all that is free.",
                    0.1,
                ),
                switch("compile", False, "Faster steps after a slow first one. It needs Triton, and says so if not."),
                choice(
                    "quantize",
                    QUANTIZATIONS,
                    "Hold the model under a LoRA in 8 bits. It saves 1.6 GB, and changes the result a little. int8 is "
                    "the closer.",
                ),
                choice(
                    "attention",
                    [kernel for kernel in KERNELS if kernel != "sage"],
                    "auto takes the first that works of flash, cudnn and efficient. flash_attn and xformers need "
                    "their packages.",
                ),
                switch("split_attention", False, "Attend for one image of a batch at a time."),
                choice("lean_activations", _CHOICES, "Keep only the costly results of a block: half the memory."),
                whole("blocks_to_checkpoint", _PLANNED, _PLANNED, 1000, "-1 follows gradient_checkpointing."),
                choice("offload_activations", _CHOICES, "The recomputed blocks' inputs wait in RAM."),
                whole("blocks_to_swap", _PLANNED, _PLANNED, 1000, "Frozen blocks to stream from RAM. -1 is as needed."),
                choice("retry_out_of_memory", _CHOICES, "Go on with a smaller plan when the GPU runs out."),
                switch(
                    "fused_backward_pass",
                    False,
                    "For fine-tunes: update each layer as its gradient arrives, which saves 4 GB. It needs "
                    "max_grad_norm 0 and no accumulation.",
                ),
            ),
        ]
        description = "Training picks the fastest plan that fits the GPU. This overrides parts of it."
        return settings_schema(
            "Memory",
            description,
            sockets.MemoryOptions,
            inputs,
            aliases="low vram, gradient checkpointing, block swap, fp8, torch compile",
        )

    @classmethod
    def execute(
        cls,
        precision: str,
        gradient_checkpointing: str,
        memory_limit_gb: float = 0,
        compile: bool = False,
        quantize: str = OFF,
        attention: str = "auto",
        split_attention: bool = False,
        lean_activations: str = "auto",
        blocks_to_checkpoint: int = _PLANNED,
        offload_activations: str = "auto",
        blocks_to_swap: int = _PLANNED,
        retry_out_of_memory: str = "auto",
        fused_backward_pass: bool = False,
    ) -> io.NodeOutput:
        settings = MemorySettings(
            precision,
            _CHOICES[gradient_checkpointing],
            checkpointed_blocks=None if blocks_to_checkpoint == _PLANNED else blocks_to_checkpoint,
            lean_activations=_CHOICES[lean_activations],
            offload_activations=_CHOICES[offload_activations],
            streamed_blocks=None if blocks_to_swap == _PLANNED else blocks_to_swap,
            limit_gb=memory_limit_gb or None,
            retry=_CHOICES[retry_out_of_memory],
            fused_backward=fused_backward_pass,
            compile=compile,
            attention=attention,
            split_attention=split_attention,
            quantize=quantize,
        )
        return io.NodeOutput(settings)
