"""Encoding Anima's prompts as conditioning."""

from __future__ import annotations

from typing import Any

from comfy_api.latest import io

from ...anima_core.families.anima.family import ANIMA
from .. import sockets
from ..host.anima import adapted
from ..host.encoders import Conditioning, text_encoder_of
from ..host.progress import NodeObserver


class Qwen3T5Encode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="Qwen3T5Encode",
            display_name="Encode Anima Prompt (Qwen3 + T5)",
            category="Anima",
            search_aliases=["clip text encode", "prompt", "conditioning", "text encoder"],
            description="Encodes a prompt of any length with Qwen3, and adds the T5 token ids that Anima needs.",
            inputs=[
                sockets.text_encoder_input(),
                io.String.Input(
                    "text",
                    multiline=True,
                    dynamic_prompts=True,
                    tooltip="Tags or sentences. (text:1.3) sets a weight, and \\( \\) are plain brackets.",
                ),
            ],
            outputs=[io.Conditioning.Output(tooltip="Before the LLM adapter. Any sampler takes it as it is.")],
        )

    @classmethod
    def execute(cls, text_encoder: Any, text: str) -> io.NodeOutput:
        with NodeObserver().one_step("Encoding"):
            return io.NodeOutput(text_encoder_of(text_encoder, ANIMA).conditioning(text))


class AnimaLLMAdapter(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="AnimaLLMAdapter",
            display_name="Apply Anima LLM Adapter",
            category="Anima",
            search_aliases=["blend prompts", "conditioning", "text adapter"],
            description="Runs the model's LLM adapter now, and not in the sampler, so that you can blend its results.",
            inputs=[
                sockets.model_input(or_wan=False),
                io.Conditioning.Input("conditioning", tooltip="An encoded Anima prompt."),
            ],
            outputs=[io.Conditioning.Output(tooltip="What the model attends to, padded to 512 rows.")],
        )

    @classmethod
    def execute(cls, model: Any, conditioning: Conditioning) -> io.NodeOutput:
        with NodeObserver().one_step("Adapting"):
            return io.NodeOutput(adapted(model, conditioning))
