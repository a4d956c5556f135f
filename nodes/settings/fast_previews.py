"""The optional node that lets previews and scoring draw in a few steps."""

from __future__ import annotations

from typing import Any

from comfy_api.latest import io

from ...anima_core.evaluation.settings import FastSampling
from .. import sockets
from ..host import paths
from ..host.queueing import SettingsNode
from ..models.loras import lora_fingerprint
from ..widgets import NONE, combo_input, declared_inputs, field_values, settings_schema


class AnimaFastPreviewSettings(SettingsNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        lora = combo_input("lora_name", [NONE, *paths.model_names("loras")], "A few-step LoRA, such as the turbo LoRA.")
        inputs = declared_inputs(FastSampling, required=[lora, "strength steps cfg"])
        description = "Draws previews and scores checkpoints with a few-step LoRA, which training never sees."
        aliases = "turbo lora, faster previews, lightning, preview lora"
        return settings_schema(
            "Fast Preview", description, sockets.FastPreviews, inputs, "fast_previews", aliases=aliases
        )

    @classmethod
    def fingerprint_inputs(cls, lora_name: str | None = None, **_: Any) -> str:
        return lora_fingerprint(None if lora_name == NONE else lora_name)

    @classmethod
    def execute(cls, lora_name: str, **inputs: Any) -> io.NodeOutput:
        lora = None if lora_name == NONE else paths.model_path("loras", lora_name)
        return io.NodeOutput(FastSampling(lora, **field_values(FastSampling, inputs)))
