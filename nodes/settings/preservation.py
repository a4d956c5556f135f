"""The optional node that keeps a LoRA from changing what other prompts draw."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from comfy_api.latest import io

from ...anima_core.base.values import listed_lines
from ...anima_core.training.objectives.preservation import Preservation
from .. import sockets
from ..host.queueing import SettingsNode
from ..widgets import declared_inputs, field_values, settings_schema, text_input


@dataclass(frozen=True)
class PreservationOptions:
    settings: Preservation = field(default_factory=Preservation)
    text_encoder: Any = None


class AnimaPreservationSettings(SettingsNode):
    HANDED_ON = ("text_encoder",)

    @classmethod
    def define_schema(cls) -> io.Schema:
        prompts = (
            "The prompts to preserve, one on each line. Empty uses the captions without the trigger word, and a "
            "built-in list. With no trigger word, only those listed here are preserved."
        )
        required = [
            sockets.text_encoder_input(or_wan=True),
            "weight ratio",
            text_input("prompts", prompts, multiline=True),
        ]
        inputs = declared_inputs(Preservation, required=required)
        description = "Keeps a LoRA from changing what prompts without its trigger word draw. It needs no extra images."
        aliases = "bleeding, regularization, prior preservation, differential output preservation, dop, forgetting"
        return settings_schema("Preservation", description, sockets.PreservationOptions, inputs, aliases=aliases)

    @classmethod
    def execute(cls, text_encoder: Any, prompts: str, **inputs: Any) -> io.NodeOutput:
        settings = Preservation(prompts=listed_lines(prompts), **field_values(Preservation, inputs))
        return io.NodeOutput(PreservationOptions(settings, text_encoder))
