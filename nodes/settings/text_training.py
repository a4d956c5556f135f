"""The optional node that gives the text encoder a LoRA too."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from comfy_api.latest import io

from ...anima_core.training.text_encoder import TextEncoderTraining
from .. import sockets
from ..host.queueing import SettingsNode
from ..widgets import declared_inputs, field_values, settings_schema


@dataclass(frozen=True)
class TextTrainingOptions:
    settings: TextEncoderTraining = field(default_factory=TextEncoderTraining)
    text_encoder: Any = None


class AnimaTextEncoderSettings(SettingsNode):
    HANDED_ON = ("text_encoder",)

    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = declared_inputs(TextEncoderTraining, required=[sockets.text_encoder_input(), "learning_rate only"])
        description = "Trains a LoRA on Qwen3, beside the diffusion model's or alone. Both go into one file."
        aliases = "train text encoder, qwen3 lora, te lr, text_encoder_lr"
        return settings_schema(
            "Text Encoder", description, sockets.TextTraining, inputs, "text_training", aliases=aliases
        )

    @classmethod
    def execute(cls, text_encoder: Any, **inputs: Any) -> io.NodeOutput:
        settings = TextEncoderTraining(beside=not inputs["only"], **field_values(TextEncoderTraining, inputs))
        return io.NodeOutput(TextTrainingOptions(settings, text_encoder))
